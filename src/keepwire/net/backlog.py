"""All outboxes together: their shared budget, their write timeout, and how full they are."""

import fcntl
import sys
import termios
from bisect import bisect_left
from collections import deque
from typing import TYPE_CHECKING

from keepwire.net.outbox import Outbox
from keepwire.settings.server import Settings

if TYPE_CHECKING:
    from keepwire.net.connection import Connection

FILL_BOUNDS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_EVICT_TO = 0.9  # Of the budget, so that one sort pays for many evictions.


class Backlog:
    def __init__(self, settings: Settings) -> None:
        self.max_bytes = settings.outbox_size
        self.max_frames = settings.outbox_messages or sys.maxsize
        self.budget = settings.outbox_budget
        self._write_timeout = settings.write_timeout
        self.outboxes: dict[Connection, Outbox] = {}
        self.size = 0
        # Every connection is sampled at each sweep.
        self.fill_counts = [0] * len(FILL_BOUNDS)
        self.fill_sum = 0.0
        self._recent: deque[list[int]] = deque(maxlen=20)

    def add(self, connection: "Connection", outbox: Outbox) -> None:
        self.outboxes[connection] = outbox
        self.size += len(outbox)

    def remove(self, connection: "Connection", outbox: Outbox) -> None:
        del self.outboxes[connection]
        self.size -= len(outbox)

    def fill(self, outbox: Outbox) -> float:
        return outbox.fill(self.max_bytes, self.max_frames)

    def enforce_budget(self) -> None:
        if self.size <= self.budget:
            return
        for connection, outbox in sorted(self.outboxes.items(), key=lambda item: -len(item[1])):
            if self.size <= self.budget * _EVICT_TO:
                break
            only_head = not outbox.frames
            if not connection.closing:
                connection.on_overflow("all outboxes are over their budget, and it is furthest behind")
            if only_head:  # A polite close would free nothing.
                connection.abort(reset=True)

    def sweep(self, now: float, connections: int) -> None:
        counts = [connections - len(self.outboxes)] + [0] * (len(FILL_BOUNDS) - 1)
        for connection, outbox in list(self.outboxes.items()):
            fill = self.fill(outbox)
            counts[bisect_left(FILL_BOUNDS, fill)] += 1
            self.fill_sum += fill
            # A very slow link takes bytes from the kernel long before the kernel takes more from us.
            in_kernel = _unacknowledged(connection.fd)
            if in_kernel < outbox.in_kernel:
                outbox.progress_at = now
            outbox.in_kernel = in_kernel
            if now - outbox.progress_at >= self._write_timeout:
                if not connection.closing:
                    connection.on_loss("write_timeouts")
                connection.abort(reset=True)
        self._recent.append(counts)
        self.fill_counts = [total + count for total, count in zip(self.fill_counts, counts, strict=True)]

    def recent_p99(self) -> float:
        counts = [sum(column) for column in zip(*self._recent, strict=True)]
        left = sum(counts) * 0.99
        for bound, count in zip(FILL_BOUNDS, counts, strict=False):
            if (left := left - count) <= 0:
                return bound
        return 0.0


def _unacknowledged(fd: int) -> int:
    try:
        return int.from_bytes(fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except OSError:
        return 0
