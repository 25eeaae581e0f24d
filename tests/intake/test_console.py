"""Tokens, figures and drop rules through the REST API, the command line, /metrics and Chromium."""

import json
import re
import subprocess

import pytest
import yaml
from playwright.sync_api import expect

from tests.console.support import PASSWORD, client_of, ok, refusal
from tests.intake.formats import json_line, many, series
from tests.intake.rig import Client, IntakeServer
from tests.support.browser import browser, page  # noqa: F401
from tests.support.services import ROOT, require
from tests.support.waiting import PATIENCE, wait_until

# ruff: noqa: F811

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def server(backends):
    with IntakeServer(
        backends | {"public_url": "https://intake.example.com/"}, {"fixed": {"max_series": 1}}
    ) as server:
        yield server


@pytest.fixture
def tenant(server, operator, name):
    ok(operator.post("accounts", json={"name": name}))
    ok(operator.put(f"accounts/{name}/password", json={"password": PASSWORD}))
    token = ok(operator.post("tokens", json={"name": "tests", "account": name}))["token"]
    with client_of(server.console_address, token) as client:
        client.app = ok(operator.post("apps", json={"name": "shop", "account": name, "max_series": 20}))["id"]
        yield client


def test_a_tenant_makes_and_revokes_tokens_that_are_stored_only_as_hashes(server, tenant, operator):
    url = f"apps/{tenant.app}/tokens"
    write, read = ok(tenant.post(url)), ok(tenant.post(url, json={"kind": "read"}))
    app = Client(server, tenant.app, write["token"])
    assert app.write(series("up")).status == 204
    assert app.with_token(read["token"]).get("/api/v1/labels").status == 200
    assert ok(tenant.get(url)) == [{"id": write["id"], "kind": "write"}, {"id": read["id"], "kind": "read"}]
    files = [server.log_path, *server.data_dir.rglob("*.*")]
    assert {"tenants.db", "roster.json"} <= {path.name for path in files}
    for path in files:
        assert not path.is_file() or path.suffix == ".tmp" or write["token"].encode() not in path.read_bytes()

    ok(tenant.delete(f"{url}/{write['id']}"))
    assert app.write(series("up")).status == 401
    assert refusal(tenant.delete(f"{url}/{write['id']}")) == (404, "not_found")
    assert refusal(operator.post(f"apps/{server['fixed'].id}/tokens")) == (409, "read_only")


def test_a_tenant_cannot_raise_its_limits_or_see_the_back_ends(tenant):
    for setting in (
        "intake_rate",
        "max_series",
        "max_new_series",
        "max_queries",
        "max_tokens",
        "log_bytes_per_day",
        "max_streams",
        "intake_tokens",
    ):
        assert refusal(tenant.patch(f"apps/{tenant.app}", json={setting: None})) == (403, "operator_only")
    assert [tenant.post(f"apps/{tenant.app}/tokens").status_code for _ in range(6)] == [201] * 5 + [409]
    assert refusal(tenant.delete("intake/apps/1")) == (403, "operator_only")
    assert refusal(tenant.get("intake")) == (403, "operator_only")


def test_the_command_line_makes_lists_and_revokes_tokens(server, tenant):
    made = json.loads(server.cli("apps", "token", tenant.app, "--read", "--name", "wall", "--json").stdout)
    app = Client(server, tenant.app, made["token"])
    assert app.get("/api/v1/labels").status == 200
    listed = server.cli("apps", "tokens", tenant.app).stdout.split()
    assert listed == ["ID", "KIND", "NAME", made["id"], "read", "wall"]
    server.cli("apps", "revoke", tenant.app, made["id"])
    assert app.get("/api/v1/labels").status == 401


def test_a_new_drop_rule_frees_the_budget_at_once_and_removing_it_lets_series_back(server, tenant):
    url = f"apps/{tenant.app}"
    app = Client(server, tenant.app, ok(tenant.post(f"{url}/tokens"))["token"])
    assert app.left_out(many("etcd_wait_bucket", 20), series("up")) == "max_series=1"
    preview = ok(tenant.get(f"{url}/telemetry/preview", params={"rule": "@kubernetes"}))
    assert (preview["series"], preview["of"]) == (20, 20)
    for rule in ("(", "a{2000}"):
        assert refusal(tenant.get(f"{url}/telemetry/preview", params={"rule": rule})) == (422, "invalid")
    ok(tenant.patch(url, json={"drop_metrics": ["@kubernetes", "a{2000}"]}))
    assert app.left_out(many("etcd_wait_bucket", 20), series("up")) == "drop_rule=20"
    report = ok(tenant.get(f"{url}/telemetry"))
    assert (report["active_series"], report["unusable_rules"]) == (1, ["a{2000}"])
    ok(tenant.patch(url, json={"drop_metrics": None}))
    assert app.left_out(many("etcd_wait_bucket", 5)) is None


def test_metrics_hold_all_that_the_alert_rules_use(server):
    app = server["fixed"]
    app.write(many("up", 2))
    app.post("/api/v1/write", b"corrupt")
    names = set(re.findall(r"keepwire_\w+", (ROOT / "deploy/prometheus/intake-alerts.yml").read_text()))
    wait_until(
        lambda: names <= set(re.findall(r"^keepwire_\w+", server.console_get("/metrics"), re.MULTILINE))
    )
    text = server.console_get("/metrics")
    assert f'keepwire_intake_refused_bytes_total{{app_id="{app.id}",cause="corrupt"}} 7.0' in text
    result = subprocess.run(
        [require("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert "intake" not in result.stderr and "error" not in result.stderr


def test_each_agent_can_be_named_and_one_that_storms_or_goes_quiet_stands_out(server, tenant, operator):
    url = f"apps/{tenant.app}"
    ok(operator.patch(url, json={"quiet_after": "1h"}))
    made = {
        name: ok(tenant.post(f"{url}/tokens", json={"name": f" {name} "})) for name in ("db", "web", "new")
    }
    db, web = (Client(server, tenant.app, made[name]["token"]) for name in ("db", "web"))
    assert (db.write().status, db.get("/heartbeat").status) == (204, 200)
    for _ in range(90):
        web.post("/api/v1/write", b"corrupt", {"User-Agent": "vmagent"})
    ok(tenant.patch(f"{url}/tokens/{made['web']['id']}", json={"name": "shop"}))

    def agents():
        return {agent["name"]: agent for agent in ok(tenant.get(f"{url}/telemetry"))["agents"]}

    seen = agents()
    assert {name: agent["state"] for name, agent in seen.items()} == {"db": "active", "shop": "storming"}
    assert (seen["db"]["last_heartbeat"], seen["db"]["last_refusal"]) == (seen["db"]["last_used"], None)
    assert (seen["shop"]["program"], seen["shop"]["last_refusal"]["cause"]) == ("vmagent", "corrupt")
    assert 30 < seen["shop"]["requests_per_minute"] <= 90
    assert (
        f'token_refusals{{app_id="{tenant.app}",name="shop",token="{made["web"]["id"]}"}}'
        in server.console_get("/metrics")
    )
    ok(operator.patch(url, json={"quiet_after": "1ms"}))
    wait_until(lambda: agents()["db"]["state"] == "quiet")
    ok(tenant.delete(f"{url}/tokens/{made['db']['id']}"))
    assert (list(agents()), len(ok(tenant.get(url))["token_names"])) == (["shop"], 2)


def test_the_agents_settings_have_the_public_address_and_are_those_in_the_manual(tenant):
    manual, found = (
        (ROOT / "docs/agents.md").read_text(),
        ok(tenant.get(f"apps/{tenant.app}/telemetry/agents")),
    )
    assert found["url"] == "https://intake.example.com"
    shown = re.findall(r"^## (.*?)\n\n```(\w+)\n(.*?)```", manual, re.MULTILINE | re.DOTALL)
    assert shown == [(agent["name"], agent["language"], agent["text"]) for agent in found["agents"]]
    assert all(yaml.safe_load(text) for _, language, text in shown if language == "yaml")


def test_the_alert_rules_fire_when_they_should():
    command = [require("promtool"), "test", "rules", "intake-alerts.test.yml"]
    result = subprocess.run(command, cwd=ROOT / "deploy/prometheus", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_telemetry_tab_shows_the_figures_and_applies_a_previewed_rule(server, tenant, operator, page):
    expect.set_options(timeout=PATIENCE * 1000)

    def card(title):
        return page.get_by_role("region", name=title, exact=True)

    def press(name):
        page.get_by_role("button", name=name, exact=True).click()

    page.goto(server.cli("login").stdout.strip())
    expect(card("Telemetry back ends").get_by_role("row", name="Metrics")).to_contain_text(
        re.compile("Up.* MB of ")
    )
    page.goto(f"http://{server.console_address}/#/apps/{tenant.app}/telemetry")
    press("New token")
    page.get_by_role("dialog").get_by_label("Name").fill(MARKUP)
    press("Create token")
    app = Client(server, tenant.app, page.get_by_role("dialog").locator("pre").first.inner_text())
    page.get_by_role("dialog").get_by_label("Agent", exact=True).select_option(label="Vector")
    expect(page.get_by_role("dialog")).to_contain_text(f"strategy: bearer, token: {app.token}")
    press("Done")
    app.post("/insert/jsonline?_stream_fields=pod", json_line("x" * 2000, pod="a"))
    app.write(series(MARKUP), many("etcd_wait_bucket", 25))
    app.post("/api/v1/write", b"corrupt")
    expect(card("Intake")).to_contain_text("Active series20 of 20")
    expect(card("Refused requests")).to_contain_text("Corrupt17 B")
    expect(card("Left out")).to_contain_text('Max series6etcd_wait_bucket{n="19"}')
    expect(card("Intake")).to_contain_text(re.compile("Active log streams1 of 100,000.*Logs today2 KB"))
    expect(card("Tokens")).to_contain_text(
        re.compile(f"{re.escape(MARKUP)}.*Active.*Corrupt, .*not valid snappy")
    )
    expect(card("Heaviest metrics")).to_contain_text(f"etcd_wait_bucket19{MARKUP}1")
    expect(card("Fastest-changing labels")).to_contain_text("n25")

    press("Try a rule")
    page.get_by_label("Metric names").fill("@kubernetes")
    press("Preview")
    expect(page.get_by_role("dialog")).to_contain_text("would drop 19 of 20 active series")
    press("Apply")
    expect(card("Drop rules")).to_contain_text("@kubernetes")
    expect(card("Intake")).to_contain_text("Active series1 of 20")

    ok(operator.patch(f"apps/{tenant.app}", json={"quiet_after": "1ms"}))
    page.goto(f"http://{server.console_address}/#/")
    expect(card("Agents that are quiet or storming")).to_contain_text(f"{tenant.app}{MARKUP}Quiet")
    press("Purge a deleted app")
    page.get_by_label("The app's id").fill(tenant.app)
    press("Purge")
    expect(page.get_by_role("dialog")).to_contain_text("delete it first")
    ok(operator.delete(f"apps/{tenant.app}"))
    press("Purge")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("still stored.*MetricsDeleted.*TracesKept"))
