"""Real server processes for the library's tests, and clients that check every byte."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from keepwire.system.control import ask
from tests.support.waiting import PATIENCE, wait_until

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples" / "upgrade"
CLI = [sys.executable, "-m", "keepwire.upgrade"]


def process_state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def gone(pid):
    return process_state(pid) in (None, "Z")


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def descriptors(pid="self"):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


class Service:
    """A server and all its successors, which share a process group of their own."""

    def __init__(self, folder, command, **options):
        self.folder, self.control = folder, folder / "control"
        with (folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command], stdout=log, stderr=log, start_new_session=True, **options
            )

    def await_start(self):
        self.port = int(wait_until(lambda: re.search(r"serves port (\d+)", self.log))[1])
        self.first_pid = self.pid

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def pid(self):
        return self.ask("status")["pid"]

    def ask(self, command, **fields):
        return ask(self.control, {"command": command, **fields}, PATIENCE)

    def upgrade(self):
        answer = self.ask("upgrade")
        assert "error" not in answer
        return answer

    def configure(self, **settings):
        write_settings(self.folder, settings)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.log[-8000:])


def write_settings(folder, settings):
    options = {"freeze_timeout": PATIENCE} | settings.get("options", {})
    (folder / "settings.new").write_text(json.dumps(settings | {"options": options}))
    (folder / "settings.new").replace(folder / "settings.json")


def say(sock, line="facts"):
    """One exchange with servers/threaded.py."""
    sock.sendall(f"{line}\n".encode())
    with sock.makefile("rb") as lines:
        return json.loads(lines.readline())


def facts(service, line="facts"):
    with service.connect() as sock:
        return say(sock, line)


def receive(sock, size):
    data = bytearray()
    while len(data) < size and (more := sock.recv(size - len(data))):
        data += more
    return bytes(data)


class Load:
    """Threads that each repeat a step until the block ends, which fails if any step did."""

    def __init__(self, steps):
        self.counts = [0] * len(steps)
        self.errors = []
        self.running = True
        self.threads = [threading.Thread(target=self.repeat, args=item) for item in enumerate(steps)]

    def repeat(self, index, step):
        try:
            while self.running:
                step()
                self.counts[index] += 1
        except Exception as error:  # noqa: BLE001
            self.errors.append(error)

    def await_progress(self):
        before = list(self.counts)
        wait_until(
            lambda: self.errors or all(now > then + 1 for now, then in zip(self.counts, before, strict=True))
        )
        assert not self.errors

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.await_progress()
        finally:
            self.running = False
            for thread in self.threads:
                thread.join()
        assert kind or not self.errors


@contextlib.contextmanager
def echo_load(service, streams=4):
    """Clients that are always in mid-line, one that does not read, and others that come and go."""
    with contextlib.ExitStack() as stack:

        def stream(seed):
            sock, chance = stack.enter_context(service.connect()), random.Random(seed)
            begun = b""

            def step():
                nonlocal begun
                rest, following = (chance.randbytes(chance.randint(1, 99)).hex().encode() for _ in range(2))
                sock.sendall(rest + b"\n" + following)
                assert receive(sock, len(begun + rest) + 1) == begun + rest + b"\n"
                begun = following
                time.sleep(0.001)

            return step

        def visit():
            with service.connect() as sock:
                sock.sendall(b"hello\n")
                sock.shutdown(socket.SHUT_WR)
                assert receive(sock, 99) == b"hello\n"
            time.sleep(0.002)

        slow = stack.enter_context(service.connect())
        unanswered = fill(slow)
        with Load([visit, *map(stream, range(streams))]) as load:
            load.await_progress()
            yield load
        assert receive(slow, len(unanswered)) == unanswered


def fill(sock):
    """Send numbered lines until the server, unable to write, stops reading. Returns the whole ones."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
    sock.settimeout(0.1)
    sent, pending, number = bytearray(), b"", 0
    with contextlib.suppress(TimeoutError):
        while True:
            number += 1
            pending = pending or b"%09d" % number * 1000 + b"\n"
            count = sock.send(pending)
            sent += pending[:count]
            pending = pending[count:]
    sock.settimeout(PATIENCE)
    return bytes(sent[: sent.rindex(b"\n") + 1])
