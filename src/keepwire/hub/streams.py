"""The index of history, in memory: which row holds each event that is still kept.

With it the file can be a plain log, to which a commit only appends, and whether a client can recover
is known without asking the disk. It costs 20 bytes an event.
"""

import heapq
from array import array
from bisect import bisect_left

ROW_OVERHEAD = 64  # Bytes counted for an event beyond its text.
STREAM_OVERHEAD = 512


class Stream:
    """One channel's events. Entries before `_start` have been trimmed."""

    __slots__ = ("_rows", "_sizes", "_start", "_times", "channel", "generation", "head", "written_at")

    def __init__(self, channel: str, generation: int) -> None:
        self.channel = channel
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


class Shelf:
    """One app's streams.

    A stream that has been forgotten starts again from 1, so forgetting any raises `generation`, which
    is part of the epoch of every stream made afterwards. So does a change in which channels have
    history, since events may then have passed without a number.
    """

    def __init__(self, app: str) -> None:
        self.app = app
        self.generation = 0
        self.rules = ""  # As of this generation.
        self.streams: dict[str, Stream] = {}
        self.size = 0
        self.trimmed_rows: list[int] = []  # Still in the file.
        self.emptied: dict[str, Stream] = {}  # Their heads must be saved before those rows go.
        # Oldest first. An entry's row may have been trimmed since, which only makes it look older.
        self._by_age: list[tuple[int, str]] = []
        self._in_heap: set[str] = set()

    def stream(self, channel: str, generation: int) -> Stream:
        stream = self.streams.get(channel)
        if stream is None:
            stream = self.streams[channel] = Stream(channel, generation)
            self.size += STREAM_OVERHEAD
        return stream

    def append(self, stream: Stream, row: int, seq: int, at: float, size: int) -> None:
        stream.append(row, seq, at, size + ROW_OVERHEAD)
        self.size += size + ROW_OVERHEAD
        if stream.channel not in self._in_heap:
            self._in_heap.add(stream.channel)
            heapq.heappush(self._by_age, (row, stream.channel))

    def trim(self, stream: Stream, keep: int) -> None:
        if len(stream) > keep:
            rows, size = stream.trim(len(stream) - keep)
            self.trimmed_rows += rows
            self.size -= size
            if not keep:
                self.emptied[stream.channel] = stream

    def trim_to_size(self, size: int) -> None:
        while self.size > size and self._by_age:
            row, channel = self._by_age[0]
            stream = self.streams.get(channel)
            if stream and stream.oldest_row == row:
                self.trim(stream, len(stream) - 1)
            if stream:
                heapq.heapreplace(self._by_age, (stream.oldest_row, channel))
            else:
                self._in_heap.discard(heapq.heappop(self._by_age)[1])

    def forget(self, channels: list[str]) -> None:
        for channel in channels:
            del self.streams[channel]
        self.size -= STREAM_OVERHEAD * len(channels)
        if len(self._by_age) > 2 * len(self.streams):
            self._by_age = sorted((each.oldest_row, name) for name, each in self.streams.items() if each)
            self._in_heap = {name for _, name in self._by_age}
