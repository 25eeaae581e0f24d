"""Reads pages of history: from the tail if they are there, and otherwise from the file."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, takewhile
from typing import Any, NamedTuple

from keepwire.broker.memory.history import file
from keepwire.broker.memory.history.file import UNAVAILABLE, Job
from keepwire.broker.memory.history.index import Index
from keepwire.broker.memory.history.tail import Tail
from keepwire.broker.memory.history.turns import Turns
from keepwire.hub.broker import Done, Page, Stored
from keepwire.net.scheduler import Scheduler
from keepwire.protocol import outbound
from keepwire.tenants.policy import AppPolicy

_PAGE_SIZE = 64 * 1024
_LOAD_SIZE = 256 * 1024
_ROW_COST = 512  # As many bytes take as long as a row does.
_MAX_LOADS = 3  # For one read, whose rows may be trimmed while it waits.


class _Read(NamedTuple):
    owner: str
    rows: Sequence[int]
    size: int
    resume: Callable[[Mapping[int, Stored]], None]


class Reader:
    def __init__(self, index: Index, tail: Tail, scheduler: Scheduler, wake: Callable[[], None]) -> None:
        self._index, self._tail, self._scheduler, self._wake = index, tail, scheduler, wake
        self.waiting: Turns[_Read] = Turns()

    def read(self, policy: AppPolicy, name: str, after: int, limit: int, done: Done[Page]) -> None:
        self._read(policy, name, after, limit, done, 0, {})

    def next_job(self) -> Job | None:
        if not self.waiting:
            return None
        reads, wanted = self.waiting.take(_LOAD_SIZE, self._cost), dict[str, set[int]]()
        for read in reads:
            if self._tail.get(read.owner, read.rows) is None:
                wanted.setdefault(read.owner, set()).update(read.rows)
        rows = sorted(chain.from_iterable(wanted.values()))
        return Job(partial(file.read, rows), partial(self._loaded, reads, wanted))

    def _cost(self, read: _Read) -> int:
        """After an outage many clients want the same page, which an earlier load has brought."""
        if self._tail.get(read.owner, read.rows) is None:
            return read.size + _ROW_COST * len(read.rows)
        return _ROW_COST + _ROW_COST * len(read.rows) // 32

    def _read(
        self,
        policy: AppPolicy,
        name: str,
        after: int,
        limit: int,
        done: Done[Page],
        loads: int,
        loaded: Mapping[int, Stored],
    ) -> None:
        channel = self._index.app(policy.identity).channels.get(name)
        rows, size = channel.rows_after(after, limit, _PAGE_SIZE) if channel else (array("q"), 0)
        events = self._tail.get(policy.owner, rows)
        if events is None and rows[0] in loaded:  # Events that came since are for the next page.
            events = [loaded[row] for row in takewhile(loaded.__contains__, rows)]
        if events is not None:
            done(Page(self._index.window(policy, name), events))
        elif loads >= _MAX_LOADS:
            done(UNAVAILABLE)
        else:
            resume = partial(self._read, policy, name, after, limit, done, loads + 1)
            self.waiting.add(policy.owner, _Read(policy.owner, rows, size, resume))
            self._wake()

    def _loaded(
        self, reads: list[_Read], wanted: dict[str, set[int]], _: bool, found: list[list[Any]] | None
    ) -> None:
        """The reads are handed the events too: a tail with many owners may not keep a whole page."""
        loaded = {}
        for row, channel, generation, seq, at, sender, name, data in found or ():
            payload = outbound.event(name, channel, data, f"{self._index.epoch}{generation}", seq)
            loaded[row] = Stored(seq, at, sender, payload)
        for owner, rows in wanted.items():
            if events := {row: loaded[row] for row in rows if row in loaded}:
                self._tail.put(owner, events)
        for read in reads:
            self._scheduler.soon(partial(read.resume, loaded))
