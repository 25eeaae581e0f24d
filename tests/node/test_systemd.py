"""Against a stand-in for systemd: a datagram socket, and listeners passed as it passes them."""

import asyncio
import signal
import socket
import time

import pytest

from tests.support.api import fetch
from tests.support.server import Server
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.slow


class Manager:
    def __init__(self, sock):
        self._sock = sock
        self.heard = []

    def wait_for(self, key):
        """The next message that has the key. NotifyAccess=main would drop one from any other process."""
        while True:
            data, [(_, _, credentials)], _, _ = self._sock.recvmsg(4096, 64)
            assert int.from_bytes(credentials[:4], "little") == self.main_pid
            self.heard.append(dict(line.split("=", 1) for line in data.decode().splitlines()))
            if key in self.heard[-1]:
                return self.heard[-1]


@pytest.fixture
def notify_socket(name):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(f"\0keepwire-test-{name}")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        sock.settimeout(3 * PATIENCE)
        yield sock


def test_it_is_told_of_the_start_each_reload_the_watchdog_and_the_stop(notify_socket, name):
    env = {"NOTIFY_SOCKET": f"@keepwire-test-{name}", "WATCHDOG_USEC": "1000000"}
    server = Server(env=env, wrapper=["sh", "-c", 'WATCHDOG_PID=$$ exec "$@"', "sh"])
    manager = Manager(notify_socket)
    try:
        server.spawn()
        manager.main_pid = server.process.pid
        manager.wait_for("READY")
        assert server.status()["ready"]
        manager.wait_for("WATCHDOG")

        for broken in (True, False):
            server.configure(prot=1 if broken else None)
            asked_at = time.monotonic_ns() // 1000
            server.process.send_signal(signal.SIGHUP)
            assert int(manager.wait_for("RELOADING")["MONOTONIC_USEC"]) >= asked_at
            assert ("prot" in manager.wait_for("READY")["STATUS"]) == broken
            manager.wait_for("WATCHDOG")
        assert server.status()["upgrades"] == 1
        assert not any("STOPPING" in message for message in manager.heard)

        server.process.terminate()
        manager.wait_for("STOPPING")
        assert server.process.wait(PATIENCE) == 0
    finally:
        server.close()


async def test_an_activated_socket_is_served_through_an_upgrade_and_its_path_is_left_alone(serve, tmp_path):
    path = tmp_path / "activated.sock"
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(str(path), family=socket.AF_UNIX) as unix,
    ):
        addresses = [f"127.0.0.1:{tcp.getsockname()[1]}", f"unix:{path}"]
        early = socket.create_connection(tcp.getsockname(), PATIENCE)
        early.sendall(b"GET /up HTTP/1.0\r\n\r\n")
        activate = 'LISTEN_PID=$$ LISTEN_FDS=2 LISTEN_FDNAMES=keepwire.socket:keepwire.socket exec "$@"'
        script = f"exec 3<&{tcp.fileno()} 4<&{unix.fileno()}; {activate}"
        server = serve(wrapper=["bash", "-c", script, "bash"], pass_fds=[tcp.fileno(), unix.fileno()])

    with early:
        assert early.recv(12) == b"HTTP/1.1 200"
    await asyncio.to_thread(server.upgrade)
    assert server.status()["addresses"]["public"] == addresses
    for address in addresses:
        assert (await fetch(address, "/ready")).status == 200
    server.stop()
    assert path.exists()
