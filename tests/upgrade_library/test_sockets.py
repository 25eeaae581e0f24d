import asyncio
import contextlib
import json
import os
import resource
import socket
import stat

import pytest

from keepwire.system.control import ask, serve_control
from keepwire.system.sockets import bind_tcp, bind_udp, bind_unix, connect_unix, raise_descriptor_limit
from tests.support.waiting import PATIENCE


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1", "[::1]", "::ffff:127.0.0.1"])
def test_a_listener_is_non_blocking_private_and_reachable(host):
    if ":" in host:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("no IPv6 here")
    with bind_tcp(host, 0) as listener:
        assert (listener.getblocking(), listener.get_inheritable()) == (False, False)
        # The mapped address binds only to a dual-stack socket, as "::" is.
        client_host = "::1" if "::1" in host else "127.0.0.1"
        socket.create_connection((client_host, listener.getsockname()[1])).close()


@pytest.mark.parametrize("bind", [bind_tcp, bind_udp])
def test_a_taken_or_impossible_port_is_named(bind):
    with bind("127.0.0.1", 0) as first:
        port = first.getsockname()[1]
        with pytest.raises(OSError, match=f"127.0.0.1:{port}: Address already in use"):
            bind("127.0.0.1", port)
    with pytest.raises(OSError, match="70000: a port is a number from 0 to 65535"):
        bind("127.0.0.1", 70000)


@pytest.mark.parametrize("depth", [1, 200])
def test_a_unix_path_of_any_length_is_replaced_only_when_stale(tmp_path, depth):
    path = tmp_path / ("é" * (depth // 2) + "d") / "socket"
    path.parent.mkdir()
    with bind_unix(path, 0o660):
        assert stat.S_IMODE(path.stat().st_mode) == 0o660
        with pytest.raises(OSError, match="another process is listening"):
            bind_unix(path, 0o600)
    with pytest.raises(ConnectionRefusedError, match="d/socket"):
        connect_unix(path, 1)
    with bind_unix(path, 0o600) as listener, connect_unix(path, 1):
        listener.accept()[0].close()


def test_a_file_that_is_not_a_socket_is_never_replaced(tmp_path):
    (tmp_path / "notes").write_text("precious")
    with pytest.raises(OSError, match="notes: the path exists and is not a socket"):
        bind_unix(tmp_path / "notes", 0o600)
    assert (tmp_path / "notes").read_text() == "precious"


def test_connecting_to_a_full_backlog_times_out(tmp_path):
    path = tmp_path / "full"
    with bind_unix(path, 0o600, backlog=0), connect_unix(path, 1), pytest.raises(TimeoutError, match="full"):
        connect_unix(path, 0.05)


def test_the_descriptor_limit_is_raised_to_the_hard_one():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    assert raise_descriptor_limit() == resource.getrlimit(resource.RLIMIT_NOFILE)[0] == limits[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
async def control(tmp_path):
    async def handle(request):
        if request.get("hang"):
            await asyncio.Event().wait()
        return {"double": request["text"] * 2}

    with bind_unix(tmp_path / "control", 0o600) as listener:
        serving = asyncio.create_task(serve_control(listener, handle))
        yield tmp_path / "control"
        serving.cancel()
        await asyncio.wait([serving])
        connect_unix(tmp_path / "control", 1).close()  # The listener is still the caller's.


def send_raw(path, data):
    with connect_unix(path, PATIENCE) as sock, sock.makefile("rb") as lines:
        with contextlib.suppress(ConnectionError):
            sock.sendall(data)
        return json.loads(lines.readline())


async def test_a_request_gets_its_answer_or_the_handler_s_error(control):
    assert await asyncio.to_thread(ask, control, {"text": "é\n"}, PATIENCE) == {"double": "é\né\n"}
    assert await asyncio.to_thread(ask, control, {}, PATIENCE) == {"error": "KeyError: 'text'"}
    with pytest.raises(TimeoutError, match=r"no answer within 0\.05 s"):
        await asyncio.to_thread(ask, control, {"hang": True}, 0.05)


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"upgrade\n", "bad request: Expecting value"),
        (b"[]\n", "expected a JSON object"),
        (b"\xff\n", "bad request"),
        (b"[" * 50_000 + b"\n", "bad request"),
        (b" " * 100_000, "longer than 65536 bytes"),
    ],
    ids=["word", "list", "binary", "deep", "long"],
)
async def test_a_bad_request_is_told_why(control, data, error):
    assert error in (await asyncio.to_thread(send_raw, control, data))["error"]


async def test_silent_and_surplus_clients_are_turned_away(control, monkeypatch):
    monkeypatch.setattr("keepwire.system.control.CLIENT_TIMEOUT", 0.05)
    assert "no request arrived" in (await asyncio.to_thread(send_raw, control, b"{"))["error"]
    monkeypatch.setattr("keepwire.system.control.MAX_CLIENTS", 1)
    with connect_unix(control, PATIENCE) as first:
        first.sendall(b'{"hang": true}\n')
        assert "already has 1" in (await asyncio.to_thread(ask, control, {"text": ""}, PATIENCE))["error"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as another user")
async def test_another_user_is_refused_even_if_the_mode_lets_them_in(control):
    control.chmod(0o666)
    address = os.open(control, os.O_PATH)  # The folders above it are root's alone.
    with socket.socket(socket.AF_UNIX) as sock:
        os.seteuid(65534)
        try:
            sock.connect(f"/proc/self/fd/{address}")
        finally:
            os.seteuid(0)
            os.close(address)
        sock.settimeout(PATIENCE)
        assert b"only the server's own user and root" in await asyncio.to_thread(sock.recv, 999)
