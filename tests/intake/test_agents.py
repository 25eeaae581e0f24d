"""What the real vmagent, Prometheus and OpenTelemetry SDK make of the intake's answers."""

import json

import pytest

from tests.intake import programs
from tests.intake.programs import export
from tests.intake.rig import Client, IntakeServer
from tests.intake.stores import VictoriaMetrics
from tests.support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.slow
LONG = 4 * PATIENCE  # vmagent waits twice as long after each failure.


@pytest.fixture(scope="module")
def server(backends):
    apps = {name: {} for name in ("plain", "sdk")}
    apps |= {"hasty": {"intake_rate": "1/h"}, "paced": {"intake_rate": "1/s"}, "full": {"max_series": 1}}
    apps |= {"expired": {"account": "expired"}}
    with IntakeServer(backends, apps, {"accounts": [{"name": "expired", "expires": "2020-01-31"}]}) as server:
        server["hasty"].write()
        yield server


@pytest.fixture(scope="module")
def sites(server, mock):
    with programs.nginx(server.intake_address, mock.address) as sites:
        yield sites


def ticks(victoria, app):
    rows = victoria.export(f"tick{app.selector}")
    return sorted({int(value) for row in rows for value in row["values"]})


def wait_for_every_tick(victoria, app, beyond):
    def whole():
        stored = ticks(victoria, app)
        return len(stored) > beyond and stored == list(range(1, len(stored) + 1))

    wait_until(whole, LONG)


def test_agents_keep_what_is_refused_for_now_and_move_on_from_the_rest(server, sites, victoria, stack):
    ways = [server.intake_address, *sites]
    hasty = [server["hasty"].through(way) for way in ways]
    expired = [server["expired"].through(way) for way in ways]
    stranger = [server["plain"].with_token("wrong").through(way) for way in ways]
    clients = [*hasty, *expired, *stranger, server["full"], server["plain"].through(sites[0])]
    prometheus = stack.enter_context(programs.prometheus(*clients))
    vmagent = stack.enter_context(programs.vmagent(*clients))

    def of_prometheus(name, place):
        return prometheus.figure(f"prometheus_remote_storage_samples_{name}total", f'"q{place}"')

    def of_vmagent(name, place, *labels):
        return vmagent.figure(f"vmagent_remotewrite_{name}_total", f'"{place + 1}:secret-url"', *labels)

    for place, status in enumerate([503] * 3 + [403] * 3 + [401] * 3 + [None] * 2):
        wait_until(lambda: of_vmagent("requests", place, f'"{status or "2XX"}"'), LONG)  # noqa: B023
        assert of_vmagent("packets_dropped", place) == 0
        outcome = {503: "retried_", None: ""}.get(status, "failed_")
        wait_until(lambda: of_prometheus(outcome, place), LONG)  # noqa: B023
        assert bool(of_prometheus("failed_", place)) == (status in (401, 403))
    assert len(victoria.wait_for(server["full"].selector)) == 1
    victoria.wait_for(f"tick{server['plain'].selector}", 2)


def test_agents_move_on_from_a_batch_that_is_too_large(start, mock, mock_backends, stack):
    server = start(mock_backends | {"max_body_size": 64}, {"app": {}})
    sites = stack.enter_context(programs.nginx(server.intake_address, mock.address))
    clients = [server["app"].through(way) for way in (server.intake_address, *sites)]
    prometheus = stack.enter_context(programs.prometheus(*clients))
    vmagent = stack.enter_context(programs.vmagent(*clients))
    for place in range(len(clients)):
        dropped = "vmagent_remotewrite_packets_dropped_total", f'"{place + 1}:secret-url"'
        failed = "prometheus_remote_storage_samples_failed_total", f'"q{place}"'
        wait_until(lambda: vmagent.figure(*dropped) >= 2 and prometheus.figure(*failed), LONG)  # noqa: B023
    assert vmagent.figure("vmagent_remotewrite_retries_count_total") == 0
    assert prometheus.figure("prometheus_remote_storage_samples_retried_total") == 0
    assert server["app"].report()["refusals"].keys() == {"too_large"}


def test_once_renewed_an_expired_tenants_backlog_arrives_whole(server, sites, victoria):
    server.cli("accounts", "create", "late", "expires=2020-01-31")
    app_id = json.loads(server.cli("apps", "create", "late", "--account", "late", "--json").stdout)["id"]
    token = json.loads(server.cli("apps", "token", app_id, "--json").stdout)["token"]
    app = Client(server, app_id, token)
    with programs.vmagent(app.through(sites[0])) as vmagent:
        wait_until(lambda: vmagent.figure("vm_promscrape_scrapes_total") >= 3, LONG)
        wait_until(lambda: app.report()["refusals"].get("plan_expired"))
        assert (ticks(victoria, app), app.get("/heartbeat").status) == ([], 402)
        server.cli("accounts", "renew", "late", "--days", "30")
        assert (app.write().status, app.get("/heartbeat").status) == (204, 200)
        wait_for_every_tick(victoria, app, vmagent.figure("vm_promscrape_scrapes_total"))


def test_a_back_ends_restart_and_an_upgrade_lose_no_sample(start, stack):
    victoria = stack.enter_context(VictoriaMetrics())
    server = start({"metrics_url": victoria.url}, {"vmagent": {}, "prometheus": {}})
    apps = server["vmagent"], server["prometheus"]
    vmagent = stack.enter_context(programs.vmagent(apps[0]))
    stack.enter_context(programs.prometheus(apps[1]))

    def health():
        return server.ask_intake("stats")["backends"][0]

    wait_until(lambda: all(ticks(victoria, app) for app in apps), LONG)
    assert health()["up"] and 0 < health()["memory"] < health()["memory_limit"]
    victoria.stop()
    wait_until(lambda: all(app.report()["refusals"].get("backend_down") for app in apps))
    victoria.start()
    server.upgrade()
    wait_for_every_tick(victoria, apps[0], vmagent.figure("vm_promscrape_scrapes_total"))
    wait_for_every_tick(victoria, apps[1], len(ticks(victoria, apps[1])) + 1)
    wait_until(lambda: health()["restarts"] == 1)


def test_the_sdks_metrics_logs_and_traces_arrive(server, sites, victoria, store):
    app = server["sdk"]
    export(app, "metrics", "sdk.latency")
    (row,) = victoria.wait_for('{__name__="sdk.latency_sum"}')
    assert (row["values"], row["metric"]["route"], row["metric"]["telemetry.sdk.language"]) == (
        [7],
        "/",
        "python",
    )
    for way in (app.address, *sites):
        export(app.through(way), "logs", way)
        export(app.through(way), "traces", way)
        assert store.stored["logs", app.place][-1] == {"_msg": way}
        assert store.stored["traces", app.place][-1].name == way


def test_the_sdk_waits_out_the_rate_and_loses_nothing(server, sites, store):
    app = server["paced"]

    def was_refused(way):
        before = app.report()["refusals"].get("rate", 0)
        export(app.through(way), "traces", way)
        assert store.stored["traces", app.place][-1].name == way
        return app.report()["refusals"].get("rate", 0) > before

    for way in (app.address, *sites):
        wait_until(lambda: was_refused(way))  # noqa: B023
