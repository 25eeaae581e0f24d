"""Whose body is decoded next. The intake has one core, and an account with many apps is still one tenant."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

from keepwire.settings.intake import Intake
from keepwire.tenants.policy import AppPolicy
from keepwire.tools.intake.ledger import Ledger
from keepwire.tools.intake.refusals import Refused

_T = TypeVar("_T")
_TIMEOUT = 5.0  # An agent that is told to come back is better off than one that times out.
_CREDIT = 20.0  # Seconds' worth of its share that a tenant may spend at once, as after an outage.


class Share:
    """One tenant's place in the queue, and the CPU time that it has spent on the slow formats."""

    def __init__(self, fraction: float) -> None:
        self.lock = asyncio.Lock()
        self.paid_at = 0.0  # When its share will have covered what it spent.
        self._fraction = fraction

    async def spend(self, work: Callable[[], _T]) -> _T:
        """Runs `work` in a thread, at the tenant's expense."""

        def timed() -> _T:
            start = time.thread_time()
            try:
                return work()
            finally:  # A body that is corrupt in its last line cost as much as a good one.
                self.paid_at += (time.thread_time() - start) / self._fraction

        return await asyncio.to_thread(timed)

    def check(self) -> None:
        if (wait := self.paid_at - time.monotonic() - _CREDIT) > 0:
            raise Refused("busy", "this account has used its share of time for decoding; try again", wait)


class Turns:
    def __init__(self, settings: Intake) -> None:
        self._fraction = settings.decode_share
        self._decodes = asyncio.Semaphore(settings.max_decodes)
        self._shares: dict[str, Share] = {}

    @asynccontextmanager
    async def take(self, policy: AppPolicy, ledger: Ledger) -> AsyncIterator[Share]:
        """A tenant takes its own lock first, so it never holds more than one of the shared decode slots."""
        async with AsyncExitStack() as turns:
            try:
                async with asyncio.timeout(_TIMEOUT):
                    await turns.enter_async_context(ledger.decoding)
                    share = self._share_of(policy.owner)
                    await turns.enter_async_context(share.lock)
                    await turns.enter_async_context(self._decodes)
            except TimeoutError:
                raise Refused("busy", "earlier requests are still being decoded; try again") from None
            yield share

    def forget_idle(self) -> None:
        long_ago = time.monotonic() - _CREDIT
        self._shares = {
            key: each for key, each in self._shares.items() if each.lock.locked() or each.paid_at > long_ago
        }

    def _share_of(self, owner: str) -> Share:
        share = self._shares.get(owner) or self._shares.setdefault(owner, Share(self._fraction))
        share.paid_at = max(share.paid_at, time.monotonic())
        return share
