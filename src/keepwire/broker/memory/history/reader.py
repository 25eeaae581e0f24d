"""Reads pages of history: from the tail if they are there, and otherwise after loading them into it."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from keepwire.broker.memory.history import file
from keepwire.broker.memory.history.file import UNAVAILABLE, Job
from keepwire.broker.memory.history.index import Index
from keepwire.broker.memory.history.tail import Tail
from keepwire.hub.broker import Done, Page, Stored
from keepwire.net.scheduler import Scheduler
from keepwire.protocol import outbound
from keepwire.tenants.policy import AppPolicy

_PAGE_SIZE = 64 * 1024
_PAGES_A_LOAD = 32  # Far less than the tail holds, so that they are still there when their readers look.
_ROWS_A_LOAD = 2000
_MAX_LOADS = 3  # For one read. Rows may be trimmed, or leave the tail, while it waits.


class Reader:
    def __init__(self, index: Index, tail: Tail, scheduler: Scheduler, wake: Callable[[], None]) -> None:
        self._index, self._tail, self._scheduler, self._wake = index, tail, scheduler, wake
        self.waiting: deque[tuple[Sequence[int], Callable[[], None]]] = deque()  # One for each read.

    def read(
        self, policy: AppPolicy, name: str, after: int, limit: int, done: Done[Page], loads: int = 0
    ) -> None:
        channel = self._index.app(policy.identity).channels.get(name)
        rows = channel.rows_after(after, limit, _PAGE_SIZE) if channel else ()
        if (events := self._tail.get(rows)) is not None:
            done(Page(self._index.window(policy, name), events))
        elif loads >= _MAX_LOADS:
            done(UNAVAILABLE)
        else:
            self.waiting.append((rows, partial(self.read, policy, name, after, limit, done, loads + 1)))
            self._wake()

    def next_job(self) -> Job:
        """Loads the rows of the reads that have waited longest."""
        wanted: set[int] = set()
        reads: list[Callable[[], None]] = []
        pages = 0
        while self.waiting and pages < _PAGES_A_LOAD and max(len(wanted), len(reads)) < _ROWS_A_LOAD:
            rows, read = self.waiting.popleft()
            reads.append(read)
            if not wanted.issuperset(rows):
                wanted.update(rows)
                pages += 1
        return Job(partial(file.read, sorted(wanted)), partial(self._loaded, reads))

    def _loaded(self, reads: list[Callable[[], None]], _: bool, found: list[list[Any]] | None) -> None:
        for row, channel, generation, seq, at, sender, name, data in found or ():
            payload = outbound.event(name, channel, data, f"{self._index.epoch}{generation}", seq)
            self._tail.put(row, Stored(seq, at, sender, payload))
        for read in reads:
            self._scheduler.soon(read)
