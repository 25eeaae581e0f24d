"""A true sliding window: one time stamp for each request that passed."""

import time
from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

from keepwire.limits.rate import Check, Verdict

MAX_KEYS = 200_000


class SlidingWindows:
    """The `Limiter` of one process. A key holds at most twice its limit in stamps."""

    def __init__(self, clock: Callable[[], float] = time.monotonic, max_keys: int = MAX_KEYS) -> None:
        self._clock = clock
        self._max_keys = max_keys
        # By window length, then in order of last use, so that idle keys are always at the front.
        self._tables: dict[int, OrderedDict[str, array[float]]] = {}
        self.evicted = 0

    def __len__(self) -> int:
        return sum(map(len, self._tables.values()))

    def take(self, checks: Sequence[Check], done: Callable[[Verdict], None]) -> None:
        done(self.decide(checks))

    def decide(self, checks: Sequence[Check]) -> Verdict:
        now = self._clock()
        verdicts = [self._look(check, now) for check in checks]
        if refusals := [verdict for verdict in verdicts if not verdict.allowed]:
            return max(refusals, key=lambda verdict: verdict.retry_after)
        for key, rate in checks:
            self._stamps(key, rate.seconds).append(now)
        return min(verdicts, key=lambda verdict: verdict.remaining)

    def free_idle_keys(self, at_most: int = 5000) -> None:
        now = self._clock()
        for seconds, table in self._tables.items():
            for _ in range(min(at_most, len(table))):
                stamps = next(iter(table.values()))
                if stamps and stamps[-1] > now - seconds:
                    break
                table.popitem(last=False)

    def capture(self) -> Iterator[tuple[str, int, bytes]]:
        for seconds, table in self._tables.items():
            for key, stamps in table.items():
                yield key, seconds, stamps.tobytes()

    def newest_first(self) -> Iterator[Iterator[tuple[str, int, bytes]]]:
        """The windows of each length."""
        for seconds, table in tuple(self._tables.items()):
            yield ((key, seconds, stamps.tobytes()) for key, stamps in reversed(table.items()))

    def restore(self, key: str, seconds: int, stamps: bytes) -> None:
        self._stamps(key, seconds)[:] = array("d", stamps)

    def _look(self, check: Check, now: float) -> Verdict:
        limit, seconds = check.rate
        table = self._tables.get(seconds)
        stamps = table.get(check.key) if table else None
        if not stamps:
            return Verdict(True, check, limit - 1, 0.0)
        expired = bisect_right(stamps, now - seconds)
        used = len(stamps) - expired
        if used >= limit:
            return Verdict(False, check, 0, stamps[-limit] + seconds - now)
        if expired > used:  # Deleting from the front moves the rest, so do it rarely.
            del stamps[:expired]
        return Verdict(True, check, limit - used - 1, 0.0)

    def _stamps(self, key: str, seconds: int) -> "array[float]":
        table = self._tables.get(seconds)
        if table is None:
            table = self._tables[seconds] = OrderedDict()
        if key in table:
            table.move_to_end(key)
        else:
            if len(table) >= self._max_keys:
                table.popitem(last=False)
                self.evicted += 1
            table[key] = array("d")
        return table[key]
