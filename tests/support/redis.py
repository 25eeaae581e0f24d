"""A real Redis, Valkey or Sentinel on loopback. Free of pytest fixtures, so that benchmarks can use it."""

import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import redis

from tests.support.services import free_port, require, wait_for_port
from tests.support.waiting import wait_until


class Redis:
    """`with Redis() as redis:` gives `.url` and `.client`. `lines` are added to its configuration file."""

    def __init__(self, *lines, program="redis-server", args=(), password=None, wrapper=()):
        self.port = free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", password=password, retry=None)
        self.folder = Path(tempfile.mkdtemp(prefix="keepwire-redis-"))
        config = self.folder / "redis.conf"
        lines = [f"port {self.port}", "bind 127.0.0.1", 'save ""', *lines]
        config.write_text("\n".join([*lines, *([f"requirepass {password}"] if password else [])]) + "\n")
        self._command = [*wrapper, require(program), config, *args]
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        shutil.rmtree(self.folder)

    def start(self):
        """After `kill` it starts again on the same port, with whatever was last saved."""
        self.process = subprocess.Popen(self._command, cwd=self.folder, stdout=subprocess.DEVNULL)
        wait_for_port(self.port, self.process)
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def _answers(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
