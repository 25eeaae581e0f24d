"""The REST API's own part. What the registry decides is tested in tests/tenants."""

import csv
import io
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest

from keepwire.tenants import usage
from keepwire.tenants.meter import MESSAGES, Sheet
from tests.console.support import Console, ok, refusal

pytestmark = pytest.mark.slow


def day(offset):
    return str(datetime.now(UTC).date() + timedelta(offset))


def test_an_app_is_created_changed_rotated_and_deleted(operator):
    app = ok(
        operator.post("apps", json={"name": "Chat", "max_event_size": "10KB", "publish_rate": "100/min"})
    )
    url = f"apps/{app['id']}"
    assert (app["max_event_size"], app["publish_rate"]) == (10240, "100/min")
    assert ok(operator.get(url)) == app
    assert app["secret"] not in operator.get("apps").text

    changed = ok(operator.patch(url, json={"enabled": False, "max_event_size": None}))
    assert changed == app | {"enabled": False, "max_event_size": 102400}

    assert ok(operator.post(f"{url}/rotate"))["previous_secret"] == app["secret"]
    assert ok(operator.post(f"{url}/rotate", json={"overlap": "0s"}))["previous_secret"] is None
    ok(operator.delete(url))
    assert refusal(operator.get(url)) == (404, "not_found")


def test_an_account_goes_through_its_states(operator):
    def state(**terms):
        return ok(operator.patch("accounts/acme", json=terms))["state"]

    ok(operator.post("accounts", json={"name": "acme"}))
    assert [state(), state(expires=day(-2), grace="9d"), state(grace=0)] == ["active", "grace", "expired"]
    assert ok(operator.post("accounts/acme/renew", json={"days": 30}))["state"] == "active"
    assert ok(operator.post("accounts/acme/renew", json={"until": "2999-01-01"}))["expires"] == "2999-01-01"
    assert state(suspended=True) == "suspended"

    ok(operator.post("apps", json={"account": "acme"}))
    assert refusal(operator.delete("accounts/acme")) == (409, "conflict")
    ok(operator.delete("accounts/acme", params={"with_apps": True}))
    assert ok(operator.get("apps")) == ok(operator.get("accounts")) == []


def test_a_tenant_reads_its_plan_and_makes_apps_within_it(console, operator):
    ok(operator.post("plans", json={"name": "small", "max_apps": 1}))
    tenant = console.tenant("acme", plan="small")
    assert ok(tenant.get("plans")) == [ok(tenant.get("plans/small"))]
    app = ok(tenant.post("apps", json={"name": "Chat", "account": "acme"}))
    assert ok(tenant.patch(f"apps/{app['id']}", json={"allowed_origins": "a.test, b.test"})) == app | {
        "allowed_origins": ["a.test", "b.test"]
    }
    assert refusal(tenant.post("apps", json={})) == (409, "conflict")
    ok(operator.patch("plans/small", json={"max_apps": 2}))
    assert ok(tenant.post("apps", json={}))["account"] == "acme"

    assert refusal(operator.delete("plans/small")) == (409, "conflict")
    ok(operator.patch("accounts/acme", json={"plan": None}))
    ok(operator.delete("plans/small"))


def test_an_app_from_the_file_is_listed_and_read_only(tmp_path):
    with Console(tmp_path, apps=[{"id": "1", "key": "k", "secret": "s"}]) as console:
        assert [app["read_only"] for app in ok(console.operator.get("apps"))] == [True]
        assert refusal(console.operator.patch("apps/1", json={"name": "x"})) == (409, "read_only")


def test_a_wrong_setting_is_named_with_the_nearest_valid_one(operator):
    response = operator.post("apps", json={"max_conections": 1, "publish_rate": "fast"})
    problems = {problem["path"]: problem["text"] for problem in response.json()["problems"]}
    assert refusal(response) == (422, "invalid")
    assert '"max_connections"' in problems["max_conections"]
    assert "100/min" in problems["publish_rate"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b"\xff", b"[" * 100_000, b'{"name": "\\ud800"}', b'{"\\ud800": 1}', b'{"name": NaN}'],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_makes_no_sense_gets_a_clear_refusal(operator, body):
    for path in ("apps", "accounts", "plans", "tokens", "session", "session/link"):
        response = operator.post(path, content=body, headers={"Content-Type": "application/json"})
        assert response.status_code in (400, 422), path
        assert response.json()["error"]


@pytest.mark.parametrize("name", ["a/b", "100%25 ünï", "<b>&?#"])
def test_any_name_can_stand_in_a_path(console, name):
    assert ok(console.tenant(name).get(f"accounts/{quote(name, safe='')}"))["name"] == name


def test_usage_exports_as_csv_and_a_tenant_gets_only_its_own(console, operator):
    tenant = console.tenant("=1+1")
    lines = [((MESSAGES, "=1+1", "7"), 40), ((MESSAGES, "other", "8"), 2)]
    usage.record(console.services.registry.store, Sheet("2026-01-05", "run", lines), lines)
    assert len(ok(operator.get("usage"))) == 2
    assert ok(operator.get("usage", params={"since": "2026-01-06"})) == []
    assert ok(tenant.get("usage", params={"app": "8"})) == []
    assert list(csv.reader(io.StringIO(tenant.get("usage.csv").text))) == [
        ["day", "account", "app", "messages", "peak_connections"],
        ["2026-01-05", "'=1+1", "7", "40", "0"],
    ]


def test_the_log_says_who_did_what_a_page_at_a_time(console, operator):
    app = ok(console.tenant("acme").post("apps", json={"name": "Chat"}))
    newest = ok(operator.get("actions", params={"limit": 2}))
    older = ok(operator.get("actions", params={"before": newest[-1]["id"]}))
    assert [(row["actor"], row["action"]) for row in newest + older] == [
        ("account acme", "app.create"),
        ("account acme", "login"),
        ("operator (admin_token)", "account.password"),
        ("operator (admin_token)", "account.create"),
    ]
    assert newest[0]["target"] == app["id"]


def test_a_store_that_is_down_is_named(tmp_path):
    (tmp_path / "tenants.db").write_bytes(b"not a database" * 100)
    (tmp_path / "charts-v1.db").write_bytes(b"not a database" * 100)
    with Console(tmp_path) as console:
        assert "charts-v1.db, cannot be used" in console.operator.get("charts").json()["error"]
        assert refusal(console.operator.get("apps")) == (503, "store_down")
        assert refusal(console.client("kw_token").get("apps")) == (503, "store_down")
