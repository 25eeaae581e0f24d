"""/stats, /metrics and the console process itself, on a real server."""

import asyncio
import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from keepwire.tools.console import metrics
from keepwire.tools.console.sampler import Sample
from tests.console.support import client_of, ok, refusal
from tests.support.api import App, fetch
from tests.support.server import ADMIN_TOKEN, APP, Server, is_alive
from tests.support.services import ROOT, require
from tests.support.waiting import eventually, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with Server({"hang_timeout": 600}) as server:
        yield server


@pytest.fixture
def operator(server):
    with client_of(server.console_address, ADMIN_TOKEN) as client:
        yield client


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def samples(server):
    families = text_string_to_metric_families(server.console_get("/metrics"))
    return [sample for family in families for sample in family.samples]


def value(found, name, **labels):
    (sample,) = [s for s in found if s.name == f"keepwire_{name}" and labels.items() <= s.labels.items()]
    return sample.value


async def test_stats_has_sockudos_shape_with_ours_beside_it(server, connect, name):
    client = await connect(server)
    await client.subscribe(f"presence-{name}", "ann")
    own, stats = await server.api().get("stats"), server.stats()
    assert stats["apps"] == [own]
    assert stats["totals"]["apps"] == 1
    assert stats["totals"]["occupancy"] == own["occupancy"]
    assert own["occupancy"]["presence_members"] >= 1
    assert {"free", "used", "total", "percent"} <= stats["memory"].keys()
    assert [(worker["pid"], "apps" in worker) for worker in stats["workers"]] == [(server.worker_pid, False)]
    assert stats["keeper"]["pid"] == server.process.pid


async def test_stats_is_never_stale_however_many_others_poll(server, connect):
    async def connections():
        answer = await fetch(
            server.console_address, "/stats", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}
        )
        return answer.json()["totals"]["connections"]

    async def poll(times):
        for _ in range(times):
            await connections()

    await eventually(lambda: server.stats()["totals"]["connections"] == 0)
    async with asyncio.TaskGroup() as others:
        for _ in range(40):  # More than a control socket takes at once.
            others.create_task(poll(10))
        for expected in range(1, 21):
            await connect(server)
            assert await connections() == expected


async def test_metrics_has_every_counter_and_passes_promtools_lint(server, connect, name):
    client = await connect(server)
    await client.subscribe(name)
    await server.api().publish(name)
    await client.expect("e")
    cause = (await server.api().request("GET", "channels", auth_timestamp=1)).cause
    found, stats = samples(server), server.worker_stats()
    (app,) = stats["apps"]
    for counter in ("events", "deliveries", "connects"):
        assert value(found, f"{counter}_total", app_id=app["app_id"]) == app["counters"][counter] > 0
    names = {sample.name for sample in found}
    assert {f"keepwire_{counter}_total" for counter in app["counters"]} <= names
    assert {f"keepwire_worker_{counter}_total" for counter in stats["counters"]} <= names
    assert value(found, "refusals_total", cause=cause) == 1
    assert value(found, "outbox_fill_ratio_bucket", le="1.0") == value(found, "outbox_fill_ratio_count")
    assert 0 < value(found, "memory_headroom_bytes") < value(found, "memory_limit_bytes")

    await fetch(server.address, "/apps/unknown/channels")
    text = server.console_get("/metrics")
    alerted = re.findall(r"keepwire_\w+", (ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert alerted
    # tests/certificates and tests/packaging have servers with the others.
    for metric in [each for each in alerted if not re.match("keepwire_(certificate|acme|backup)_", each)]:
        assert re.search(rf"\n{metric}[{{ ]", text), "an alert rule names a metric that does not exist"
    lint = subprocess.run(
        [require("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert lint.returncode == 0, lint.stderr


async def test_metrics_say_who_uses_the_core_and_the_memory(serve, connect):
    apps = [APP.config(), (other := App.numbered(2)).config(account="acme")]
    server = serve({"apps": apps, "accounts": [{"name": "acme", "incarnation": 1}], "memory_budget": "200MB"})
    light, heavy = await connect(server), await connect(server, app=other)
    await light.subscribe("one")
    for number in range(50):
        await heavy.subscribe(f"many-{number}")
    found, tenants = samples(server), ("app:1", "account:acme~000000000001")
    little, much = (value(found, "tenant_memory_bytes", tenant=each, part="tables") for each in tenants)
    assert 0 < 10 * little < much
    assert value(found, "budget_used_bytes", part="tables") == little + much
    limits = [sample.value for sample in found if sample.name == "keepwire_budget_limit_bytes"]
    assert 100 << 20 < sum(limits) < value(found, "memory_budget_bytes") == 200 << 20
    for tenant in tenants:
        assert value(found, "tenant_busy_seconds_total", tenant=tenant) > 0
        assert value(found, "tenant_descriptors", tenant=tenant) == 1
        assert value(found, "tenant_shedding", tenant=tenant) == 0
    await server.api().publish("one")  # Unlike a lone subscribe, its fan-out is queued.
    assert value(samples(server), "tenant_wait_seconds_total", tenant="app:1") > 0


def test_a_worker_of_the_first_release_has_its_other_metrics(server):
    new = server.worker_stats()
    old = {key: new[key] for key in new.keys() - {"memory_budget", "budgets", "shares"}}
    console = {"store_error": None, "store_failures": 0, "key_evictions": 0, "refusals": {}}
    text = metrics.render(Sample(0, {"new": new, "old": old}, {}, None), console)
    assert 'keepwire_sockets{worker="old"}' in text
    assert set(re.findall(r'keepwire_(?:tenant|budget|memory)_.*worker="(\w+)"', text)) == {"new"}


async def test_apps_come_by_the_page_and_odd_ids_are_escaped(serve):
    apps = [App.numbered(number) for number in range(1, 261)]
    odd = {"id": 'a"b\\c\n' + "é" * 400, "key": "odd", "secret": "odd"}
    server = serve({"apps": [*(app.config() for app in apps), odd]})
    for app in apps:
        await server.api(app).publish("news")
    server.ask_worker("slowest", app=odd["id"])  # Now it has been used too.
    stats = server.stats()
    assert [app["app_id"] for app in stats["apps"]] == [*(app.id for app in apps), odd["id"]]
    assert stats["totals"]["counters"]["events"] == 260
    assert "more_apps" not in stats["workers"][0]
    found = samples(server)
    assert [value(found, "events_total", app_id=app_id) for app_id in ("260", odd["id"])] == [1, 0]


def test_a_worker_that_does_not_answer_is_named_and_has_no_figures(server, operator):
    with frozen(server.worker_pid):
        response, found = operator.get(f"{operator.root}/stats"), samples(server)
        assert refusal(operator.get("activity")) == (503, "worker_down")
    assert response.status_code == 503
    assert "worker-0 does not answer" in response.json()["error"]
    assert response.json()["totals"] is response.json()["apps"] is None
    assert response.json()["keeper"]["pid"] == server.process.pid
    assert value(found, "worker_up") == 0
    assert "keepwire_connections" not in {sample.name for sample in found}
    assert value(samples(server), "worker_up") == 1


def test_the_loop_lag_shows_how_long_a_worker_stood_still(server):
    with frozen(server.worker_pid):
        time.sleep(0.6)  # The stall to be measured. Up to a tick of it, 0.1 s, passes before one is due.
    lag = wait_until(lambda: (lag := value(samples(server), "loop_lag_seconds")) > 0.4 and lag)
    assert lag < time.time() - psutil.Process(server.worker_pid).create_time(), "it is not in seconds"


def test_stats_and_metrics_take_a_stored_token_and_up_needs_none(server, operator):
    token = ok(operator.post("tokens", json={"name": "prometheus"}))["token"]
    with client_of(server.console_address, token) as scraper, client_of(server.console_address) as nobody:
        for path, status in (("/stats", 401), ("/metrics", 401), ("/up", 200)):
            assert scraper.get(scraper.root + path).status_code == 200
            assert nobody.get(nobody.root + path).status_code == status


def test_a_forwarded_address_counts_only_from_a_trusted_proxy(server, operator):
    secret = server.cli("login").stdout.strip().rpartition("/")[2]
    with client_of(server.console_address) as browser:
        ok(browser.post("session/link", json={"secret": secret}, headers={"X-Forwarded-For": "192.0.2.1"}))
    assert ok(operator.get("actions"))[0]["detail"] == "from 127.0.0.1"


def test_the_console_yields_the_processor_to_the_worker(server):
    console, worker = (
        os.getpriority(os.PRIO_PROCESS, server.child_pid(name)) for name in ("console", "worker")
    )
    assert console == min(worker + 5, 19)


def test_the_first_link_goes_to_standard_output_once_and_a_restart_is_counted(serve, tmp_path):
    output = tmp_path / "stdout"
    with output.open("ab") as file:
        server = serve(stdout=file)
    (secret,) = wait_until(lambda: re.findall(r"/#/link/(\S+)", output.read_text()))
    first = server.child_pid("console")
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: server.child_pid("console") not in (first, None))
    assert value(samples(server), "restarts_total", process="console") == 1
    with client_of(server.console_address) as browser:
        ok(browser.post("session/link", json={"secret": secret}))
    assert server.stop() == 0
    assert output.read_text().count("/#/link/") == 1
    assert secret not in server.logs


async def test_no_poll_fails_during_an_upgrade(server, operator):
    old = server.child_pid("console")
    upgrade = asyncio.create_task(asyncio.to_thread(server.upgrade))
    while is_alive(old) or not upgrade.done():
        kept_alive, fresh = ok(operator.get(f"{operator.root}/stats")), server.stats()
        assert kept_alive["totals"]["apps"] == fresh["totals"]["apps"]
        await asyncio.sleep(0.01)
    await upgrade


def test_nothing_is_imported_once_it_serves_because_a_deploy_may_delete_its_release(serve):
    server = serve(env={"PYTHONPROFILEIMPORTTIME": "1"})
    wait_until(lambda: "/#/link/" in server.logs)
    with client_of(server.console_address, ADMIN_TOKEN) as operator:
        assert operator.get(operator.root).status_code == 200
        start = len(server.logs)
        ok(operator.post("accounts", json={"name": "acme"}))
        ok(operator.put("accounts/acme/password", json={"password": "long enough"}))
        assert refusal(operator.post("apps", json={"wrong": 1})) == (422, "invalid")
        paths = ok(operator.get("openapi.json"))["paths"]
        assert len(paths) > 20
        for path in paths:
            assert operator.get(operator.root + path.replace("{app_id}", "1")).status_code < 500
    assert "import time:" in server.logs[:start]
    assert "import time:" not in server.logs[start:]
