"""Joins the frames that an audience gets in one turn, and sends them to everyone in it.

Sealing turns an audience's pending frames into jobs, each with its own tuple of connections. Jobs run
strictly in order, so whatever happens to the audience afterwards, everyone sees one order.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from keepwire.net.connection import Connection
from keepwire.net.outbox import WRITE_SIZE
from keepwire.net.sending import Send

SLICE = 2048  # Sends between two visits to the loop: some 15 ms.


class Audience:
    """Call `Fanout.seal` before changing `subscribers`."""

    __slots__ = ("pending", "skips", "subscribers")

    def __init__(self) -> None:
        self.subscribers: dict[Any, None] = {}
        self.pending: list[bytes] | None = None
        self.skips: dict[Connection, set[int]] | None = None  # Indexes into `pending`.


class Fanout:
    def __init__(self, send: Send, wake: Callable[[], None]) -> None:
        self._send = send
        self._wake = wake
        self.unsealed: list[Audience] = []
        self.jobs: deque[tuple[tuple[Connection, ...], Sequence[bytes]]] = deque()

    def broadcast(self, audience: Audience, frame: bytes, skip: Collection[Connection] = ()) -> None:
        if audience.pending is None:
            audience.pending = [frame]
            if not self.unsealed:
                self._wake()
            self.unsealed.append(audience)
        else:
            audience.pending.append(frame)
        if skip:
            skips = audience.skips = audience.skips or {}
            for connection in skip:
                skips.setdefault(connection, set()).add(len(audience.pending) - 1)

    def send(self, connection: Connection, frames: Sequence[bytes]) -> None:
        """To one connection, behind whatever has been sealed for it."""
        if self.jobs:
            self.jobs.append(((connection,), frames))
        else:
            self._write((connection,), frames)

    def seal(self, audience: Audience) -> None:
        frames, skips = audience.pending, audience.skips
        if frames is None:
            return
        audience.pending = audience.skips = None
        if skips is None:
            everyone = tuple(audience.subscribers)
        else:
            everyone = tuple(each for each in audience.subscribers if each not in skips)
            for connection, skipped in skips.items():
                if len(skipped) < len(frames) and connection in audience.subscribers:
                    self._add_jobs((connection,), [f for at, f in enumerate(frames) if at not in skipped])
        if len(frames) == 1 and len(everyone) <= SLICE:
            self.jobs.append((everyone, frames))
        else:
            self._add_jobs(everyone, frames)

    def run(self) -> bool:
        """Seals everything and runs one slice of the jobs. Returns whether all are done."""
        jobs, budget = self.jobs, SLICE
        lone: dict[Connection, bytes] = {}
        for audience in self.unsealed:
            frames, subscribers = audience.pending, audience.subscribers
            # A channel for each user is common. Their frames need no job, and go out in one call.
            if frames and not jobs and len(frames) == len(subscribers) == 1 and budget and not audience.skips:
                (connection,) = subscribers
                if connection not in lone:
                    lone[connection], audience.pending = frames[0], None
                    budget -= 1
                    continue
            self.seal(audience)
        self.unsealed.clear()
        if lone:
            self.write_each(lone)
        while jobs and budget > 0:
            connections, write = jobs.popleft()
            budget -= len(connections)
            self._write(connections, write)
        return not jobs

    def write_each(self, frames: dict[Connection, bytes]) -> None:
        for connection, sent in self._send(tuple(frames), tuple(frames.values())):
            connection.queue((frames[connection],), sent)

    def _write(self, connections: tuple[Connection, ...], frames: Sequence[bytes]) -> None:
        if len(connections) == len(frames) == 1:
            connections[0].write(frames[0])
        elif frames:
            for connection, sent in self._send(connections, b"".join(frames)):
                connection.queue(frames, sent)

    def _add_jobs(self, connections: tuple[Connection, ...], frames: Sequence[bytes]) -> None:
        slices = [connections[at : at + SLICE] for at in range(0, len(connections), SLICE)]
        for write in _writes(frames):
            self.jobs.extend((some, write) for some in slices)


def _writes(frames: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    start = size = 0
    for at, frame in enumerate(frames):
        if size and size + len(frame) > WRITE_SIZE:
            yield frames[start:at]
            start, size = at, 0
        size += len(frame)
    if size:
        yield frames[start:]
