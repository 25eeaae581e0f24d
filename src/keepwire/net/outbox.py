"""What a stream has yet to write to its socket. It exists only after a short write.

Frames are shared between all their subscribers, and a frame's type says what may become of it.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from itertools import chain, islice
from typing import NamedTuple

WRITE_SIZE = 64 * 1024
_PIECES_A_WRITE = 512
# Events that may be discarded leave the last quarter free for frames that may not.
_DROPPABLE_SHARE = 0.75


class Droppable(bytes):
    """An event that a client who is behind may miss."""


class Latest(Droppable):
    """An event that replaces a queued one with the same key."""

    key: str

    @classmethod
    def of(cls, frame: bytes, key: str) -> "Latest":
        latest = cls(frame)
        latest.key = key
        return latest


class DropPolicy(NamedTuple):
    """Allows a message to be lost to a client who is behind. A newer one with the same `key` replaces it."""

    key: str | None = None

    def mark(self, frame: bytes) -> Droppable:
        return Droppable(frame) if self.key is None else Latest.of(frame, self.key)


class Outbox:
    """`head` is committed to the wire and ends at a frame boundary. `frames` can still be changed.

    With TLS, `sealed` is ahead of both.
    """

    __slots__ = (
        "frames",
        "head",
        "head_size",
        "in_kernel",
        "latest",
        "progress_at",
        "sealed",
        "size",
        "waiters",
    )

    def __init__(self, now: float) -> None:
        self.sealed = b""
        self.head: deque[bytes | memoryview] = deque()  # In pieces, so that nothing large is ever copied.
        self.head_size = 0
        self.frames: deque[bytes] = deque()
        self.size = 0  # Of `frames`.
        self.latest: dict[str, Latest] = {}
        self.progress_at = now
        self.in_kernel = -1
        self.waiters: list[Callable[[], None]] = []

    def __len__(self) -> int:
        return len(self.sealed) + self.head_size + self.size

    def fill(self, max_bytes: int, max_frames: int) -> float:
        return min(1.0, max(self.size / max_bytes, len(self.frames) / max_frames))

    def has_room(self, frame: bytes, max_bytes: int, max_frames: int, replaces: bool = False) -> bool:
        """One frame always fits, so that an event larger than the bound can still be sent."""
        share = _DROPPABLE_SHARE if isinstance(frame, Droppable) and not replaces else 1
        return not self.frames or (
            self.size + len(frame) <= max_bytes * share and len(self.frames) + 1 <= max_frames * share
        )

    def push(self, frame: bytes) -> None:
        self.frames.append(frame)
        self.size += len(frame)
        if type(frame) is Latest:
            self.latest[frame.key] = frame

    def push_all(self, frames: Sequence[bytes], max_bytes: int, max_frames: int) -> bool:
        """The quick way, if all of them fit and none may be dropped. Returns whether it took them."""
        size = self.size + sum(map(len, frames))
        if (
            size > max_bytes
            or len(self.frames) + len(frames) > max_frames
            or set(map(type, frames)) - {bytes}
        ):
            return False
        self.frames += frames
        self.size = size
        return True

    def supersede(self, frame: Latest) -> bool:
        """Takes out the queued frame that this one replaces, if there is one."""
        stale = self.latest.pop(frame.key, None)
        if stale is not None:
            self.frames.remove(stale)
            self.size -= len(stale)
        return stale is not None

    def discard_frames(self) -> None:
        self.frames.clear()
        self.latest.clear()
        self.size = 0

    def commit(self, pieces: Collection[bytes | memoryview]) -> None:
        """Adds to the head, which is ahead of all `frames`."""
        self.head += pieces
        self.head_size += sum(map(len, pieces))

    def next_write(self, room: int = WRITE_SIZE) -> bytes:
        parts: list[bytes | memoryview] = []
        for piece in islice(chain(self.head, self.frames), _PIECES_A_WRITE):
            if len(piece) >= room:
                parts.append(memoryview(piece)[:room])
                break
            parts.append(piece)
            room -= len(piece)
        return b"".join(parts)

    def advance(self, sent: int) -> None:
        while sent > 0:
            piece: bytes | memoryview
            if self.head:
                piece = self.head.popleft()
                self.head_size -= len(piece)
            else:
                piece = self.frames.popleft()
                self.size -= len(piece)
                if type(piece) is Latest:
                    del self.latest[piece.key]
            if sent < len(piece):
                self.head.appendleft(memoryview(piece)[sent:])
                self.head_size += len(piece) - sent
            sent -= len(piece)
