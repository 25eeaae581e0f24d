"""Makes workers fail on cue. Start the server with `env=faults.env`; see injected/sitecustomize.py."""

import json
import os
import signal
from pathlib import Path

from tests.support.waiting import wait_until


class Faults:
    def __init__(self, folder):
        self._folder = folder
        path = filter(None, [str(Path(__file__).with_name("injected")), os.environ.get("PYTHONPATH")])
        self.env = {"PYTHONPATH": os.pathsep.join(path), "TEST_FAULTS": str(folder)}

    def plan(self, step, action, pid=None):
        """The next new worker, at `step`, will "raise", "exit", "wait", or signal `pid` or itself.

        "KILL and wait" takes a list, in which "parent" is its keeper.
        A step that starts with "holder" is the holder's.
        """
        for marker in ("reached", "released"):
            (self._folder / marker).unlink(missing_ok=True)
        (self._folder / step).write_text(json.dumps({"action": action, "pid": pid}))

    def reached(self):
        """The pid of the worker that came to the planned step, once one has."""
        marker = self._folder / "reached"
        return marker.exists() and int(marker.read_text() or 0)

    def release(self):
        (self._folder / "released").touch()

    def hang(self, pid):
        (self._folder / "reached").unlink(missing_ok=True)
        os.kill(pid, signal.SIGUSR2)
        wait_until(self.reached)
