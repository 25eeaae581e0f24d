"""Runs the real `keepwire hold` beside a Server."""

import subprocess
from contextlib import suppress

from keepwire.holder.client import Holder as Client
from keepwire.system.errors import UpgradeError
from tests.support.waiting import PATIENCE, wait_until


class Holder:
    """`with Holder(server)`. It logs to the server's file. `wrapper` goes before its command."""

    def __init__(self, server, hold_time=120, wrapper=()):
        self._server, self.client, self.process = server, Client(server.data_dir), None
        options = ["--data-dir", server.data_dir, "--hold-time", hold_time]
        self._command = list(map(str, [*wrapper, *server.command, "hold", *options]))

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self._server.log_path.open("ab") as log:
            self.process = subprocess.Popen(self._command, env=self._server.env, stdout=log, stderr=log)
        try:
            wait_until(self._answers)
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def kinds(self):
        return sorted(each["label"]["kind"] for each in self.client.parcels())

    def _answers(self):
        assert self.process.poll() is None, self._server.logs
        with suppress(UpgradeError):
            return self.client.status()


def replace(server, **changes):
    """Stops the server with TERM, and starts it again with these changes to its settings."""
    assert server.stop() == 0
    server.configure(**changes)
    server.start()
