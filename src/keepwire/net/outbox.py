"""What a stream has yet to write to its socket. It exists only after a short write.

Frames are shared between all their subscribers, and a frame's type says what may become of it.
"""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

WRITE_SIZE = 64 * 1024
_FRAMES_A_WRITE = 512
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
    """`head` is committed to the wire and ends at a frame boundary. `frames` can still be changed."""

    __slots__ = ("frames", "head", "in_kernel", "latest", "progress_at", "size", "waiters")

    def __init__(self, head: bytes, now: float) -> None:
        self.head = head
        self.frames: deque[bytes] = deque()
        self.size = 0  # Of `frames`.
        self.latest: dict[str, Latest] = {}
        self.progress_at = now
        self.in_kernel = -1
        self.waiters: list[Callable[[], None]] = []

    def __len__(self) -> int:
        return len(self.head) + self.size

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

    def extend(self, frames: list[bytes]) -> None:
        self.frames += frames
        self.size += sum(map(len, frames))
        self.latest |= {frame.key: frame for frame in frames if type(frame) is Latest}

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

    def commit_frames(self) -> None:
        self.head += b"".join(self.frames)
        self.discard_frames()

    def next_write(self) -> bytes:
        parts, room = [self.head], WRITE_SIZE - len(self.head)
        for frame in islice(self.frames, _FRAMES_A_WRITE):
            if room <= 0:
                break
            parts.append(frame)
            room -= len(frame)
        return b"".join(parts)

    def advance(self, sent: int) -> None:
        self.head, sent = self.head[sent:], sent - len(self.head)
        while sent > 0:
            frame = self.frames.popleft()
            self.size -= len(frame)
            if type(frame) is Latest:
                del self.latest[frame.key]
            self.head, sent = frame[sent:], sent - len(frame)
