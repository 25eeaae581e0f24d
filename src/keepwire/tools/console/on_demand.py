"""Starts the dashboard's process for the first connection that needs it, and ends it when it is idle.

The console is to it what the keeper is to a child. Each connection goes to it as an order, and so does the
stop, which therefore overtakes none. It starts from the files that are installed then: they may be a later
release's, so this protocol may only grow, or they may be gone, which costs only the dashboard.
"""

import asyncio
import signal
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic

import msgspec

from keepwire.child import Child
from keepwire.keeper.processes import Process, ProcessTable
from keepwire.logs import log
from keepwire.system.errors import UpgradeError
from keepwire.system.launch import spawn
from keepwire.system.memory import trim_heap
from keepwire.tools.console.port import BUFFER

Answer = Callable[[str], Awaitable[object]]

_TICK = 0.25
_RETRY_SECONDS = 1.0
_STOP_SECONDS = 3.0


class Dashboard:
    def __init__(self, child: Child) -> None:
        self.used_at = 0.0  # When a connection last came, or an answer.
        self.asking: set[socket.socket] = set()  # The connections that it owes an answer.
        self._plan, self._settings = child.plan, child.settings
        self._listeners: dict[str, list[int]] = {}
        # A child inherits its thread's priority. This one is made before the console lowers its own.
        (starter := ThreadPoolExecutor(1, "starter")).submit(int).result()
        self._processes = ProcessTable(self._listeners, lambda *how: starter.submit(spawn, *how).result())
        self._current: Process | None = None
        self._watched: dict[Process, asyncio.Task[None]] = {}  # One that is stopping, too.
        self._earlier_counts: Counter[str] = Counter()
        self._retry_at = 0.0
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._processes.reap)

    def counts(self) -> Counter[str]:
        return sum(map(_counts_of, self._watched), self._earlier_counts)

    def connect(self, answer: Answer, **addresses: object) -> tuple[socket.socket, Process] | None:
        """A connection, which may wait for its start. None if too many do. Raises UpgradeError or OSError."""
        self.used_at = monotonic()
        if self._current is None or self._current.exit_reason:
            if monotonic() < self._retry_at:
                raise UpgradeError("it has just failed to start")
            self._current = self._start(answer)
        ours, theirs = socket.socketpair()
        with theirs:
            if not self._current.order("connection", [theirs.fileno()], **addresses):
                ours.close()
                return None
        ours.setblocking(False)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER)
        return ours, self._current

    async def try_out(self, answer: Answer) -> None:
        """Raises UpgradeError if it cannot start."""
        process = self._start(answer)
        await self._processes.until(lambda: process.ready or process.exit_reason)
        if process.exit_reason:
            raise UpgradeError(f"its dashboard {process.exit_reason}:\n{process.crash_output}")
        process.order("stop")

    async def stop(self) -> None:
        for process in self._watched:
            process.order("stop")
        await self._processes.end(list(self._watched), None, _STOP_SECONDS)

    def _start(self, answer: Answer) -> Process:
        ours, theirs = socket.socketpair()
        with theirs:
            self._listeners["dashboard"] = [theirs.fileno()]
            try:
                process = self._processes.start("dashboard", self._plan)
            except BaseException:
                ours.close()
                raise
        self._watched[process] = asyncio.create_task(self._watch(process, _answer_on(ours, answer)))
        return process

    async def _watch(self, process: Process, answering: Awaitable[None]) -> None:
        settings, task = self._settings, asyncio.ensure_future(answering)
        while not await self._processes.until(lambda: process.exit_reason, _TICK):
            process.watch(_TICK, settings.hang_timeout if process.ready else settings.start_timeout)
            if not process.ready or self.asking:
                self.used_at = monotonic()
            elif process is self._current and monotonic() > self.used_at + settings.console_idle:
                self._current = None
                process.order("stop")
        task.cancel()
        if process.exit_reason != "exited with status 0":
            cause = f"hung for {process.silent_for:.0f} s" if process.hung else process.exit_reason
            log.error("the dashboard failed", cause=cause, traceback=process.crash_output)
            self._earlier_counts["dashboard_failed"] += 1
            if "ready" not in process.received:
                self._retry_at = monotonic() + _RETRY_SECONDS
        del self._watched[process]
        self._earlier_counts += _counts_of(process)
        trim_heap()


def _counts_of(process: Process) -> Counter[str]:
    return Counter(process.received.get("counts", {}).get("counts"))


async def _answer_on(sock: socket.socket, answer: Answer) -> None:
    """A line for each question, and a line of JSON for each answer."""
    reader, writer = await asyncio.open_unix_connection(sock=sock)
    try:
        with suppress(OSError):
            async for line in reader:
                try:
                    found = {"answer": await answer(line.decode().strip())}
                except Exception as error:  # noqa: BLE001 - it must have an answer, or it would wait for ever.
                    log.exception("cannot answer the dashboard")
                    found = {"error": repr(error)}
                writer.write(msgspec.json.encode(found) + b"\n")
                await writer.drain()
    finally:
        writer.transport.abort()
