"""Every route of the OpenAPI document, as nobody and as the wrong tenant."""

import re

import pytest

from keepwire.settings.tenancy import App
from keepwire.tools.console.routes.apps import TENANT_SETTINGS
from tests.console.support import PASSWORD, Console, ok, refusal

pytestmark = pytest.mark.slow

OPEN = {("GET", "/up")} | {("POST", f"/api/v1/session{way}") for way in ("", "/link", "/invitation")}
# What a tenant may call without naming anything. Every other route must refuse a stranger.
OWN_LISTS = {"apps", "accounts", "plans", "tokens", "usage", "usage.csv", "actions", "activity", "charts"}
OWN = {("GET", f"/api/v1/{path}") for path in (*OWN_LISTS, "session", "endpoint")} | {
    ("POST", "/api/v1/apps"),
    ("POST", "/api/v1/tokens"),
    ("DELETE", "/api/v1/session"),
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Everything of the other tenant's has "victim" in its name."""
    with Console(tmp_path_factory.mktemp("access"), public_url="https://ws.example.com") as console:
        ok(console.operator.post("plans", json={"name": "victim-plan"}))
        victim = console.tenant("victim", plan="victim-plan")
        app = {"id": "victim-app", "key": "victim-key", "secret": "victim-secret", "account": "victim"}
        ok(console.operator.post("apps", json=app))
        console.token = ok(victim.post("tokens", json={"name": "victim-token"}))["id"]
        console.stranger = console.tenant("stranger")
        console.own_app = ok(console.stranger.post("apps", json={"name": "mine"}))["id"]
        yield console


def routes(world):
    document = ok(world.client().get("openapi.json"))
    found = [
        (method.upper(), path, spec)
        for path, item in document["paths"].items()
        for method, spec in item.items()
    ]
    assert len(found) > 40
    return found


def request(client, world, method, path, **options):
    names = {"app_id": "victim-app", "token_id": world.token, "delivery": "1"}
    names["name"] = "victim-plan" if "/plans/" in path else "victim"
    url = client.root + re.sub(r"{(\w+)}", lambda match: names[match[1]], path)
    return client.request(method, url, **{"json": None if method == "GET" else {}} | options)


def everything(world):
    return [
        ok(world.operator.get(path)) for path in ("apps/victim-app", "accounts", "plans", "tokens", "actions")
    ]


@pytest.mark.parametrize("token", [None, "kw_wrong"])
def test_nobody_is_refused_by_every_route_but_signing_in_and_up(world, token):
    client, before = world.client(token), everything(world)
    for method, path, spec in routes(world):
        assert ("security" not in spec) == ((method, path) in OPEN), path
        if (method, path) not in OPEN:
            assert refusal(request(client, world, method, path)) == (401, "unauthenticated"), (method, path)
    assert everything(world) == before


def test_the_wrong_tenant_is_refused_by_every_route_that_is_not_its_own(world):
    before = everything(world)
    for method, path, _ in routes(world):
        if (method, path) not in OPEN | OWN:
            answer = refusal(request(world.stranger, world, method, path))
            assert answer in ((403, "operator_only"), (404, "not_found")), (method, path)
    assert everything(world) == before


def test_the_names_that_the_walk_uses_exist(world):
    for path in ("/api/v1/apps/{app_id}", "/api/v1/accounts/{name}", "/api/v1/plans/{name}"):
        assert "victim" in request(world.operator, world, "GET", path).text


def test_no_list_can_be_pointed_at_another_account(world):
    narrowed = [
        path
        for _, path, spec in routes(world)
        if any(p["name"] == "account" for p in spec.get("parameters", ()))
    ]
    assert len(narrowed) >= 6
    for path in narrowed:
        assert refusal(request(world.stranger, world, "GET", path, params={"account": "victim"})) == (
            404,
            "not_found",
        )
    assert refusal(world.stranger.post("tokens", json={"name": "x", "account": "victim"})) == (
        404,
        "not_found",
    )


@pytest.mark.parametrize("path", ["apps", "accounts", "plans", "tokens", "actions"])
def test_a_tenants_list_holds_nothing_of_another(world, path):
    assert "victim" in world.operator.get(path).text
    assert "victim" not in str(ok(world.stranger.get(path)))


def test_anothers_app_looks_like_one_that_does_not_exist(world):
    theirs, missing = (world.stranger.get(f"apps/{app_id}") for app_id in ("victim-app", "absent-app"))
    assert theirs.text.replace("victim", "absent") == missing.text


def test_every_change_with_a_login_needs_its_csrf_token(world):
    client = world.client()
    ok(client.post("session", json={"account": "stranger", "password": PASSWORD}))
    another_logins = {"X-CSRF-Token": world.stranger.headers["X-CSRF-Token"]}
    for method, path, _ in routes(world):
        if method != "GET" and (method, path) not in OPEN:
            for headers in ({}, another_logins):
                assert refusal(request(client, world, method, path, headers=headers)) == (403, "csrf"), path


@pytest.mark.parametrize("setting", sorted(App.model_fields.keys() - TENANT_SETTINGS))
@pytest.mark.parametrize("value", [None, "victim", 10**6])
def test_a_tenant_can_neither_raise_a_limit_nor_leave_its_account(world, setting, value):
    for response in (
        world.stranger.patch(f"apps/{world.own_app}", json={setting: value}),
        world.stranger.post("apps", json={setting: value}),
    ):
        assert refusal(response) == (403, "operator_only")
        assert setting in response.json()["error"]


def test_no_limit_is_a_tenants_setting():
    assert not [name for name in TENANT_SETTINGS if re.search("^max_|_rate$|_burst$|^account$", name)]


def test_a_tenant_cannot_change_its_own_terms(world):
    for response in (
        world.stranger.patch("accounts/stranger", json={"plan": None}),
        world.stranger.post("accounts/stranger/renew", json={"days": 30}),
        world.stranger.delete("accounts/stranger"),
    ):
        assert refusal(response) == (403, "operator_only")


def test_a_token_cannot_make_one_that_outlives_it(world):
    first = ok(world.stranger.post("tokens", json={"name": "for a day", "days": 1}))
    second = ok(world.client(first["token"]).post("tokens", json={"name": "for ever"}))
    assert second["expires"] == pytest.approx(first["expires"], abs=30)


def test_a_suspended_account_cannot_make_apps(world):
    ok(world.operator.patch("accounts/stranger", json={"suspended": True}))
    try:
        assert refusal(world.stranger.post("apps", json={"name": "more"})) == (403, "account_suspended")
    finally:
        ok(world.operator.patch("accounts/stranger", json={"suspended": False}))
