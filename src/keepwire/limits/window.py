"""A true sliding window: one time stamp for each request that passed."""

import time
from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from keepwire.limits.budget import Budget
from keepwire.limits.rate import Check, Verdict

_KEY_MEMORY, _STAMP_MEMORY = 320, 8
_EVICTIONS_AT_ONCE = 64
Window = tuple[str, int, bytes, str]  # The key, its seconds, its stamps and its owner.


class SlidingWindows:
    """The `Limiter` of one process. A key holds at most twice its limit in stamps.

    Over its budget, the owner that holds most loses its least recently used keys. Keys without an owner are
    as few as the apps and accounts, and are never lost: a tenant could otherwise reset its plan's rate.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic, *, limit: int = 4 * 1024 * 1024) -> None:
        self._clock = clock
        self.budget: Budget[str] = Budget(limit)
        # By owner and window length, then in order of last use, so that idle keys are always at the front.
        self._tables: dict[str, dict[int, OrderedDict[str, array[float]]]] = {}
        self.evicted = 0

    def __len__(self) -> int:
        return sum(len(table) for tables in self._tables.values() for table in tables.values())

    def take(self, checks: Sequence[Check], done: Callable[[Verdict], None], app_id: str = "") -> None:
        done(self.decide(checks))

    def decide(self, checks: Sequence[Check]) -> Verdict:
        now = self._clock()
        verdicts = [self._look(check, now) for check in checks]
        if refusals := [verdict for verdict in verdicts if not verdict.allowed]:
            return max(refusals, key=lambda verdict: verdict.retry_after)
        for key, rate, owner in checks:
            self._stamps(key, rate.seconds, owner).append(now)
            self._charge(owner, _STAMP_MEMORY)
        if self.budget.over:
            self._evict(self.budget.largest())
        return min(verdicts, key=lambda verdict: verdict.remaining)

    def free_idle_keys(self, at_most: int = 5000) -> None:
        for _ in islice(self.expire(), at_most):
            pass

    def expire(self) -> Iterator[None]:
        """`free_idle_keys`, in steps."""
        now = self._clock()
        for owner in tuple(self._tables):
            for seconds, table in tuple(self._tables.get(owner, {}).items()):
                while table and not ((stamps := next(iter(table.values()))) and stamps[-1] > now - seconds):
                    self._forget_oldest(owner, seconds)
                    yield
            yield

    def capture(self) -> list[Window]:
        return [window for windows in self.newest_first() for window in reversed(list(windows))]

    def newest_first(self) -> Iterator[Iterator[Window]]:
        """The windows of each owner and length."""
        for owner, tables in tuple(self._tables.items()):
            for seconds, table in tuple(tables.items()):
                yield ((key, seconds, stamps.tobytes(), owner) for key, stamps in reversed(table.items()))

    def restore(self, key: str, seconds: int, stamps: bytes, owner: str = "") -> None:
        held = self._stamps(key, seconds, owner)
        self._charge(owner, len(stamps) - len(held) * _STAMP_MEMORY)
        held[:] = array("d", stamps)

    def _look(self, check: Check, now: float) -> Verdict:
        key, (limit, seconds), owner = check
        table = self._tables[owner].get(seconds) if owner in self._tables else None
        stamps = table.get(key) if table else None
        if not stamps:
            return Verdict(True, check, limit - 1, 0.0)
        expired = bisect_right(stamps, now - seconds)
        used = len(stamps) - expired
        if used >= limit:
            return Verdict(False, check, 0, stamps[-limit] + seconds - now)
        if expired > used:  # Deleting from the front moves the rest, so do it rarely.
            del stamps[:expired]
            self._charge(owner, -expired * _STAMP_MEMORY)
        return Verdict(True, check, limit - used - 1, 0.0)

    def _stamps(self, key: str, seconds: int, owner: str) -> "array[float]":
        tables = self._tables.setdefault(owner, {})
        table = tables.get(seconds) or tables.setdefault(seconds, OrderedDict())
        if key in table:
            table.move_to_end(key)
        else:
            table[key] = array("d")
            self._charge(owner, _KEY_MEMORY + len(key))
        return table[key]

    def _evict(self, owner: str) -> None:
        for _ in range(_EVICTIONS_AT_ONCE):
            if tables := self._tables.get(owner):
                self._forget_oldest(owner, max(tables, key=lambda seconds: len(tables[seconds])))
                self.evicted += 1

    def _forget_oldest(self, owner: str, seconds: int) -> None:
        tables = self._tables[owner]
        key, stamps = tables[seconds].popitem(last=False)
        self._charge(owner, -_KEY_MEMORY - len(key) - len(stamps) * _STAMP_MEMORY)
        if not tables[seconds]:
            del tables[seconds]
            if not tables:
                del self._tables[owner]

    def _charge(self, owner: str, size: int) -> None:
        if owner:
            self.budget.add(owner, size)
