"""What a program needs from the keeper that started it.

The keeper passes one variable, a JSON object of descriptor numbers. Over the socket `link`, the child sends
lines of JSON, such as `ready` and `beat`, and the keeper sends commands. Keepers and children of different
releases meet during an upgrade, so this protocol may only grow.
"""

import asyncio
import ctypes
import faulthandler
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self, TextIO

from keepwire.logs import log
from keepwire.settings.server import Settings
from keepwire.system.errors import UpgradeError

_PR_SET_PDEATHSIG = 1
Order = Callable[[dict[str, Any], list[int]], None]


class Child:
    def __init__(self, given: dict[str, Any]) -> None:
        self.name: str = given["name"]
        self.index: int = given["index"]
        self.handover: list[int] | None = given.get("handover")
        self.held: list[tuple[int, list[int]]] | None = given.get("held")  # See `ProcessTable.start`.
        self.listeners = {
            name: [socket.socket(fileno=fd) for fd in fds] for name, fds in given["listeners"].items()
        }
        self._control = socket.socket(fileno=given["link"])
        for sock in (self._control, *(sock for group in self.listeners.values() for sock in group)):
            sock.setblocking(False)
            sock.set_inheritable(False)
        plan = os.pread(given["plan"], os.fstat(given["plan"]).st_size, 0)
        os.close(given["plan"])
        self.plan = json.loads(plan)
        self.settings = Settings.load(self.plan["settings"])
        self._stop = asyncio.Event()

    @classmethod
    def from_keeper(cls) -> Self:
        if "_KEEPWIRE_CHILD" not in os.environ:
            sys.exit("This program is started by `keepwire serve`.")
        given = json.loads(os.environ.pop("_KEEPWIRE_CHILD"))
        if sys.platform == "linux":  # A child that hangs cannot notice that its socket has closed.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # A terminal sends these to the whole group, and they are the keeper's to act on.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        _capture_crash_output(given["stderr"])
        child = cls(given)
        log.configure(child.name, child.settings.log_format)
        return child

    async def serve(self, on_order: Order | None = None) -> None:
        """Reports ready, and returns when the program must drain and exit."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.stop)
        loop.add_reader(self._control, self._read_order, on_order)
        self.tell("ready")
        self._beat()
        await self._stop.wait()

    def stop(self) -> None:
        self._stop.set()

    def tell(self, kind: str, **fields: Any) -> None:
        with suppress(OSError):
            self._control.send(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    async def wait_for_order(self, report: str) -> None:
        """Before `serve`: tells the keeper how far it has got, and waits to be told to go on."""
        self.tell(report)
        if not await asyncio.get_running_loop().sock_recv(self._control, 65536):
            raise UpgradeError("the keeper is gone")

    def _beat(self) -> None:
        self.tell("beat")
        asyncio.get_running_loop().call_later(min(1.0, self.settings.hang_timeout / 4), self._beat)

    def _read_order(self, on_order: Order | None) -> None:
        try:
            data, fds, _, _ = socket.recv_fds(self._control, 65536, 8)
        except BlockingIOError:
            return
        except OSError:
            data, fds = b"", []
        if not data:
            log.error("the keeper is gone; exiting")
            log.flush()
            os._exit(1)
        if on_order:
            for line in data.splitlines():
                on_order(json.loads(line), fds)


def _capture_crash_output(real_stderr: int) -> None:
    """Standard error starts as a file that the keeper reads when we die, to report even a failed import.

    From here on only a fatal error goes there, or the stacks that SIGUSR1 asks for.
    """
    file = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(real_stderr, 2)
    os.close(real_stderr)
    faulthandler.enable(file)
    faulthandler.register(signal.SIGUSR1, file)
    sys.excepthook = partial(_print_last_words, file)


def _print_last_words(file: TextIO, _kind: object, error: BaseException, _traceback: object) -> None:
    if isinstance(error, UpgradeError):  # It explains itself.
        print(error, file=file)
    else:
        traceback.print_exception(error, file=file)
