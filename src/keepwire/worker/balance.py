"""Shares new connections evenly between the workers of one machine, which all accept from the same listeners.

Each keeps its count in a small shared file, and leaves the accepting to others while it is ahead or full.
"""

import mmap
import os
import struct
from pathlib import Path
from time import monotonic

_ENTRY = struct.Struct("dq")  # When it was written, and the count, which is negative for a full worker.
# We do not wait for a worker whose count is older than this. When full we wait longer: we could only refuse.
_PATIENCE, _PATIENCE_WHEN_FULL = 0.3, 3.0


class Balance:
    def __init__(self, path: Path, index: int, workers: int) -> None:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.pwrite(fd, b"\0", workers * _ENTRY.size)  # Sizes it, without wiping what others have written.
        self._counts = mmap.mmap(fd, workers * _ENTRY.size)
        os.close(fd)
        self._index = index

    def publish(self, count: int, full: bool) -> None:
        _ENTRY.pack_into(self._counts, self._index * _ENTRY.size, monotonic(), -1 if full else count)

    def should_wait(self, count: int, full: bool) -> bool:
        self.publish(count, full)
        now, patience = monotonic(), _PATIENCE_WHEN_FULL if full else _PATIENCE
        return any(
            index != self._index
            and other >= 0
            and 0 <= now - at < patience
            and (full or count > other + 2 + other // 32)
            for index, (at, other) in enumerate(_ENTRY.iter_unpack(self._counts))
        )
