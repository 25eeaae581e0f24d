"""Joins the frames that an audience gets in one turn, and sends them to everyone in it.

An audience groups its links by encoding, so a message becomes one frame for each group. Sealing turns a
group's pending frames into jobs, each with its own tuple of writers. Jobs run strictly in order, so
whatever happens to the audience afterwards, everyone sees one order.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, KeysView, Sequence

from keepwire.net.link import Encoding, Link, Writer
from keepwire.net.outbox import WRITE_SIZE, DropPolicy
from keepwire.net.sending import Send

SLICE = 2048  # Sends between two visits to the loop: some 15 ms.


class _Group:
    __slots__ = ("encoding", "links", "pending", "skips")

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self.links: dict[Writer, Link] = {}
        self.pending: list[bytes] | None = None
        self.skips: dict[Writer, set[int]] | None = None  # Indexes into `pending`.


class Audience:
    """The links that get a broadcast. Call `Fanout.seal` before changing them."""

    __slots__ = ("groups", "size")

    def __init__(self) -> None:
        self.groups: tuple[_Group, ...] = ()
        self.size = 0

    def add(self, link: Link) -> None:
        self._group(link.encoding).links[link.writer] = link
        self.size += 1

    def remove(self, link: Link) -> None:
        del self._group(link.encoding).links[link.writer]
        self.size -= 1

    def links_among(self, writers: KeysView[Writer]) -> list[Link]:
        return [group.links[writer] for group in self.groups for writer in group.links.keys() & writers]

    def _group(self, encoding: Encoding) -> _Group:
        for group in self.groups:
            if group.encoding is encoding:
                return group
        self.groups += (_Group(encoding),)
        return self.groups[-1]


class Fanout:
    def __init__(self, send: Send, wake: Callable[[], None]) -> None:
        self._send = send
        self._wake = wake
        self.replies: dict[Writer, bytes] = {}
        self.unsealed: list[_Group] = []
        self.jobs: deque[tuple[tuple[Writer, ...], Sequence[bytes]]] = deque()

    def broadcast(
        self, audience: Audience, message: bytes, skip: Collection[Link] = (), drop: DropPolicy | None = None
    ) -> None:
        for group in audience.groups:
            frame = group.encoding(message) if drop is None else drop.mark(group.encoding(message))
            if group.pending is None:
                group.pending = [frame]
                if not self.unsealed:
                    self._wake()
                self.unsealed.append(group)
            else:
                group.pending.append(frame)
            if skip:
                skips = group.skips = group.skips or {}
                for link in skip:
                    skips.setdefault(link.writer, set()).add(len(group.pending) - 1)

    def send(self, writer: Writer, frames: Sequence[bytes]) -> None:
        """To one writer, behind whatever has been sealed for it."""
        if self.jobs:
            self.jobs.append(((writer,), frames))
        else:
            self._write((writer,), frames)

    def reply(self, writer: Writer, data: bytes) -> None:
        """An HTTP answer. Those of one turn leave together, ahead of its broadcasts."""
        replies = self.replies
        if not replies:
            self._wake()
        replies[writer] = replies[writer] + data if writer in replies else data

    def seal(self, audience: Audience) -> None:
        for group in audience.groups:
            self._seal(group)

    def run(self) -> bool:
        """Sends the replies, seals everything and runs a slice of the jobs. Returns whether all are done."""
        if self.replies:
            replies, self.replies = self.replies, {}
            self._write_each(replies)
        jobs, budget = self.jobs, SLICE
        lone: dict[Writer, bytes] = {}
        for group in self.unsealed:
            frames, links = group.pending, group.links
            # A channel for each user is common. Their frames need no job, and go out in one call.
            if frames and not jobs and len(frames) == len(links) == 1 and budget and not group.skips:
                (writer,) = links
                if writer not in lone:
                    lone[writer], group.pending = frames[0], None
                    budget -= 1
                    continue
            self._seal(group)
        self.unsealed.clear()
        if lone:
            self._write_each(lone)
        while jobs and budget > 0:
            writers, frames_of_job = jobs.popleft()
            budget -= len(writers)
            self._write(writers, frames_of_job)
        return not jobs

    def _seal(self, group: _Group) -> None:
        frames, skips = group.pending, group.skips
        if frames is None:
            return
        group.pending = group.skips = None
        if skips is None:
            everyone = tuple(group.links)
        else:
            everyone = tuple(each for each in group.links if each not in skips)
            for writer, skipped in skips.items():
                if len(skipped) < len(frames) and writer in group.links:
                    self._add_jobs((writer,), [f for at, f in enumerate(frames) if at not in skipped])
        if len(frames) == 1 and len(everyone) <= SLICE:
            self.jobs.append((everyone, frames))
        else:
            self._add_jobs(everyone, frames)

    def _write_each(self, frames: dict[Writer, bytes]) -> None:
        for writer, sent in self._send(tuple(frames), tuple(frames.values())):
            writer.queue((frames[writer],), sent)

    def _write(self, writers: tuple[Writer, ...], frames: Sequence[bytes]) -> None:
        if len(writers) == len(frames) == 1:
            writers[0].write(frames[0])
        elif frames:
            for writer, sent in self._send(writers, b"".join(frames)):
                writer.queue(frames, sent)

    def _add_jobs(self, writers: tuple[Writer, ...], frames: Sequence[bytes]) -> None:
        slices = [writers[at : at + SLICE] for at in range(0, len(writers), SLICE)]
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
