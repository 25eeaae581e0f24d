"""The dashboard's process comes when it is asked for and goes when it is idle, and nothing else needs it."""

import os
import re
import signal
import socket
import sqlite3
import ssl
import subprocess
import sys
import time
from asyncio import to_thread
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import psutil
import pytest

from tests.console.support import PASSWORD, client_of, ok, refusal
from tests.node.test_upgrade import install
from tests.support.client import RawSocket
from tests.support.server import ADMIN_TOKEN, APP, Server, is_alive
from tests.support.tls import CA_FILE, certificate
from tests.support.waiting import PATIENCE, eventually, outlast, wait_until

pytestmark = pytest.mark.slow
UP = b"GET /up HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture(scope="module")
def server():
    with Server({"console_idle": 1}) as server:
        yield server


@pytest.fixture
def client(server):
    with ExitStack() as stack:
        yield lambda token=None, to=server: stack.enter_context(client_of(to.console_address, token))


def dashboards(server):
    return [each.pid for each in psutil.Process(server.child_pid("console")).children()]


def rest(server):
    wait_until(lambda: not dashboards(server))


def exchange(server, *pieces):
    host, _, port = server.console_address.rpartition(":")
    with socket.create_connection((host, port), PATIENCE) as sock, sock.makefile("rb") as answers:
        for piece in pieces:
            sock.sendall(piece)
        return re.findall(rb"HTTP/1\.1 (\d+)", answers.read())


def test_what_stays_running_imports_no_large_library():
    large = {"pydantic", "aiohttp", "sqlalchemy", "starlette", "uvicorn", "cryptography"}
    for module, more in (("tools.console.main", set()), ("keeper.__main__", {"_ssl", "_hashlib", "msgspec"})):
        script = f"import sys, keepwire.{module}; print({large | more} & sys.modules.keys())"
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_monitoring_wakes_nothing_whether_its_token_is_good_or_not(server, client):
    made = ok(client(ADMIN_TOKEN).post("tokens", json={"name": "prometheus"}))
    rest(server)
    for token, status in ((ADMIN_TOKEN, 200), (made["token"], 200), ("wrong", 401), (None, 401)):
        asking = client(token)
        answers = [asking.get(f"{asking.root}/{path}") for path in ("stats", "metrics?a=b", "up")]
        assert [each.status_code for each in answers] == [status, status, 200]
    assert exchange(server, b"GET /up HTTP/1.0\r\n\r\n") == [b"200"]
    assert dashboards(server) == []
    for process in ("console", "worker"):
        assert "pydantic_core" not in Path(f"/proc/{server.child_pid(process)}/maps").read_text()

    ok(client(ADMIN_TOKEN).delete(f"tokens/{made['id']}"))
    revoked = client(made["token"])
    assert refusal(revoked.get(f"{revoked.root}/metrics")) == (401, "unauthenticated")


@pytest.mark.parametrize("token", [ADMIN_TOKEN, "wrong", None])
def test_both_processes_answer_alike(server, client, token):
    asking = client(token)
    for path in ("up", "stats", "metrics"):
        own = asking.get(f"{asking.root}/{path}")
        relayed = asking.request("GET", f"{asking.root}/{path}", content="a body")
        assert relayed.headers.pop("connection") == "close" and "connection" not in own.headers
        assert own.status_code == relayed.status_code and own.content[:11] == relayed.content[:11]
        varying = {"date": "", "content-length": ""}
        assert dict(own.headers) | varying == dict(relayed.headers) | varying


def test_a_login_reads_the_figures_and_a_tenant_does_not(server, client):
    operator, browser = client(ADMIN_TOKEN), client()
    ok(operator.post("accounts", json={"name": "acme", "password": PASSWORD}))
    tenant = client(ok(operator.post("tokens", json={"name": "t", "account": "acme"}))["token"])
    ok(browser.post("session/link", json={"secret": server.cli("login").stdout.strip().rpartition("/")[2]}))
    rest(server)
    assert "keepwire_worker_up" in browser.get(f"{browser.root}/metrics").text
    assert refusal(tenant.get(f"{tenant.root}/metrics")) == (403, "operator_only")


def test_it_goes_though_a_connection_that_woke_it_keeps_polling_and_its_counts_stay(server, client):
    operator = client(ADMIN_TOKEN)

    def not_found():
        return ok(operator.get(f"{operator.root}/stats"))["console"]["refusals"].get("not_found", 0)

    before = not_found()
    for count in (1, 2):
        assert refusal(operator.get("apps/unknown")) == (404, "not_found")
        assert not_found() == before + count
        wait_until(lambda: not_found() and not dashboards(server))
        assert not_found() == before + count
    assert "Traceback" not in server.logs and server.status()["restarts"] == 0


def test_once_it_has_loaded_it_yields_to_the_worker_as_the_console_does(server):
    server.console_get("/api/v1/apps")
    console, dashboard = psutil.Process(server.child_pid("console")), psutil.Process(dashboards(server)[-1])
    assert dashboard.nice() == console.nice() == min(psutil.Process(server.worker_pid).nice() + 5, 19)


def test_requests_keep_their_order_where_a_connection_passes_to_the_dashboard(server):
    last = b"GET /api/v1/apps HTTP/1.1\r\nConnection: close\r\n\r\n"
    assert exchange(server, UP[:9], UP[9:] + UP + b"GET /none HTTP/1.1\r\n\r\n" + last) == [
        b"200",
        b"200",
        b"404",
        b"401",
    ]
    assert exchange(server, UP[:-2] + b"A: " + b"a" * 32_770) == [b"431"]
    assert exchange(server, b"\0\r\n\r\n") == [b"400"]


def test_no_request_is_lost_as_it_comes_and_goes(serve):
    server, seen = serve({"console_idle": "1ms"}), set()

    def keep_asking(pause):
        while len(seen) < 3:
            assert APP.key in server.console_get("/api/v1/apps")
            seen.update(dashboards(server))
            time.sleep(pause)

    with ThreadPoolExecutor() as threads:
        list(threads.map(keep_asking, (0.02, 0.11, 0.23)))


async def test_usage_charts_and_changes_go_on_while_it_is_away(serve, connect, client):
    server = serve(
        {
            "apps": None,
            "accounts": [{"name": "a", "plan": "p"}],
            "plans": [{"name": "p", "max_connections": 9}],
        }
    )
    await to_thread(
        server.cli, "apps", "create", "Shop", *(f"{k}={v}" for k, v in APP.config(account="a").items())
    )
    (server.data_dir / "run" / "roster.json").unlink()
    await eventually((server.data_dir / "run" / "roster.json").exists)

    async def is_published():
        return (await server.api(APP).try_publish("a")).status == 200

    await eventually(is_published)
    await connect(server, APP)
    used = 'keepwire_quota_used{account="a",app_id="",quota="max_connections"} 1.0'
    await eventually(lambda: used in server.console_get("/metrics"))

    def stored(file, query):
        with closing(sqlite3.connect(server.data_dir / file)) as db:
            return db.execute(query).fetchone()[0]

    await eventually(
        lambda: stored("tenants.db", "SELECT sum(amount) FROM usage WHERE metric = 'messages'") == 1
    )
    await eventually((server.data_dir / "charts-v1.db").exists)
    assert dashboards(server) == []
    operator = client(ADMIN_TOKEN, server)
    await eventually(lambda: 1 in ok(operator.get("charts"))["connections"])
    assert ok(operator.get("accounts/a"))["usage"]["connections"] == 1


def test_the_operator_is_told_of_an_account_while_it_is_away(serve):
    with socket.create_server(("127.0.0.1", 0)) as billing:
        url, today = f"http://127.0.0.1:{billing.getsockname()[1]}/", time.strftime("%Y-%m-%d", time.gmtime())
        server = serve({"operator_webhook": url, "operator_webhook_secret": "s"})
        server.cli("accounts", "create", "acme", f"expires={today}")
        billing.settimeout(PATIENCE)
        with billing.accept()[0] as call, call.makefile("rb") as request:
            assert request.readline().startswith(b"POST / ")
    assert dashboards(server) == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_one_that_crashes_or_hangs_is_replaced_and_none_outlives_its_console(serve, number):
    server = serve({"hang_timeout": 3})
    server.console_get("/api/v1/apps")
    os.kill(*dashboards(server), number)
    assert "keepwire_worker_up" in server.console_get("/metrics")
    rest(server)
    wait_until(lambda: "the dashboard failed" in server.logs)
    assert '{cause="dashboard_failed"} 1' in server.console_get("/metrics")
    server.console_get("/api/v1/apps")
    (second,) = dashboards(server)
    os.kill(server.child_pid("console"), signal.SIGKILL)
    wait_until(lambda: not is_alive(second))


def test_a_broken_dashboard_fails_an_upgrade_and_costs_a_running_server_only_itself(serve, client, tmp_path):
    install(release := tmp_path / "release", "1.0")
    server = serve(command=[release / "bin" / "keepwire"], env={"PYTHONPATH": ""})
    operator = client(ADMIN_TOKEN, server)
    next(release.rglob("keepwire/dashboard.py")).write_text("import what_is_missing")
    assert "what_is_missing" in server.cli("upgrade", check=False).stderr
    assert refusal(operator.get("apps")) == (503, "dashboard_down")

    release.rename(tmp_path / "removed")
    wait_until(lambda: refusal(operator.get("apps")) and "No such file" in server.logs, 3 * PATIENCE)
    assert "keepwire upgrade" in operator.get("apps").text
    assert 'cause="dashboard_down"' in server.console_get("/metrics")

    install(release, "2.0")  # Which this console starts though it is of another release.
    wait_until(lambda: operator.get("apps").is_success)
    assert server.upgrade()["to_version"] == "2.0"


def test_with_console_tls_the_dashboard_knows_the_scheme_and_the_address(serve, tmp_path):
    server = serve({"console_tls": True, **certificate(tmp_path)})
    base, trust = f"https://{server.console_address}", ssl.create_default_context(cafile=CA_FILE)
    with httpx.Client(base_url=base, verify=trust, trust_env=False, timeout=PATIENCE) as browser:
        assert browser.get("/metrics", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}).is_success
        assert dashboards(server) == []
        secret = server.cli("login").stdout.strip().rpartition("/")[2]
        assert (
            "; Secure" in browser.post("/api/v1/session/link", json={"secret": secret}).headers["set-cookie"]
        )
        assert ok(browser.get("/api/v1/actions"))[0]["detail"] == "from 127.0.0.1"


def test_a_crowd_that_wakes_it_is_answered(server):
    rest(server)
    host, _, port = server.console_address.rpartition(":")
    with ExitStack() as stack:
        crowd = [stack.enter_context(socket.create_connection((host, port), PATIENCE)) for _ in range(400)]
        for sock in crowd:
            sock.sendall(b"PUT /up HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        assert {sock.recv(12) for sock in crowd} == {b"HTTP/1.1 405"}  # Which only the dashboard says.


async def test_it_outlasts_a_request_that_is_slow_to_arrive(server):
    sock, body = await RawSocket.open(server.console_address), b'{"name": "slow"}'
    head = f"POST /api/v1/accounts HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n"
    await sock.write(f"{head}Content-Type: application/json\r\nContent-Length: 16\r\n\r\n".encode())
    await eventually(lambda: dashboards(server))
    await outlast(4)
    await sock.write(body)
    assert (await sock.response()).status == 201
    sock.abort()
