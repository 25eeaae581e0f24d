"""Budgets for a day, and what an account's apps share: on one node, through restarts, and in a cluster."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.console.support import ok, refusal
from tests.intake.formats import PATHS, json_line, many
from tests.intake.rig import Client, IntakeServer
from tests.intake.stores import MockStore
from tests.support.postgres import Postgres
from tests.support.redis import Redis
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

SETTING = {"metrics": "samples_per_day", "logs": "log_bytes_per_day", "traces": "trace_bytes_per_day"}
CAPS = {"intake_rate": "2/h", "max_new_series": 1, "max_query_range": "1h", "max_tokens": 1}
PLANS = {
    "daily": dict.fromkeys(SETTING.values(), 1),
    "together": {"log_bytes_per_day": 1},
    "streams": {"max_streams": 3},
    "churn": {"max_new_streams": 3},
    "capped": CAPS,
}


def config(*names):
    plans = [{"name": name} | PLANS[name] for name in names]
    return {"plans": plans, "accounts": [{"name": name, "plan": name} for name in names]}


def left_out(app, hosts):
    answer = app.post(
        "/insert/jsonline?_stream_fields=host", b"".join(json_line("x", host=host) for host in hosts)
    )
    assert answer.status == 200, answer
    return answer.headers["X-Keepwire-Left-Out"]


@pytest.fixture(scope="module")
def server(mock_backends):
    apps = {path.url: {SETTING[path.signal]: 1} for path in PATHS}
    apps |= {f"{name} {n}": {"account": name} for name in ("daily", "together", "streams") for n in (1, 2)}
    apps |= {"capped": {"account": "capped", "intake_rate": "1/s"}, "new": {"max_new_streams": 2}}
    with IntakeServer(mock_backends, apps, config(*PLANS)) as server:
        yield server


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.url)
def test_a_spent_budget_gets_a_status_that_agents_retry_and_other_signals_go_on(server, store, path):
    app = server[path.url]
    store.failure = 500, "trouble"
    assert app.send(path, "lost").cause == "backend_down"  # Which costs nothing.
    store.failure = None
    assert app.send(path, "up").status == path.success
    answer = app.send(path, "up")
    assert (answer.status, answer.cause) == (
        503 if path.url.startswith("/api/") else 429,
        SETTING[path.signal],
    )
    assert 1 <= int(answer.headers["Retry-After"]) <= 60 and b"until 00:00 UTC" in answer.body
    assert len(store.seen) == 2
    assert all(app.send(each, "up").status == each.success for each in PATHS if each.signal != path.signal)


def test_an_accounts_apps_share_the_plans_days(server, store):
    for path in (PATHS[0], PATHS[3], PATHS[-1]):
        assert server["daily 1"].send(path, "up").status == path.success
        answer = server["daily 2"].send(path, "up")
        assert (answer.cause, b"the plan's 1 " in answer.body) == (SETTING[path.signal], True)
    report = server["daily 2"].report()
    assert (report["today"]["samples"], report["account"]["samples"]) == (
        {"used": 0, "limit": None},
        {"used": 1, "limit": 1},
    )


def test_requests_in_progress_together_cannot_all_cross_the_budget(server, store):
    store.open.clear()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(server["together 1"].send, PATHS[3], "up")
        wait_until(lambda: store.seen)
        assert server["together 2"].send(PATHS[3], "up").cause == "log_bytes_per_day"
        store.open.set()
    assert first.result().status == 200


def test_an_accounts_apps_share_its_streams(server, store):
    assert left_out(server["streams 1"], "ab") is None
    assert left_out(server["streams 2"], "abbb") == "max_streams=3"
    assert left_out(server["streams 1"], "abc") == "max_streams=1"
    assert server["streams 2"].report()["account"]["active_streams"] == {"used": 3, "limit": 3}


def test_new_streams_a_day_have_a_budget_of_their_own(server, store):
    assert (left_out(server["new"], "abc"), left_out(server["new"], "ab")) == ("max_new_streams=1", None)


@pytest.mark.parametrize(("account", "cause"), [("churn", "max_new_streams"), ("streams", "max_streams")])
def test_replacing_an_app_buys_no_new_streams(server, operator, store, name, account, cause):
    ok(operator.post("accounts", json={"name": name, "plan": account}))
    for expected in (None, f"{cause}=1"):
        app_id = ok(operator.post("apps", json={"account": name}))["id"]
        app = Client(server, app_id, ok(operator.post(f"apps/{app_id}/tokens"))["token"])
        assert left_out(app, "ab") == expected
        ok(operator.delete(f"apps/{app_id}"))


def test_a_plan_caps_the_apps_own_limits(server, operator, store):
    app = server["capped"]
    assert app.left_out(many("up", 2)) == "max_new_series=1"
    assert [app.write().cause for _ in range(2)] == [None, "rate"]
    assert app.read("/api/v1/query", {"query": "up[2h]"}).cause == "query_range"
    url = f"apps/{ok(operator.post('apps', json={'account': 'capped'}))['id']}/tokens"
    ok(operator.post(url))
    assert refusal(operator.post(url)) == (409, "conflict")


@pytest.mark.parametrize("how", ["upgrade", "restart"])
def test_what_was_used_today_and_the_known_streams_are_kept(start, mock_backends, store, how):
    apps = {"bytes": {"account": "together"}, "streams": {"max_streams": 2}}
    server = start(mock_backends, apps, config("together"))
    assert (left_out(server["bytes"], "a"), left_out(server["streams"], "abc")) == (None, "max_streams=1")
    if how == "upgrade":
        server.cli("upgrade")
    else:
        assert server.stop() == 0
        server.start()
    wait_until(lambda: server["bytes"].report()["account"]["log_bytes"]["used"])
    assert server["bytes"].send(PATHS[3], "x").cause == "log_bytes_per_day"
    report = server["streams"].report()
    assert (len(report["agents"]), report["examples"]["max_streams"]["name"]) == (1, '{"host":"c"}')
    assert left_out(server["streams"], "dab") == "max_streams=1"


def test_nodes_share_streams_a_days_use_and_what_they_know_of_agents(
    start, stack, mock_backends, store, tmp_path
):
    shared = {"redis": stack.enter_context(Redis()).url, "database": stack.enter_context(Postgres()).url()}
    apps = {name: {"id": name, "account": "streams"} for name in "78"} | {
        "9": {"id": "9", "account": "together"}
    }
    one, two = (
        start(mock_backends, apps, config("streams", "together") | shared, console=True) for _ in range(2)
    )
    assert left_out(one["7"], "ab") is None
    assert left_out(two["8"], "ab") == "max_streams=1"
    assert left_out(two["7"], "abc") == "max_streams=1"
    assert left_out(one["9"], "a") is None
    wait_until(lambda: (report := two["9"].report())["account"]["log_bytes"]["used"] and report["agents"])
    assert two["9"].send(PATHS[3], "x").cause == "log_bytes_per_day"
    wait_until(
        lambda: (
            sum(
                row["amounts"].get("new_streams", 0)
                for row in json.loads(two.console_get("/api/v1/usage?account=streams"))
            )
            == 3
        )
    )


def test_the_operator_hears_of_each_budget_that_is_spent(start, stack, mock_backends, store):
    receiver = stack.enter_context(MockStore())
    receiver.failure = 200, ""
    apps = {
        "daily": {"account": "daily"},
        "streams": {"account": "streams"},
        "own": {"max_series": 1, "max_streams": 1},
    }
    hook = {"operator_webhook": receiver.url, "operator_webhook_secret": "a-secret-that-is-long-enough"}
    server = start(mock_backends, apps, config("daily", "streams") | hook, console=True)
    for path in (PATHS[0], PATHS[3], PATHS[-1]):
        server["daily"].send(path, "up")
        server["own"].send(path, "up")
    left_out(server["streams"], "abc")
    expected = {(name, None) for name in (*SETTING.values(), "max_streams")}
    expected |= {(name, server["own"].id) for name in ("max_series", "max_streams")}

    def spent():
        events = [json.loads(each.body) for each in receiver.seen]
        return {
            (each["quota"]["name"], each["quota"]["app"]) for each in events if each["name"] == "quota.spent"
        }

    wait_until(lambda: spent() == expected)
