import contextlib
import os
import socket
import sys

import pytest

from tests.support.waiting import PATIENCE
from tests.upgrade_library.harness import EXAMPLES, HERE, Service, write_settings

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture
def launch(tmp_path):
    """`launch(command)` gives a running Service whose control socket is `tmp_path / "control"`."""
    with contextlib.ExitStack() as stack:

        def launch(command, folder=tmp_path, env=(), **options):
            service = Service(folder, command, env={**os.environ, **dict(env)}, **options)
            stack.callback(service.close)
            service.await_start()
            return service

        yield launch


@pytest.fixture
def threaded(launch, tmp_path):
    """Starts servers/threaded.py, which uses the blocking Upgrader."""

    def start(*, under=(), env=(), **settings):
        write_settings(tmp_path, settings)
        return launch([*under, sys.executable, HERE / "servers" / "threaded.py", tmp_path], env=env)

    return start


@pytest.fixture
def faulty(launch, tmp_path):
    """Starts servers/faulty.py: the echo example, failing where its settings say."""

    def start(*, under=(), **settings):
        write_settings(tmp_path, settings)
        command = [*under, sys.executable, HERE / "servers" / "faulty.py", tmp_path]
        search_path = filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")])
        return launch(command, env={"PYTHONPATH": os.pathsep.join(search_path)})

    return start


class NotifySocket:
    """Stands in for systemd: a real datagram socket that also learns who sent each message."""

    def __init__(self, sock, address):
        self.sock, self.env = sock, {"NOTIFY_SOCKET": address}

    def next(self):
        data, [(_, _, credentials)], _, _ = self.sock.recvmsg(4096, socket.CMSG_SPACE(12))
        fields = dict(line.split("=", 1) for line in data.decode().split("\n"))
        return int.from_bytes(credentials[:4], sys.byteorder), fields

    def next_from(self, pid):
        """As with NotifyAccess=main, other processes' messages are dropped."""
        while (message := self.next())[0] != pid:
            pass
        return message[1]


@pytest.fixture
def systemd(name):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        sock.bind(f"\0keepwire-test-{name}")
        sock.settimeout(PATIENCE)
        yield NotifySocket(sock, f"@keepwire-test-{name}")
