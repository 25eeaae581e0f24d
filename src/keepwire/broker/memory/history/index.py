"""The index of history, in memory: which row holds each event that is still kept.

With it the file can be a plain log, to which a commit only appends, and whether a client can recover
is known without asking the disk. It costs 20 bytes an event.
"""

import heapq
import sqlite3
import time
from array import array
from bisect import bisect_left

from keepwire.hub.broker import Window
from keepwire.settings.identity import incarnation_in
from keepwire.tenants.policy import AppPolicy

ROW_OVERHEAD = 64  # Bytes counted for an event beyond its text.
CHANNEL_OVERHEAD = 512


class ChannelIndex:
    """One channel's events. Entries before `_start` have been trimmed."""

    __slots__ = ("_rows", "_sizes", "_start", "_times", "generation", "head", "name", "written_at")

    def __init__(self, name: str, generation: int) -> None:
        self.name = name
        self.generation = generation
        self.head = 0
        self.written_at = 0.0
        self._rows, self._times, self._sizes = array("q"), array("d"), array("I")
        self._start = 0

    def __len__(self) -> int:
        return len(self._rows) - self._start

    @property
    def oldest_row(self) -> int:
        return self._rows[self._start]

    def append(self, row: int, seq: int, at: float, size: int) -> None:
        self.head, self.written_at = seq, max(at, self.written_at)  # The clock may be set back.
        self._rows.append(row)
        self._times.append(self.written_at)
        self._sizes.append(size)

    def first(self, count: int, since: float) -> int:
        """The oldest event that is among the last `count` and not older than `since`."""
        young = len(self._rows) - bisect_left(self._times, since, self._start)
        return self.head + 1 - min(count, young)

    def rows_after(self, seq: int, count: int, size: int) -> "array[int]":
        """The rows held after `seq`, until either bound is reached."""
        start = end = len(self._rows) - min(max(self.head - seq, 0), len(self))
        for each in self._sizes[start : start + count]:
            if size <= 0:
                break
            size, end = size - each, end + 1
        return self._rows[start:end]

    def trim(self, count: int) -> tuple["array[int]", int]:
        """Takes out the oldest `count`. Returns their rows and their size."""
        span = slice(self._start, self._start + count)
        trimmed = self._rows[span], sum(self._sizes[span])
        self._start += count
        if self._start > len(self):
            del self._rows[: self._start], self._times[: self._start], self._sizes[: self._start]
            self._start = 0
        return trimmed


class AppIndex:
    """One app's channels.

    A channel that has been forgotten is numbered from 1 again. So forgetting any raises `generation`, which
    is part of the epoch of every channel that begins afterwards. A change in which channels have history
    raises it too, since events may then have passed without a number.
    """

    def __init__(self, app_id: str) -> None:
        self.generation = incarnation_in(app_id)  # So that no epoch is that of an earlier app with this id.
        self.id = app_id
        self.rules = ""  # As of this generation.
        self.channels: dict[str, ChannelIndex] = {}
        self.size = 0
        self.trimmed_rows: list[int] = []  # Still in the file.
        self.emptied: dict[str, ChannelIndex] = {}  # Their heads must be saved before those rows go.
        # A heap of each channel's oldest row. One that has been trimmed since only makes it look older.
        self._by_age: list[tuple[int, str]] = []
        self._in_heap: set[str] = set()

    def channel(self, name: str, generation: int) -> ChannelIndex:
        channel = self.channels.get(name)
        if channel is None:
            channel = self.channels[name] = ChannelIndex(name, generation)
            self.size += CHANNEL_OVERHEAD
        return channel

    def append(self, channel: ChannelIndex, row: int, seq: int, at: float, size: int) -> None:
        channel.append(row, seq, at, size + ROW_OVERHEAD)
        self.size += size + ROW_OVERHEAD
        if channel.name not in self._in_heap:
            self._in_heap.add(channel.name)
            heapq.heappush(self._by_age, (row, channel.name))

    def trim(self, channel: ChannelIndex, keep: int) -> None:
        if len(channel) > keep:
            rows, size = channel.trim(len(channel) - keep)
            self.trimmed_rows += rows
            self.size -= size
            if not keep:
                self.emptied[channel.name] = channel

    def trim_to_size(self, size: int) -> None:
        while self.size > size and self._by_age:
            row, name = self._by_age[0]
            channel = self.channels.get(name)
            if channel and channel.oldest_row == row:
                self.trim(channel, len(channel) - 1)
            if channel:
                heapq.heapreplace(self._by_age, (channel.oldest_row, name))
            else:
                self._in_heap.discard(heapq.heappop(self._by_age)[1])

    def forget(self, names: list[str]) -> None:
        for name in names:
            del self.channels[name]
        self.size -= CHANNEL_OVERHEAD * len(names)
        if len(self._by_age) > 2 * len(self.channels):
            self._by_age = sorted((each.oldest_row, name) for name, each in self.channels.items() if each)
            self._in_heap = {name for _, name in self._by_age}


class Index:
    def __init__(self) -> None:
        self.epoch = ""  # The file's. A channel's is this and its generation.
        self.apps: dict[str, AppIndex] = {}
        self.last_row = 0

    def app(self, app_id: str) -> AppIndex:
        return self.apps.get(app_id) or self.apps.setdefault(app_id, AppIndex(app_id))

    def window(self, policy: AppPolicy, name: str) -> Window:
        app = self.app(policy.identity)
        if (channel := app.channels.get(name)) is None:
            return Window(f"{self.epoch}{app.generation}", 1, 0)
        rule = policy.rule(name)
        first = channel.first(rule.history, time.time() - rule.history_age)
        return Window(f"{self.epoch}{channel.generation}", first, channel.head)

    def load(self, db: sqlite3.Connection) -> None:
        for app_id, generation, rules in db.execute("SELECT app, generation, rules FROM generations"):
            self.app(app_id).generation, self.app(app_id).rules = generation, rules
        for app_id, name, generation, seq, at in db.execute(
            "SELECT app, channel, generation, seq, at FROM heads"
        ):
            channel = self.app(app_id).channel(name, generation)
            channel.head, channel.written_at = seq, at
        self.load_new_events(db)

    def load_new_events(self, db: sqlite3.Connection) -> None:
        query = "SELECT id, app, channel, generation, seq, at, size FROM events WHERE id > ? ORDER BY id"
        for row, app_id, name, generation, seq, at, size in db.execute(query, (self.last_row,)):
            app, self.last_row = self.app(app_id), row
            app.append(app.channel(name, generation), row, seq, at, size)

    def clear(self) -> None:
        self.apps.clear()
        self.last_row = 0
