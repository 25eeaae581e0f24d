"""What a tenant may do must stay cheap for the node that it shares."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from keepwire.limits.rate import Rate
from keepwire.tenants import actions, registry
from keepwire.tools.console.routes import apps
from tests.console.support import Console, ok, refusal
from tests.support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.slow

HOOK = {"url": "https://example.com/hook"}


@pytest.fixture(scope="module")
def tenant(tmp_path_factory):
    with Console(tmp_path_factory.mktemp("costs")) as console:
        yield console.tenant("acme")


@pytest.mark.parametrize(
    ("setting", "most", "too_much"),
    [
        ("allowed_origins", ["a"] * 100, ["a"] * 101),
        ("allowed_origins", ["*" * 8], ["*" * 9]),
        ("channels", [{"match": "*" * 8}], [{"match": "*" * 9}]),
        ("webhooks", [HOOK | {"channels": ["a"] * 20}], [HOOK | {"channels": ["a"] * 21}]),
        ("cache_ttl", "36500d", 1e308),
        ("auth_deadline", "36500d", "9" * 400),
        ("channels", [{"match": "a", "history_age": "36500d"}], [{"match": "a", "history_age": 1e308}]),
        ("drop_metrics", ["[ -~]"], ["[ -\uffff]"]),
        ("drop_metrics", [r"\\u"], [r"[ -\uffff]"]),
    ],
)
def test_a_tenants_settings_are_bounded(tenant, setting, most, too_much):
    app = ok(tenant.post("apps", json={setting: most}))
    response = tenant.patch(f"apps/{app['id']}", json={setting: too_much})
    assert refusal(response) == (422, "invalid")
    assert setting in response.json()["error"]


def test_new_tokens_give_a_tenant_no_more_room_in_the_log(console, operator, monkeypatch):
    monkeypatch.setattr(actions, "KEPT", 3)
    tenant = console.tenant("acme")
    for number in range(4):
        token = ok(tenant.post("tokens", json={"name": "script"}))["token"]
        ok(console.client(token).post("apps", json={"name": f"app {number}"}))
    monkeypatch.undo()
    actors = [action["actor"].split()[0] for action in ok(operator.get("actions"))]
    assert actors == ["account"] * 3 + ["operator"] * 2


def test_a_tenant_without_max_apps_cannot_grow_the_roster_without_end(console, operator, monkeypatch):
    monkeypatch.setattr(registry, "MOST_APPS", 2)
    monkeypatch.setattr(registry, "MOST_SETTINGS", 1000)
    tenant = console.tenant("acme")
    path, _ = (f"apps/{ok(tenant.post('apps', json={}))['id']}" for _ in range(2))
    assert refusal(tenant.post("apps", json={})) == (409, "conflict")
    large = {"allowed_origins": ["a" * 100] * 20}
    assert refusal(tenant.patch(path, json=large)) == (409, "conflict")
    ok(operator.patch(path, json=large))
    ok(tenant.patch(path, json={"allowed_origins": ["a" * 100] * 19}))

    ok(operator.post("plans", json={"name": "large", "max_apps": 10}))
    ok(operator.patch("accounts/acme", json={"plan": "large"}))
    ok(tenant.post("apps", json={}))


def test_a_tenant_cannot_make_and_delete_apps_without_end(console, monkeypatch):
    monkeypatch.setattr(apps, "NEW_APPS", Rate(1, 3600))
    tenant = console.tenant("acme")
    ok(tenant.delete(f"apps/{ok(tenant.post('apps', json={}))['id']}"))
    assert refusal(tenant.post("apps", json={})) == (429, "throttled")


def test_a_deleted_accounts_login_never_acts_for_its_successor(console):
    tenant, store = console.tenant("acme"), console.services.registry
    store.delete_account("acme", actor="a command")
    store.create_account({"name": "acme"}, actor="a command")
    assert refusal(tenant.get("accounts/acme")) == (401, "unauthenticated")


def test_too_many_webhooks_are_refused_without_quoting_them(tenant):
    response = tenant.post("apps", json={"webhooks": [{"url": "https://a:hunter2@example.com"}] * 21})
    assert response.json()["error"] == "webhooks: expected at most 20 entries"


def test_a_tenants_changes_wait_for_each_other_and_not_for_the_stores_lock(console, operator, monkeypatch):
    tenant, store = console.tenant("acme"), console.services.registry
    path = f"apps/{ok(tenant.post('apps', json={}))['id']}"
    at_the_store, go_on, update = [], threading.Event(), store.update_app

    def held_up(*arguments, **options):
        at_the_store.append(go_on.is_set())
        go_on.wait(PATIENCE)
        return update(*arguments, **options)

    monkeypatch.setattr(store, "update_app", held_up)
    with ThreadPoolExecutor() as pool:
        changes = [pool.submit(tenant.patch, path, json={"name": name}) for name in "abc"]
        wait_until(lambda: at_the_store and console.services.authenticator.requests._jobs.total() == 3)
        ok(tenant.get(path))
        ok(operator.post("accounts/acme/renew", json={"days": 1}))
        go_on.set()
    assert [change.result().status_code for change in changes] == [200] * 3
    assert at_the_store == [False, True, True]
