"""A newcomer's first minutes, and what the logs say."""

import asyncio
import json
import re
import stat
import subprocess
import sys

import pytest

from tests.support.api import Api, App
from tests.support.server import ADMIN_TOKEN, APP, KEEPWIRE, Server
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow


class Unconfigured(Server):
    """No file and no data folder: only a home, and flags for free ports."""

    def __init__(self, home):
        super().__init__(folder=home, env={"HOME": str(home), "XDG_STATE_HOME": ""})
        self.data_dir = home / ".local/state/keepwire"

    def serve_arguments(self):
        return ["--port", "0", "--console-port", "0"]

    def printed_app(self):
        return App(
            *(re.search(rf"PUSHER_APP_{name}=(\w+)", self.logs)[1] for name in ("ID", "KEY", "SECRET"))
        )

    def popen(self, *args):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([KEEPWIRE, *args], env=self.env, **pipes)


@pytest.fixture(scope="module")
def newcomer(tmp_path_factory):
    with Unconfigured(tmp_path_factory.mktemp("home")) as server:
        yield server


async def test_the_first_start_binds_loopback_and_prints_an_app_that_works(newcomer, connect):
    app = newcomer.printed_app()
    assert newcomer.host == "127.0.0.1" and newcomer.console_address.startswith("127.0.0.1:")
    assert app.id.isdigit() and len(app.secret) >= 20
    for snippet in ("enabledTransports", f"wsPort: {newcomer.port}", f'pusher.Pusher(app_id="{app.id}"'):
        assert snippet in newcomer.logs
    client = await connect(newcomer, app)
    await client.subscribe("private-a")
    await Api(newcomer.address, app).publish("private-a")
    await client.expect("e")


def test_every_file_that_holds_the_secret_is_the_owners_alone(newcomer):
    secret = newcomer.printed_app().secret.encode()
    holders = [
        path for path in newcomer.data_dir.rglob("*") if path.is_file() and secret in path.read_bytes()
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}


def test_two_terminals_see_an_event_arrive(newcomer):
    with newcomer.popen("listen", "news", "presence-room", "--count", "1") as listener:
        try:
            assert "news" in listener.stderr.readline() and "presence-room" in listener.stderr.readline()
            with newcomer.popen("publish", "presence-room", "hello", "caf\u00e9") as publisher:
                assert publisher.wait(PATIENCE) == 0
            event = json.loads(listener.communicate(timeout=PATIENCE)[0])
        finally:
            listener.kill()
    assert event == {"event": "hello", "channel": "presence-room", "data": "caf\u00e9"}


@pytest.mark.parametrize("arguments", [("publish", "a b", "e"), ("listen", "a b")])
def test_the_servers_refusal_reaches_the_terminal(newcomer, arguments):
    result = newcomer.cli(*arguments, check=False)
    assert result.returncode == 1 and "is not a channel name" in result.stderr


async def test_the_app_is_kept_its_secret_is_printed_once_and_no_other_server_has_it(newcomer, tmp_path):
    with Unconfigured(tmp_path) as server:
        app = server.printed_app()
        server.stop()
        server.log_path.unlink()
        await Api(server.start().address, app).publish("a")
        assert app.secret not in server.logs
    assert app.secret != newcomer.printed_app().secret


def test_check_passes_a_good_file_and_neither_it_nor_serve_takes_a_bad_one(tmp_path):
    server = Server(folder=tmp_path)
    assert "valid" in server.cli("check", "--config", server.config_path).stdout
    server.configure(apps=[APP.config(max_conections=5)])
    for command in ("check", "serve"):
        result = server.cli(command, "--config", server.config_path, check=False)
        assert result.returncode == 2 and '"max_connections"' in result.stderr
        assert len(result.stderr.splitlines()) == 1
    assert not server.data_dir.exists()


def test_help_loads_no_heavy_library():
    imports = subprocess.run([sys.executable, "-X", "importtime", KEEPWIRE, "--help"], capture_output=True)
    assert b"serve" in imports.stdout
    assert re.findall(rb"\| +(pydantic|aiohttp|sqlalchemy|fastapi|uvloop)\n", imports.stderr) == []


async def test_verbose_logs_each_step_but_no_secret_and_no_forged_line(serve, connect):
    server = serve({"log_format": "text"}, args=["--verbose"])
    api, client = server.api(), await connect(server)
    auth = client.subscription("private-room")["auth"]
    await client.subscribe("private-room")
    await api.publish("private-room", "first\nforged line \x1b[2J", "the payload")
    refused = api.target("POST", "events", b"{}", auth_timestamp=1)
    await api.request("POST", "events", b"{}", auth_timestamp=1)
    await asyncio.to_thread(server.stats)
    await client.close()
    await eventually(lambda: "disconnect" in server.logs)

    lines = [line for line in server.logs.splitlines() if client.socket_id in line or "private-room" in line]
    assert [line.split()[3] for line in lines] == [
        "connect",
        "subscribe",
        "event",
        "unsubscribe",
        "disconnect",
    ]
    for hidden in (APP.secret, ADMIN_TOKEN, auth[-64:], refused[-64:], "the payload", "\nforged", "\x1b"):
        assert hidden not in server.logs


async def test_without_verbose_clients_leave_no_trace_but_the_send_path_is_named(server, connect):
    client = await connect(server)
    await client.close()
    assert client.socket_id not in server.logs
    assert server.worker_stats()["send_path"] in [record.get("send_path") for record in server.log_records()]


async def test_a_log_that_nobody_reads_stops_nothing(serve, connect, open_socket):
    server = serve(args=["--verbose"], stderr=subprocess.PIPE)
    with server.process.stderr:
        back_end = await open_socket(server)
        answers = await back_end.pipeline([server.api().publish_wire("a")] * 12_000)
        assert {answer.status for answer in answers} == {200}
        assert server.worker_stats()["counters"]["dropped_log_lines"] > 0
        assert await asyncio.to_thread(server.stop) == 0
