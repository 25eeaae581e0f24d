"""All outboxes together: their bounds, and how full they are."""

import sys
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from typing import Generic

from keepwire.net.holdings import Holdings, S
from keepwire.net.outbox import Outbox
from keepwire.settings.server import Settings

FILL_BOUNDS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


class Backlog(Generic[S]):
    def __init__(self, settings: Settings) -> None:
        self.max_bytes = settings.outbox_size
        self.max_frames = settings.outbox_messages or sys.maxsize
        self.budget: Holdings[S] = Holdings(settings.memory.outboxes)
        self.outboxes: dict[S, Outbox] = {}
        # A histogram over FILL_BOUNDS. Each `sample` adds every stream to it.
        self.fill_counts = [0] * len(FILL_BOUNDS)
        self.fill_sum = 0.0
        self._recent: deque[list[int]] = deque(maxlen=20)

    def fill(self, outbox: Outbox) -> float:
        return outbox.fill(self.max_bytes, self.max_frames)

    def sample(self, streams: int) -> Iterator[S]:
        """Yields each stream that has an outbox, once it is counted."""
        counts = [streams - len(self.outboxes)] + [0] * (len(FILL_BOUNDS) - 1)
        for stream, outbox in self.outboxes.copy().items():
            fill = self.fill(outbox)
            counts[bisect_left(FILL_BOUNDS, fill)] += 1
            self.fill_sum += fill
            yield stream
        self._recent.append(counts)
        self.fill_counts = [total + count for total, count in zip(self.fill_counts, counts, strict=True)]

    def recent_p99(self) -> float:
        counts = [sum(column) for column in zip(*self._recent, strict=True)]
        left = sum(counts) * 0.99
        for bound, count in zip(FILL_BOUNDS, counts, strict=False):
            if (left := left - count) <= 0:
                return bound
        return 0.0
