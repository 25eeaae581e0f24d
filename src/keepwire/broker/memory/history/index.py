"""The index of history, in memory: which row holds each event that is still kept.

With it the file can be a plain log, to which a commit only appends, and whether a client can recover
is known without asking the disk.
"""

import heapq
import math
import sqlite3
import sys
import time
from array import array
from bisect import bisect_left, bisect_right
from itertools import accumulate

from keepwire.broker.memory.history import file
from keepwire.hub.broker import Window
from keepwire.settings.identity import incarnation_in
from keepwire.tenants.policy import AppPolicy

# Bytes that count towards an app's `max_history_size`, beyond the text of its events.
ROW_OVERHEAD = 64
CHANNEL_OVERHEAD = 512
# Bytes that the index takes.
_EVENT_MEMORY = 24
_CHANNEL_MEMORY = 700


class ChannelIndex:
    """One channel's events. Entries before `_start` have been trimmed."""

    __slots__ = ("_rows", "_sizes", "_start", "_times", "generation", "head", "in_heap", "name", "written_at")

    def __init__(self, name: str, generation: int) -> None:
        self.name = name
        self.generation = generation
        self.head = 0
        self.written_at = 0.0
        self.in_heap = False
        self._rows, self._times, self._sizes = array("q"), array("d"), array("I")
        self._start = 0

    def __len__(self) -> int:
        return len(self._rows) - self._start

    @property
    def oldest_row(self) -> int:
        return self._rows[self._start]

    def append(self, row: int, seq: int, at: float, size: int) -> None:
        if at < self.written_at:
            self.set_back(at)
        self.head, self.written_at = seq, at
        self._rows.append(row)
        self._times.append(at)
        self._sizes.append(size)

    def set_back(self, now: float) -> None:
        """What was written while the clock was ahead ages from now."""
        ahead = bisect_right(self._times, now)
        self._times[ahead:] = array("d", [now]) * (len(self._times) - ahead)
        self.written_at = min(self.written_at, now)

    def first(self, count: int, since: float) -> int:
        """The oldest event that is among the last `count` and not older than `since`."""
        young = len(self._rows) - bisect_left(self._times, since, self._start)
        return self.head + 1 - min(count, young)

    def row_of(self, seq: int) -> int | None:
        return self._rows[seq - self.head - 1] if 0 <= self.head - seq < len(self) else None

    def rows_after(self, seq: int, count: int, size: int) -> tuple["array[int]", int]:
        """The rows held after `seq`, until either bound is reached, and their size."""
        start = len(self._rows) - min(max(self.head - seq, 0), len(self))
        return _first_rows(self._rows, self._sizes, start, count, size)

    def trim(self, count: int) -> tuple["array[int]", "array[int]"]:
        """Takes out the oldest `count`. Returns their rows and their sizes."""
        span = slice(self._start, self._start + count)
        trimmed = self._rows[span], self._sizes[span]
        self._start += count
        if self._start > len(self):
            kept = slice(self._start, None)  # Copies, since an array that shrinks may keep its memory.
            self._rows, self._times, self._sizes = self._rows[kept], self._times[kept], self._sizes[kept]
            self._start = 0
        return trimmed


class Trimmed:
    """Rows that have left the index and are still in the file, in the order in which they must leave that."""

    def __init__(self) -> None:
        self._rows, self._sizes = array("q"), array("I")
        self.size = 0
        self.added = self.deleted = 0  # Counts of rows, ever.

    def add(self, rows: "array[int]", sizes: "array[int]", size: int) -> None:
        self._rows += rows
        self._sizes += sizes
        self.size += size
        self.added += len(rows)

    def first(self, count: int, size: int) -> tuple["array[int]", int]:
        return _first_rows(self._rows, self._sizes, 0, count, size)

    def remove(self, count: int) -> None:
        self.size -= sum(self._sizes[:count])
        self.deleted += count
        del self._rows[:count], self._sizes[:count]


class AppIndex:
    """One app's channels.

    A channel that has been forgotten is numbered from 1 again. So forgetting any raises `generation`, which
    is part of the epoch of every channel that begins afterwards. A change in which channels have history
    raises it too, since events may then have passed without a number.
    """

    def __init__(self, app_id: str) -> None:
        self.generation = incarnation_in(app_id)  # So that no epoch is that of an earlier app with this id.
        self.id = app_id
        self.rules = self.saved_rules = ""  # As last seen, and as the file has them.
        self.rule_changes = 0  # Those for which the generation has yet to rise.
        self.broken: set[str] = set()  # Channels that missed an event, until they are forgotten.
        self.channels: dict[str, ChannelIndex] = {}
        # The channels without events, oldest first, each with `trimmed.added` as of its last one.
        self.empty: dict[str, int] = {}
        self.trimmed = Trimmed()
        self.size = 0
        self.limit = sys.maxsize
        self._events = 0
        self._forgotten = 0  # Since the tables were last made.
        # A heap of each channel's oldest row. One that has been trimmed since only makes it look older.
        self._by_age: list[tuple[int, ChannelIndex]] = []
        self._unsorted: list[tuple[int, ChannelIndex]] = []  # An earlier heap, of which much is forgotten.

    @property
    def memory(self) -> int:
        return self._events * _EVENT_MEMORY + len(self.channels) * _CHANNEL_MEMORY

    @property
    def surplus_channels(self) -> int:
        """Channels may take half of the app's size, and no more."""
        return len(self.channels) - self.limit // 2 // CHANNEL_OVERHEAD

    @property
    def in_doubt(self) -> bool:
        """Whether the file would let a client recover who must not."""
        return bool(self.rule_changes or self.broken) or self.rules != self.saved_rules

    @property
    def untrimmed(self) -> bool:
        return bool(self._unsorted or (self.size > self.limit and self._by_age))

    def channel(self, name: str, generation: int) -> ChannelIndex:
        channel = self.channels.get(name)
        if channel is None:
            channel = self.channels[name] = ChannelIndex(name, generation)
            self.size += CHANNEL_OVERHEAD
            self.empty[name] = 0
            if self.rule_changes:
                self.broken.add(name)
        return channel

    def append(self, channel: ChannelIndex, row: int, seq: int, at: float, size: int) -> None:
        channel.append(row, seq, at, size + ROW_OVERHEAD)
        self.size += size + ROW_OVERHEAD
        self._events += 1
        if self.empty:
            self.empty.pop(channel.name, None)
        if not channel.in_heap:
            channel.in_heap = True
            heapq.heappush(self._by_age, (row, channel))

    def trim(self, channel: ChannelIndex, count: int) -> None:
        rows, sizes = channel.trim(count)
        self.trimmed.add(rows, sizes, size := sum(sizes))
        self.size -= size
        self._events -= count
        if not channel:
            self.empty[channel.name] = self.trimmed.added

    def trim_oldest(self) -> None:
        """One small step, while the app is `untrimmed`."""
        if self._unsorted:
            row, channel = self._unsorted.pop()
        else:
            row, channel = heapq.heappop(self._by_age)
            if channel and channel.oldest_row == row:
                self.trim(channel, 1)
        if channel:
            heapq.heappush(self._by_age, (channel.oldest_row, channel))
        else:
            channel.in_heap = False

    def forget(self, names: list[str]) -> None:
        for name in names:
            del self.channels[name], self.empty[name]
        self.broken.difference_update(names)
        self.size -= CHANNEL_OVERHEAD * len(names)
        self._forgotten += len(names)
        if self._forgotten > len(self.channels) // 2 and not self._unsorted:  # Tables do not shrink.
            self.channels, self.empty, self.broken = dict(self.channels), dict(self.empty), set(self.broken)
            self._by_age, self._unsorted, self._forgotten = [], self._by_age, 0


class Index:
    def __init__(self) -> None:
        self.epoch = ""  # The file's. A channel's is this and its generation.
        self.revision = 0  # See `witness.Mark`.
        self.apps: dict[str, AppIndex] = {}
        self.last_row = 0

    @classmethod
    def load(cls, db: sqlite3.Connection) -> "Index":
        index = cls()
        with db:
            db.execute("BEGIN")  # Another worker may be writing.
            index.epoch, index.revision = file.version(db)
            for app_id, generation, rules in db.execute("SELECT app, generation, rules FROM generations"):
                app = index.app(app_id)
                app.generation, app.rules, app.saved_rules = generation, rules, rules
            for app_id, name, generation, seq, at in db.execute(
                "SELECT app, channel, generation, seq, at FROM heads"
            ):
                channel = index.app(app_id).channel(name, generation)
                channel.head, channel.written_at = seq, at
            index.load_new_events(db)
        return index

    def load_new_events(self, db: sqlite3.Connection) -> None:
        query = "SELECT id, app, channel, generation, seq, at, size FROM events WHERE id > ? ORDER BY id"
        for row, app_id, name, generation, seq, at, size in db.execute(query, (self.last_row,)):
            app, self.last_row = self.app(app_id), row
            app.append(app.channel(name, generation), row, seq, at, size)

    def app(self, app_id: str) -> AppIndex:
        return self.apps.get(app_id) or self.apps.setdefault(app_id, AppIndex(app_id))

    def window(self, policy: AppPolicy, name: str, age: float = math.inf) -> Window:
        app = self.app(policy.identity)
        if (channel := app.channels.get(name)) is None:
            return Window(f"{self.epoch}{app.generation}", 1, 0)
        rule = policy.rule(name)
        first = channel.first(rule.history, time.time() - min(age, rule.history_age))
        return Window(f"{self.epoch}{channel.generation}", first, channel.head)


def _first_rows(
    rows: "array[int]", sizes: "array[int]", start: int, count: int, size: int
) -> tuple["array[int]", int]:
    """Up to `count` rows from `start`, ending with the one that reaches `size`."""
    sums = [0, *accumulate(sizes[start : start + count])]
    taken = min(bisect_left(sums, size), len(sums) - 1)
    return rows[start : start + taken], sums[taken]
