"""Whose body is decoded next. The intake has one core, and an account with many apps is still one tenant.

A decode holds a slot, which stands for the memory that it may need. A long one lets others have the slot.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

from keepwire.settings.intake import Intake
from keepwire.tenants.policy import AppPolicy
from keepwire.tools.intake.bodies import MemoryLease
from keepwire.tools.intake.ledger import Ledger
from keepwire.tools.intake.refusals import Refused

_T = TypeVar("_T")
_TIMEOUT = 5.0  # An agent that is told to come back is better off than one that times out.
_CREDIT = 20.0  # Seconds' worth of its share that a tenant may spend at once, as after an outage.
_QUANTUM = 0.5  # How long a slot is kept while others wait for one.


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


class Turn:
    def __init__(self, turns: "Turns", share: Share) -> None:
        self.share = share
        self._turns = turns
        self._since: float | None = None  # While it has a slot.

    async def give_way(self, lease: MemoryLease, held: int) -> None:
        """Call it between steps, with the bytes that the decode keeps meanwhile."""
        if self._turns.waiting and time.monotonic() > (self._since or 0) + _QUANTUM:
            lease.resize(held)
            lease.check_account()
            self.end()
            await self.begin()

    async def begin(self) -> None:
        """Needs no timeout: each tenant has one place in the queue, and those ahead give way."""
        self._turns.waiting += 1
        try:
            await self._turns.slots.acquire()
        finally:
            self._turns.waiting -= 1
        self._since = time.monotonic()

    def end(self) -> None:
        if self._since is not None:
            self._since = None
            self._turns.slots.release()


class Turns:
    def __init__(self, settings: Intake) -> None:
        self.slots = asyncio.Semaphore(settings.memory.decodes)
        self.waiting = 0
        self._fraction = settings.decode_share
        self._shares: dict[str, Share] = {}

    @asynccontextmanager
    async def take(self, policy: AppPolicy, ledger: Ledger) -> AsyncIterator[Turn]:
        """A tenant takes its own lock first, so it never holds or waits for more than one slot."""
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(_TIMEOUT):
                    await held.enter_async_context(ledger.decoding)
                    share = self._share_of(policy.owner)
                    await held.enter_async_context(share.lock)
            except TimeoutError:
                raise Refused("busy", "earlier requests are still being decoded; try again") from None
            turn = Turn(self, share)
            held.callback(turn.end)
            await turn.begin()
            yield turn

    def forget_idle(self) -> None:
        long_ago = time.monotonic() - _CREDIT
        self._shares = {
            key: each for key, each in self._shares.items() if each.lock.locked() or each.paid_at > long_ago
        }

    def _share_of(self, owner: str) -> Share:
        share = self._shares.get(owner) or self._shares.setdefault(owner, Share(self._fraction))
        share.paid_at = max(share.paid_at, time.monotonic())
        return share
