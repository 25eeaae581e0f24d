"""Shares new connections evenly between the workers of one machine, which all accept from the same listeners.

Each keeps its count in a small shared file, and leaves the accepting to others while it is ahead or full.
"""

import mmap
import os
import struct
from pathlib import Path
from time import monotonic

from keepwire.logs import log

_ENTRY = struct.Struct("dq")  # When it was written, and the count, which is negative for a full worker.
# We do not wait for a worker whose count is older than this. When full we wait longer: we could only refuse.
_PATIENCE, _PATIENCE_WHEN_FULL = 0.3, 3.0


class Balance:
    def __init__(self, path: Path, index: int, workers: int) -> None:
        self._path, self._index = path, index
        self._counts = mmap.mmap(-1, workers * _ENTRY.size)  # Ours alone, while the disk has no room.
        self._shared = False
        self.share()

    def share(self) -> None:
        """Maps the file, unless that has been done."""
        if self._shared:
            return
        try:
            with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as file:
                os.pwrite(file.fileno(), b"\0", len(self._counts))  # Sizes it, and wipes no other's count.
                self._counts, self._shared = mmap.mmap(file.fileno(), len(self._counts)), True
        except OSError as error:
            log.occasionally("workers cannot share connections evenly; trying again", error=str(error))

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
