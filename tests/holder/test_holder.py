"""The holder alone. Its protocol is frozen, so these tests spell it out."""

import json
import os
import resource
import socket
import struct
import subprocess
import sys

import pytest

from tests.support.holder import Holder
from tests.support.server import Server
from tests.support.waiting import PATIENCE, wait_until

HELLO, WELCOME, FINAL, COMMITTED, FAILED = 1, 2, 5, 6, 7


@pytest.fixture(scope="module")
def server():
    server = Server()
    with Holder(server) as server.holder:
        yield server
    server.close()


def send(sock, kind, body, number=0, fds=()):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    socket.send_fds(sock, [b"KWU1" + struct.pack("!BHI", kind, len(fds), number) + body], fds)


def receive(sock):
    sock.settimeout(PATIENCE)
    packet, fds, _, _ = socket.recv_fds(sock, 65536, 10)
    return packet[4], packet[11:], fds


def ask(server, request, fds=()):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.connect(str(server.data_dir / "run" / "holder.sock"))
        send(sock, HELLO, request, fds=fds)
        return receive(sock)[:2]


def open_handover(server, request, tmp_path):
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    token = (tmp_path / os.urandom(4).hex()).open("a+b", buffering=0)
    token.write(b"?")
    with theirs:
        assert ask(server, request, [theirs.fileno(), token.fileno()]) == (WELCOME, b"{}")
    return ours, token


def test_a_parcel_is_given_as_often_as_it_is_asked_for_but_for_good_only_once(server, tmp_path):
    client, held = socket.socketpair()
    link, token = open_handover(server, {"command": "take", "label": ["any", "thing"]}, tmp_path)
    with link, token, held:
        assert json.loads(receive(link)[1])["info"] == {"hold_time": 120}
        send(link, WELCOME, {"format": 77})
        send(link, FINAL, b"\xff no format at all", 1, [held.fileno()])
        assert receive(link)[0] == COMMITTED
    status = json.loads(ask(server, {"command": "status"})[1])
    assert status == {"protocol": 1, "hold_time": 120, "parcels": [{"id": 1, "label": ["any", "thing"]}]}

    for vote in (b"", b"c"):
        link, token = open_handover(server, {"command": "give", "id": 1}, tmp_path)
        with link, token:
            send(link, HELLO, {"formats": [76, 77, 78], "info": {}})
            assert receive(link)[:2] == (WELCOME, b'{"format": 77}')
            (fd,) = receive(link)[2]
            assert receive(link) == (FINAL, b"\xff no format at all", [])
            os.close(fd)
            token.write(vote)
    link, token = open_handover(server, {"command": "give", "id": 1}, tmp_path)
    with link, token, client:
        client.settimeout(PATIENCE)
        assert link.recv(100) == client.recv(100) == b""
    wait_until(lambda: not server.holder.client.parcels())


@pytest.mark.parametrize("request_", [b"\xff", b"[]", b'{"command": "give", "id": 1}'])
def test_a_bad_request_is_refused_with_a_reason(server, request_):
    kind, reason = ask(server, request_)
    assert kind == FAILED and reason and server.holder.client.status()


def test_only_the_folders_owner_can_reach_it_and_it_leaves_no_core(server):
    run = server.data_dir / "run"
    assert [each.stat().st_mode & 0o777 for each in (run, *run.iterdir())] == [0o700, 0o600]
    assert resource.prlimit(server.holder.process.pid, resource.RLIMIT_CORE) == (0, 0)


def test_a_second_holder_is_refused(server):
    second = server.cli("hold", check=False)
    assert second.returncode == 1 and "another process is listening there" in second.stderr


def test_it_imports_only_a_little_of_the_standard_library():
    listing = (
        "import sys; old = {*sys.modules}; import keepwire.holder.__main__; print(*{*sys.modules} - old)"
    )
    names = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
    packages = {name.partition(".")[0] for name in names}
    assert packages - sys.stdlib_module_names == {"keepwire"} and not packages & {"asyncio", "ssl"}
