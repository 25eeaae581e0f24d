"""Moves streams to another process: their descriptors, their timers and what they have queued."""

import os
from collections.abc import Iterable, Iterator
from sys import maxsize
from typing import Any

from keepwire.net.outbox import Droppable, DropPolicy
from keepwire.net.records import FrameRecord, MailboxRecord, OutboxRecord, StreamRecord, TlsRecord
from keepwire.net.stream import Handler, Stream, StreamTable
from keepwire.net.xhr import Mailbox

_Earlier = FrameRecord | TlsRecord | MailboxRecord
PASSAGE_ID = 0  # No stream has it. A release that does not know it leaves that descriptor alone.


class StreamCapture:
    """The old worker's side. It remembers what it has sent, so that each round has only the changes."""

    def __init__(self, table: StreamTable, passage: int | None = None) -> None:
        self._table = table
        self._activity: dict[int, object] = {}  # Of each stream that was sent. None if it was not at rest.
        self._frames: dict[int, bytes] = {}  # Holding them keeps their ids from being reused.
        self._descriptors = {} if passage is None else {PASSAGE_ID: passage}

    def begin_round(self) -> tuple[list[int], Iterator[Stream | None]]:
        """The ids of those that have closed, and for every other stream, itself if it has changed."""
        sent, streams = self._activity, {each.id: each for each in self._table.by_fd.values()}
        closed = list(sent.keys() - streams.keys())
        for stream_id in closed:
            del sent[stream_id]
        return closed, (
            each if type(each.handler).activity(each) != sent.get(each.id) and each.fd >= 0 else None
            for each in streams.values()
        )

    def capture(self, stream: Stream) -> tuple[list[_Earlier], dict[str, Any]]:
        """The records that must travel first, and the stream's own fields of its record."""
        first: list[_Earlier] = [stream.record()] if isinstance(stream, Mailbox) else []
        if stream.id not in self._activity:
            self._descriptors[stream.id] = stream.fd
            if type(stream) not in (Stream, Mailbox):
                first.append(TlsRecord(stream.id))
        at_rest = stream.direct >= 0 and not stream.busy
        self._activity[stream.id] = type(stream.handler).activity(stream) if at_rest else None
        outbox = None
        if queued := stream.outbox:
            ids = list(map(id, queued.frames))
            if not all(map(self._frames.__contains__, ids)):
                first += self._new_frames(queued.frames)
            outbox = OutboxRecord(b"".join(queued.head), ids, queued.progress_at)
        return first, {
            "id": stream.id,
            "address": stream.address,
            "outbox": outbox,
            "reading": stream.reading,
            "closing": stream.closing,
            "due": stream.due,
            "owner": "" if stream in self._table.spare else stream.owner.name,
        }

    def take_descriptors(self) -> dict[int, int]:
        """By stream id, those of the streams that were first captured since the last call."""
        taken, self._descriptors = self._descriptors, {}
        return taken

    def _new_frames(self, frames: Iterable[bytes]) -> Iterator[FrameRecord]:
        for frame in frames:
            if id(frame) not in self._frames:
                self._frames[id(frame)] = frame
                key = getattr(frame, "key", None)
                yield FrameRecord(id(frame), bytes(frame), isinstance(frame, Droppable), key)


class StreamRestore:
    """The new worker's side. It neither reads nor writes any socket."""

    def __init__(self, table: StreamTable, first_id: int = 0) -> None:
        """`first_id` is added to each stream's, where the table gets the streams of several workers."""
        self._table, self._first_id = table, first_id
        self._descriptors: dict[int, int] = {}
        self._frames: dict[int, bytes] = {}
        self.by_id: dict[int, Stream] = {}  # By the id in its record.
        self._busy: set[int] = set()
        self.kinds: dict[int, type[Stream]] = {}  # Of those that are not plain.
        self.mailboxes: dict[int, MailboxRecord] = {}

    def add_descriptors(self, ids: Iterable[int], fds: Iterable[int]) -> None:
        self._descriptors.update(zip(ids, fds, strict=True))

    def take_passage(self) -> int | None:
        return self._descriptors.pop(PASSAGE_ID, None)

    def add_frame(self, record: FrameRecord) -> None:
        self._frames[record.id] = (
            DropPolicy(record.key).mark(record.data) if record.droppable else record.data
        )

    def restore(self, record: StreamRecord) -> Stream:
        """Replaces any earlier form of the stream. The caller then gives it its handler."""
        earlier = self.by_id.get(record.id)
        fd = earlier.detach() if earlier else self._descriptors.pop(record.id)
        kind = Mailbox if record.id in self.mailboxes else self.kinds.get(record.id, Stream)
        stream = self.by_id[record.id] = kind(self._table, self._first_id + record.id, fd, record.address)
        Handler(stream)
        if isinstance(stream, Mailbox):
            stream.restore(self.mailboxes.pop(record.id))
        if record.owner:
            stream.set_owner(self._table.scheduler.share_of(record.owner), regardless=True)
        if record.closing:
            stream.closing, stream.direct = True, -1
        stream.set_reading(record.reading)
        if record.due:
            self._table.wheel.place(stream, record.due)
        if record.outbox:
            outbox = stream.open_outbox()
            outbox.progress_at = record.outbox.progress_at
            outbox.commit((record.outbox.head,))
            if not outbox.push_all(
                frames := [self._frames[each] for each in record.outbox.frames], maxsize, maxsize
            ):
                for frame in frames:
                    outbox.push(frame)
            self._table.backlog.budget.set(stream, len(outbox))
        return stream

    def note_if_busy(self, stream: Stream) -> None:
        if stream.busy:
            self._busy.add(stream.id - self._first_id)

    def close(self, stream_id: int) -> None:
        """Closes our copy of a socket that the old worker has closed."""
        os.close(self.by_id.pop(stream_id).detach())
        self.kinds.pop(stream_id, None)

    def resume(self) -> None:
        for stream_id in self._busy & self.by_id.keys():
            stream = self.by_id[stream_id]
            stream.share.soon(stream.handler.resume)
