"""A few bytes beside the history file, which say how far it had got when clients last heard from it.

SQLite takes a log that has lost its end for a whole one, and cannot know that it is an old copy. Either
would give out numbers again. So the file keeps its epoch only if its witness vouches for it.
"""

import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_VOUCHES = b"\1"  # The first byte. The record follows it.
_RECORD = struct.Struct("<qqQd")  # A mark, the witness's own inode, and when it was written.
# How far the kernel's time of the last change may be from ours. Some file systems round it down.
_EARLIEST, _LATEST = -2.0, 0.25


class Mark(NamedTuple):
    revision: int  # Rises with every write that is not an append.
    row: int  # The last one appended since.


class Witness:
    def __init__(self, history_path: Path) -> None:
        self._path = history_path.with_suffix(".witness")
        self._fd: int | None = None
        self._inode = 0
        self._void = False

    @property
    def exists(self) -> bool:
        return self._path.exists()

    def vouches_for(self, mark: Mark, *, closed: bool) -> bool:
        """A file that was `closed` has all of its log, and 0.1.0 may have trimmed it since."""
        try:
            content, status = self._path.read_bytes(), self._path.stat()
            revision, row, inode, written_at = _RECORD.unpack(content[1:])
        except (OSError, struct.error):
            return False
        # A copy has another inode, or else a later time of change, which no program can set back.
        original = inode == status.st_ino and _EARLIEST < status.st_ctime - written_at < _LATEST
        whole = (mark.revision == revision and (closed or mark.row >= row)) or mark.revision == revision + 1
        return content[:1] == _VOUCHES and original and whole

    def note(self, mark: Mark) -> None:
        """On the file's thread, between a commit and anyone's hearing of it. A void witness stays void."""
        self._write(b"", mark)

    def vouch(self, mark: Mark) -> None:
        """While no job runs, and the file has all that decides who can recover."""
        self._void = False
        self._write(_VOUCHES, mark)

    def vouch_again(self, mark: Mark) -> None:
        if self._void:
            self.vouch(mark)

    def void(self) -> None:
        """From now until `vouch`, a start changes the epoch. It needs no room on the disk."""
        if not self._void:
            self._void = True
            with suppress(OSError):
                os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _write(self, first: bytes, mark: Mark) -> None:
        try:
            if self._fd is None:
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
                self._inode = os.fstat(self._fd).st_ino
            os.pwrite(self._fd, first + _RECORD.pack(*mark, self._inode, time.time()), 1 - len(first))
        except OSError:
            self.void()


def void_all(data_dir: Path) -> None:
    """For a worker that keeps its history elsewhere: the folder's files will miss its events."""
    for path in data_dir.glob("history-*.db"):
        Witness(path).void()
