"""The life of one server process: starting, serving, then upgraded or stopped.

All of it runs on one asyncio loop: the application's for AsyncUpgrader, a thread's for Upgrader.
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Coroutine
from typing import Any

from keepwire.system.control import serve_control
from keepwire.system.errors import UpgradeError
from keepwire.system.systemd import notify, reloading, watchdog_interval

from ._attempt import Attempt, AttemptOptions, call_hook
from ._hooks import Hooks, Outcome, Report
from ._peers import POLL_INTERVAL, Predecessor, Successor
from ._registry import DescriptorRegistry
from ._supervision import Supervision
from ._waiting import Latch

RETIREMENT_GRACE = 3.0  # Beyond the freeze timeout.

log = logging.getLogger("keepwire.upgrade")


class Generation:
    def __init__(
        self, options: AttemptOptions, version: str, max_draining: int, supervision: Supervision, stub: bool
    ) -> None:
        self.registry = DescriptorRegistry()
        self.predecessor = None if stub else Predecessor.find(options.timeout)
        self.outcome: Outcome | None = None
        self.ended = Latch()  # By any outcome.
        self.retired = Latch()  # By an upgrade, or by leaving the `with` block.
        self.holds: set[object] = set()
        self.loop: asyncio.AbstractEventLoop | None = None  # Set from ready() to close().
        self.control: socket.socket | None = None
        self._options, self._version, self._max_draining = options, version, max_draining
        self._supervision, self._stub = supervision, stub
        self._hooks = Hooks()
        self._owner = False
        self._stop_requested = False
        self._attempt: Attempt | None = None
        self._successor: Successor | None = None
        self._services: list[asyncio.Task[None]] = []  # Duties of the current process alone.
        self._tasks: set[asyncio.Task[None]] = set()
        self._predecessor_retired: asyncio.Task[None] | None = None

    def inherit(self) -> None:
        if self.predecessor:
            self.predecessor.inherit(self._options.formats, self._version, self.registry, self._supervision)
        elif not self._stub:
            self.registry.activate()

    def ready(self, hooks: Hooks) -> None:
        if self.loop or self.outcome:
            raise UpgradeError("ready() can be called once, and not after a stop")
        self.loop, self._hooks = asyncio.get_running_loop(), hooks
        if self.predecessor:
            self.predecessor.take_over(hooks)
            self._supervision.moved_to(os.getpid())  # The old process does so too, if it lives.
            grace = self._options.freeze_timeout + RETIREMENT_GRACE
            self._predecessor_retired = self._start(self.predecessor.retirement(grace))
        elif not self._stub:
            self._supervision.started()
        self._owner = True
        self.registry.drop_unclaimed()
        if self.control:
            self._services.append(self._start(serve_control(self.control, self._answer)))
        if not self._stub and (interval := watchdog_interval()):
            self._services.append(self._start(_feed_watchdog(interval)))

    async def upgrade(self) -> Report:
        if self._stub or sys.platform != "linux":
            raise UpgradeError("this upgrader is a stub" if self._stub else "upgrades need Linux")
        if self._predecessor_retired and not self._predecessor_retired.done():
            await asyncio.wait([self._predecessor_retired])
        if self.outcome or not self._owner:
            raise UpgradeError(f"this process is {self.outcome.value if self.outcome else 'not ready yet'}")
        reloading()  # Also when about to refuse: systemd then takes the running attempt's READY=1.
        if self._attempt:
            raise UpgradeError("another upgrade is in progress")
        self._attempt = Attempt(self._options, self._hooks, self.registry, self._supervision)
        try:
            self._successor, report = await self._run(self._attempt)
        except BaseException as error:
            if not self.outcome:
                notify("READY=1", f"STATUS=Upgrade failed: {str(error) or 'cancelled'}")
            if isinstance(error, UpgradeError):
                log.error("upgrade failed: %s", error)
                call_hook(self._hooks.failed, error)
            raise
        finally:
            self._attempt = None
        log.info("upgraded to process %d", report.pid)
        for service in self._services:
            service.cancel()
        self.outcome = Outcome.UPGRADED
        self.ended.set()
        self.retired.set()
        if self._stop_requested:  # During the freeze, and meant for the service, not just for us.
            os.kill(report.pid, signal.SIGTERM)
        return report

    async def _run(self, attempt: Attempt) -> tuple[Successor, Report]:
        draining = self.predecessor.living() if self.predecessor else []
        if len(draining) >= self._max_draining:
            raise UpgradeError(f"too many earlier processes are still draining ({len(draining)})")
        if os.getpid() == 1:
            raise UpgradeError("PID 1 cannot exit and leave a successor: run the server under the keeper")
        notify(
            f"EXTEND_TIMEOUT_USEC={int((self._options.timeout + self._options.freeze_timeout + 10) * 1e6)}"
        )
        try:
            return await attempt.run(draining)
        except UpgradeError:
            raise
        except Exception as error:
            raise UpgradeError(f"the old process failed: {type(error).__name__}: {error}") from error

    def request_upgrade(self) -> None:
        """Safe in a signal handler. The result goes to the log and the failed() hook."""

        async def upgrade() -> None:
            try:
                await self.upgrade()
            except UpgradeError as error:
                log.info("the signal led to no upgrade: %s", error)

        if self.loop:
            self.loop.call_soon_threadsafe(lambda: self._start(upgrade()))

    def request_stop(self, partial: bool) -> None:
        """Safe in a signal handler, and on any thread."""
        self._stop_requested = True
        if self.loop:
            self.loop.call_soon_threadsafe(self._stop, partial)
        else:
            self._stop(partial)

    def _stop(self, partial: bool) -> None:
        if self.outcome in (Outcome.UPGRADED, Outcome.STOPPED):
            return
        if self._attempt:
            self._attempt.interrupt()
        if self._owner and not partial and not self._stub:
            notify("STOPPING=1")
        self.outcome = Outcome.PARTLY_STOPPED if partial else Outcome.STOPPED
        self.ended.set()

    async def wait(self) -> Outcome:
        await self.ended.wait()
        assert self.outcome
        return self.outcome

    async def drain(self, timeout: float | None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                # A supervisor hears of our child's crash only once we have exited.
                while self.holds and not (self._successor and self._successor.crashed()):
                    await asyncio.sleep(POLL_INTERVAL)
        return not self.holds

    async def wait_for_predecessors(self) -> None:
        while self.predecessor and self.predecessor.living():
            await asyncio.sleep(POLL_INTERVAL)

    async def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        us = {"pid": os.getpid(), "version": self._version, "prefix": sys.prefix}
        match request.get("command"):
            case "upgrade":
                try:
                    return {**(await self.upgrade())._asdict(), "old": us}
                except UpgradeError as error:
                    return {"error": str(error)}
            case "stop":
                self._stop(bool(request.get("partial")))
            case "status":
                pass
            case unknown:
                return {"error": f"unknown command {unknown!r}: expected upgrade, stop or status"}
        state = self.outcome.value if self.outcome else "upgrading" if self._attempt else "serving"
        return {**us, "state": state}

    def _start(self, coroutine: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def wind_down(self) -> None:
        """End everything on the loop. It must let go of the descriptors before close() closes them."""
        if not self.outcome:
            self._stop(partial=False)
        self.retired.set()
        while self._attempt:
            await asyncio.sleep(POLL_INTERVAL)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def close(self, error: BaseException | None) -> None:
        self.loop = None
        if self.outcome in (None, Outcome.STOPPED) and (self._owner or not self.predecessor):
            self.registry.unlink_paths()
            self._supervision.stopped()
        if self.predecessor:
            if error:
                self.predecessor.give_up(error)
            self.predecessor.close()
        for part in (self.registry, self._supervision, self.ended, self.retired):
            part.close()


async def _feed_watchdog(interval: float) -> None:
    while True:
        notify("WATCHDOG=1")
        await asyncio.sleep(interval)
