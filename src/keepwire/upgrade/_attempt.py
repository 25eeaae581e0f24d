"""One upgrade as the old process sees it, from the spawn to the commit or the rollback."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from keepwire.system.errors import PeerGone, UpgradeError
from keepwire.system.handover import Greeting

from ._hooks import Hooks, Report
from ._peers import Successor
from ._registry import DescriptorRegistry
from ._supervision import Supervision

EXIT_GRACE = 2.0  # For a process that has dropped the link to finish exiting, so that we learn why.

log = logging.getLogger("keepwire.upgrade")


@dataclass(frozen=True)
class AttemptOptions:
    command: Sequence[str]
    folder: Path
    env: Mapping[str, str]
    formats: Sequence[int]
    timeout: float
    freeze_timeout: float


def call_hook(hook: Callable[..., object], *arguments: object) -> None:
    """For hooks that come after the verdict, which their failure cannot change."""
    try:
        hook(*arguments)
    except Exception:
        log.exception("the %s() hook failed", hook.__name__)


class Attempt:
    def __init__(
        self, options: AttemptOptions, hooks: Hooks, registry: DescriptorRegistry, supervision: Supervision
    ) -> None:
        self._options, self._hooks, self._registry, self._supervision = options, hooks, registry, supervision
        self._deadline: asyncio.Timeout | None = None
        self._interrupted = False

    def interrupt(self) -> None:
        """Make run() fail, unless it is already past the commit."""
        self._interrupted = True
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def run(self, lifelines: Sequence[int]) -> tuple[Successor, Report]:
        """Returns in the same step of the loop as the freeze, so that nothing runs in between."""
        successor = Successor(self._options.command, self._options.folder, self._options.env)
        self._supervision.trying(successor.pid)
        try:
            greeting = await self._await_readiness(successor, lifelines)
            report = self._hand_over(successor, greeting)
        except BaseException as error:
            self._supervision.staying()
            gone = isinstance(error, PeerGone)
            ending = await successor.abort(EXIT_GRACE if gone else 0)
            if gone and ending:
                raise UpgradeError(f"the new process {ending} before it took over") from None
            raise
        # In this order: whoever watches us must know the new process before we can exit.
        self._supervision.moved_to(report.pid)
        successor.retire()
        call_hook(self._hooks.release)
        return successor, report

    async def _await_readiness(self, successor: Successor, lifelines: Sequence[int]) -> Greeting:
        try:
            async with asyncio.timeout(self._options.timeout) as self._deadline:
                greeting = await successor.giver.greet(self._options.formats)
                early_state = self._hooks.prepare(greeting.format)
                await successor.send_initial_state(
                    self._registry, lifelines, self._supervision.keeper, early_state
                )
        except TimeoutError:
            if not self._interrupted:
                raise UpgradeError(
                    f"the new process was not ready within {self._options.timeout:g} s"
                ) from None
        finally:
            self._deadline = None
        if self._interrupted:
            raise UpgradeError("the server was stopped during the upgrade")
        return greeting

    def _hand_over(self, successor: Successor, greeting: Greeting) -> Report:
        pid, version, prefix = (greeting.info[name] for name in ("pid", "version", "prefix"))
        frozen_at = time.monotonic()
        try:
            state, sockets = self._hooks.save(greeting.format)
            fds = [sock.fileno() for sock in sockets]
            successor.giver.finish(state, fds, self._options.freeze_timeout)
        except BaseException:
            call_hook(self._hooks.resume)
            raise
        return Report(pid, version, prefix, len(fds), time.monotonic() - frozen_at)
