"""A queue in which no owner can crowd out the others."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from keepwire.tools.console.errors import Refused


class Turns:
    """Lets `each` of an owner's jobs run at once, and `total` of everyone's.

    An owner waits for its own place first, so owners take turns at the shared ones.
    """

    def __init__(
        self,
        what: str,
        *,
        each: int,
        queue_each: int,
        total: int | None = None,
        queue_total: int | None = None,
    ) -> None:
        self._what = what
        self._each, self._queue_each, self._queue_total = each, queue_each, queue_total
        self._shared = asyncio.Semaphore(total) if total else nullcontext()
        self._own: dict[str, asyncio.Semaphore] = {}
        self._jobs: Counter[str] = Counter()  # Running or waiting.

    @asynccontextmanager
    async def take(self, owner: str) -> AsyncIterator[None]:
        all_full = self._queue_total is not None and self._jobs.total() >= self._queue_total
        if all_full or self._jobs[owner] >= self._queue_each:
            raise Refused(429, "busy", f"too many {self._what} at once; try again", {"Retry-After": "1"})
        self._jobs[owner] += 1
        try:
            async with self._own.setdefault(owner, asyncio.Semaphore(self._each)), self._shared:
                yield
        finally:
            self._jobs[owner] -= 1
            if not self._jobs[owner]:
                del self._jobs[owner], self._own[owner]
