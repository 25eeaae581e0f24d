"""Joins the frames that an audience gets in one round, and sends them to everyone in it.

An audience groups its links by encoding, so a message becomes one frame for each group. Sealing turns a
group's pending frames into a job with its own tuple of writers. Jobs run strictly in order, so whatever
happens to the audience afterwards, everyone sees one order.

A publish that begins after another was answered must not pass it, whatever their channels. So HTTP answers
leave together with a seal, with one exception. During a long job, small publishes to one group are answered
at once and go on gathering, so that more of them share a write. Anything else seals them first.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, KeysView, Sequence

from msgspec import Struct

from keepwire.net.link import Encoding, Link, Writer
from keepwire.net.outbox import WRITE_SIZE, DropPolicy
from keepwire.net.sending import Send

# A step sends to this many writers, or this many bytes: about a millisecond.
_WRITERS_A_STEP, _BYTES_A_STEP = 256, 512 * 1024
_FEW, _SMALL = 8, 16 * 1024
_WRITE_COST = 2048  # As many bytes take about as long as a write does.
# Bytes of frames. Beyond the first, publishers wait for their answers, which paces them without delaying
# their events. Beyond the second, their events wait too.
_ANSWERED_IN_A_JOB, _GATHERED_IN_A_JOB = 4 * 1024, 16 * 1024
# A round stops gathering at this size, in which frames and large groups' writers count for an overhead.
_FULL, _FRAME_OVERHEAD, _WRITER_OVERHEAD = 4 * 1024 * 1024, 2048, 64


class _Batch(Struct, gc=False):
    """A group's pending frames, and the writers that do not get all of them."""

    frames: list[bytes]
    starts: dict[Writer, int] | None = None  # Where the frames begin for one that joined among them.
    skips: dict[Writer, set[int]] | None = None

    def start_here(self, writer: Writer) -> None:
        self.starts = self.starts or {}
        self.starts[writer] = len(self.frames)

    def skip_last(self, links: Collection[Link]) -> None:
        self.skips = self.skips or {}
        for link in links:
            self.skips.setdefault(link.writer, set()).add(len(self.frames) - 1)

    def frames_for(self, writer: Writer) -> list[bytes]:
        start = self.starts.get(writer, 0) if self.starts else 0
        if self.skips and (skipped := self.skips.get(writer)):
            return [frame for at, frame in enumerate(self.frames[start:], start) if at not in skipped]
        return self.frames[start:]


class _Group:
    __slots__ = ("encoding", "links", "pending")

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self.links: dict[Writer, Link] = {}
        self.pending: _Batch | None = None


class Audience:
    """The links that get a broadcast."""

    __slots__ = ("groups", "size")

    def __init__(self) -> None:
        self.groups: tuple[_Group, ...] = ()
        self.size = 0

    def add(self, link: Link) -> None:
        """It gets only what is broadcast from now on."""
        group, writer = self.group_of(link), link.writer
        group.links[writer] = link
        if group.pending:
            group.pending.start_here(writer)
        self.size += 1

    def remove(self, link: Link) -> None:
        """It misses what is not yet sealed, unless `Fanout.catch_up` comes first."""
        del self.group_of(link).links[link.writer]
        self.size -= 1

    def links(self) -> list[Link]:
        return [link for group in self.groups for link in group.links.values()]

    def links_among(self, writers: KeysView[Writer]) -> list[Link]:
        return [group.links[writer] for group in self.groups for writer in group.links.keys() & writers]

    def group_of(self, link: Link) -> _Group:
        for group in self.groups:
            if group.encoding is link.encoding:
                return group
        self.groups += (_Group(link.encoding),)
        return self.groups[-1]


class Fanout:
    __slots__ = ("_answered", "_gathered", "_long", "_send", "_unsealed", "_wake", "full", "jobs", "replies")

    def __init__(self, send: Send, wake: Callable[[], None]) -> None:
        self._send = send
        self._wake = wake
        self.replies: dict[Writer, bytes] = {}
        self.jobs: deque[Iterator[None]] = deque()  # Each yields after a step's worth of writes.
        self._unsealed: list[_Group] = []
        self._gathered = 0
        self._long = False  # The last job that was made takes several steps.
        self._answered = False  # Some unsealed frames' publishes have been answered.
        self.full = False  # It is time to send before taking more.

    @property
    def busy(self) -> bool:
        return bool(self.replies or self._unsealed or self.jobs)

    @property
    def gathers_in_job(self) -> bool:
        """Whether a job is running, during which it can take another small publish."""
        is_simple = self._long and len(self.jobs) == 1 and len(self._unsealed) < 2
        return is_simple and self._pending_size < _GATHERED_IN_A_JOB

    @property
    def _pending_size(self) -> int:
        return sum(sum(map(len, each.pending.frames)) for each in self._unsealed if each.pending)

    def broadcast(
        self, audience: Audience, message: bytes, skip: Collection[Link] = (), drop: DropPolicy | None = None
    ) -> None:
        for group in audience.groups:
            frame = group.encoding(message) if drop is None else drop.mark(group.encoding(message))
            if (batch := group.pending) is None:
                if self._answered:
                    self._seal()
                batch = group.pending = _Batch([frame])
                if not self._unsealed:
                    self._wake()
                self._unsealed.append(group)
                if len(group.links) > _WRITERS_A_STEP:
                    self._gathered += min(len(group.links) * _WRITER_OVERHEAD, _FULL // 2)
            else:
                batch.frames.append(frame)
            if skip:
                batch.skip_last(skip)
            self._gathered = gathered = self._gathered + len(frame) + _FRAME_OVERHEAD
            self.full = gathered > _FULL

    def send(self, writer: Writer, frames: Sequence[bytes]) -> None:
        """To one writer, behind whatever has been sealed for it."""
        if self._answered:
            self._seal()
        if self.jobs:
            self.jobs.append(self._write((writer,), frames))
        elif len(frames) == 1:
            writer.write(frames[0])
        else:
            for _ in self._write((writer,), frames):
                pass

    def send_pieces(self, writer: Writer, pieces: Sequence[bytes]) -> None:
        """Likewise, one large frame."""
        if self._answered:
            self._seal()
        if self.jobs:
            self.jobs.append(_commit(writer, pieces))
        else:
            writer.write_committed(*pieces)

    def catch_up(self, audience: Audience, link: Link) -> None:
        """Sends one link its part of the pending frames now, so that what it is sent next follows them."""
        if self._answered:
            self._seal()
        if (batch := audience.group_of(link).pending) and not link.closing:
            self.send(link.writer, batch.frames_for(link.writer))
            batch.start_here(link.writer)

    def reply(self, writer: Writer, data: bytes) -> None:
        """An HTTP answer. Those of one round leave together, ahead of its broadcasts."""
        replies = self.replies
        if not replies:
            self._wake()
        replies[writer] = replies[writer] + data if writer in replies else data

    def give_up(self, replies: dict[Writer, bytes], frames: dict[Writer, bytes]) -> bool:
        """Moves its writes to those, if they are at most one answer, and one small frame for a few.

        They have nothing for the same writers, since a stream changes its owner only while nothing waits.
        """
        if self.jobs or len(self.replies) > 1 or self._gathered > _SMALL or len(self._unsealed) > 1:
            return False
        for reply in self.replies.values():
            if len(reply) > _SMALL:
                return False
        for group in self._unsealed:
            batch, links = group.pending, group.links
            assert batch
            if len(batch.frames) > 1 or len(links) > _FEW or batch.starts:
                return False
            for writer in links.keys() - batch.skips if batch.skips else links:
                frames[writer] = batch.frames[0]
            group.pending = None
        replies |= self.replies
        self.replies.clear()
        self._unsealed.clear()
        self._gathered, self._answered = 0, False
        return True

    def run(self) -> Iterator[None]:
        jobs = self.jobs
        self.flush()
        while jobs:
            for _ in jobs[0]:
                yield
                if self.replies and self._long and len(jobs) == len(self._unsealed) == 1:
                    if self._pending_size < _ANSWERED_IN_A_JOB or not self._answered:
                        self._answered = True
                        self._send_replies()
                elif self.replies:
                    self.flush()
            jobs.popleft()
        if self._answered:  # Its job is left for the next round, so that clients are read in between.
            self._seal()

    def flush(self) -> None:
        """Sends the replies, and seals every group."""
        if self.replies:
            self._send_replies()
        self._seal()

    def _send_replies(self) -> None:
        replies, self.replies = self.replies, {}
        write_each(self._send, replies)

    def _seal(self) -> None:
        # A channel for one user, or a few, is common. Such channels' frames go out in one call.
        lone: dict[Writer, bytes] = {}
        room = _BYTES_A_STEP
        for group in self._unsealed:
            batch, links, group.pending = group.pending, group.links, None
            assert batch
            size = len(frame := batch.frames[0])
            if len(batch.frames) > 1 or len(links) > _FEW or size > WRITE_SIZE or batch.starts:
                if lone:  # First, so that a request's events arrive in the order of its channels.
                    self.jobs.append(self._write_lone(lone))
                    lone, room = {}, _BYTES_A_STEP
                self.jobs.append(self._write_batch(tuple(links), batch))
                self._long = len(links) > _WRITERS_A_STEP
                continue
            for writer in links.keys() - batch.skips if batch.skips else links:
                if room < 0 or writer in lone:
                    self.jobs.append(self._write_lone(lone))
                    lone, room = {}, _BYTES_A_STEP
                lone[writer] = frame
                room -= size + _WRITE_COST
        if lone:
            self.jobs.append(self._write_lone(lone))
        self._unsealed.clear()
        self._gathered, self.full, self._answered = 0, False, False

    def _write_lone(self, frames: dict[Writer, bytes]) -> Iterator[None]:
        write_each(self._send, frames)
        yield

    def _write_batch(self, writers: tuple[Writer, ...], batch: _Batch) -> Iterator[None]:
        if not (batch.starts or batch.skips):
            yield from self._write(writers, batch.frames)
            return
        apart = {*(batch.starts or ()), *(batch.skips or ())}
        yield from self._write(tuple([each for each in writers if each not in apart]), batch.frames)
        for writer in apart.intersection(writers):
            yield from self._write((writer,), batch.frames_for(writer))

    def _write(self, writers: tuple[Writer, ...], frames: Sequence[bytes]) -> Iterator[None]:
        for some in _writes(frames) if writers else ():
            data = b"".join(some)
            width = min(_WRITERS_A_STEP, _BYTES_A_STEP // (len(data) + _WRITE_COST) + 1)
            for at in range(0, len(writers), width):
                try:
                    for writer, sent in self._send(writers[at : at + width], data):
                        writer.queue(some, sent)
                except Exception:
                    _abort(writers)
                    raise
                yield


def write_each(send: Send, frames: dict[Writer, bytes]) -> None:
    try:
        for writer, sent in send(tuple(frames), tuple(frames.values())):
            writer.queue((frames[writer],), sent)
    except Exception:
        _abort(frames)
        raise


def _abort(writers: Collection[Writer]) -> None:
    """After a fault of ours, when we cannot tell what each of them has got."""
    for writer in writers:
        writer.abort(reset=True)


def _commit(writer: Writer, pieces: Sequence[bytes]) -> Iterator[None]:
    writer.write_committed(*pieces)
    yield


def _writes(frames: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    start = size = 0
    for at, frame in enumerate(frames):
        if size and size + len(frame) > WRITE_SIZE:
            yield frames[start:at]
            start, size = at, 0
        size += len(frame)
    if size:
        yield frames[start:]
