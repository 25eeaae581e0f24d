"""The debug console's view of one app. It exists only while someone keeps asking for it."""

import time
from collections import deque
from typing import Any

LEASE_SECONDS = 5.0
_A_SECOND = 100


class Tap:
    def __init__(self) -> None:
        self.asked_at = time.monotonic()
        self._events: deque[dict[str, Any]] = deque(maxlen=5 * _A_SECOND)
        # Numbers go on rising across taps and workers, so that a reader's place stays valid.
        self._last = time.time_ns() // 1000
        self._skipped = self._second = self._taken = 0

    def add(self, kind: str, facts: dict[str, Any]) -> None:
        now = time.time()
        if int(now) != self._second:
            self._second, self._taken = int(now), 0
        if self._taken >= _A_SECOND:
            self._skipped += 1
            return
        self._taken += 1
        self._last += 1
        self._events.append({"n": self._last, "time": now, "kind": kind, **facts})

    def read(self, after: int) -> dict[str, Any]:
        """`skipped` counts all that this tap has left out."""
        self.asked_at = time.monotonic()
        events = [event for event in self._events if event["n"] > after]
        return {"events": events, "next": self._last, "skipped": self._skipped}
