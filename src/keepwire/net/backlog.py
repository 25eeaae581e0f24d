"""All outboxes together: their shared budget, and how full they are."""

import sys
from bisect import bisect_left
from collections import deque
from typing import Generic, Protocol, TypeVar

from keepwire.net.outbox import Outbox
from keepwire.settings.server import Settings

FILL_BOUNDS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_EVICT_TO = 0.9  # Of the budget, so that one sort pays for many evictions.


class Evictable(Protocol):
    def evict(self, cause: str) -> None:
        """Closes, and frees what is queued."""


S = TypeVar("S", bound=Evictable)


class Backlog(Generic[S]):
    def __init__(self, settings: Settings) -> None:
        self.max_bytes = settings.outbox_size
        self.max_frames = settings.outbox_messages or sys.maxsize
        self.budget = settings.outbox_budget
        self.outboxes: dict[S, Outbox] = {}
        self.size = 0
        # A histogram over FILL_BOUNDS. Each `sample` adds every stream to it.
        self.fill_counts = [0] * len(FILL_BOUNDS)
        self.fill_sum = 0.0
        self._recent: deque[list[int]] = deque(maxlen=20)

    def add(self, stream: S, outbox: Outbox) -> None:
        self.outboxes[stream] = outbox
        self.size += len(outbox)

    def remove(self, stream: S) -> None:
        self.size -= len(self.outboxes.pop(stream))

    def fill(self, outbox: Outbox) -> float:
        return outbox.fill(self.max_bytes, self.max_frames)

    def enforce_budget(self) -> None:
        if self.size <= self.budget:
            return
        for stream, _ in sorted(self.outboxes.items(), key=lambda item: -len(item[1])):
            if self.size <= self.budget * _EVICT_TO:
                break
            stream.evict("all outboxes are over their budget, and it is furthest behind")

    def sample(self, streams: int) -> None:
        counts = [streams - len(self.outboxes)] + [0] * (len(FILL_BOUNDS) - 1)
        for outbox in self.outboxes.values():
            fill = self.fill(outbox)
            counts[bisect_left(FILL_BOUNDS, fill)] += 1
            self.fill_sum += fill
        self._recent.append(counts)
        self.fill_counts = [total + count for total, count in zip(self.fill_counts, counts, strict=True)]

    def recent_p99(self) -> float:
        counts = [sum(column) for column in zip(*self._recent, strict=True)]
        left = sum(counts) * 0.99
        for bound, count in zip(FILL_BOUNDS, counts, strict=False):
            if (left := left - count) <= 0:
                return bound
        return 0.0
