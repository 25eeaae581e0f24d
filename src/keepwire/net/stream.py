"""A socket, and the rules for reading, writing and closing it. No other code touches its bytes.

What the bytes mean is up to the stream's handler, which can be replaced: HTTP becomes a WebSocket on the
same stream. The handler is never told of a close while it may be walking a table: `on_closed` runs in a
later step.
"""

import fcntl
import os
import socket
import struct
import sys
import termios
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, ClassVar

from keepwire.limits.budget import Budget
from keepwire.net.backlog import Backlog
from keepwire.net.holdings import Holdings
from keepwire.net.outbox import Droppable, Latest, Outbox
from keepwire.net.poller import READ, WRITE, open_poller
from keepwire.net.scheduler import Scheduler
from keepwire.net.share import Share
from keepwire.net.wheel import Wheel
from keepwire.settings.server import Settings

LINGER_SECONDS = 2.0
# The poller reports a waiting stream in every turn. Those beyond this place in a queue are taken out of it.
WATCHED_WHILE_WAITING = 128
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_WRITES_A_STEP = 4
_UNWATCHED = 0x080  # Among `Stream.events`. The poller never reports this bit.
_FAILED = ~(READ | WRITE | _UNWATCHED)  # Reported even while we are not reading.


class Handler:
    """The protocol that a stream speaks. This one speaks none, which suits a stream that is closing."""

    __slots__ = ("stream",)
    read_size: ClassVar[int] = 64 * 1024
    # Reads, from the stream, values of which at least one moves whenever an idle handler's state does.
    # An upgrade compares only those, which keeps its pause short.
    activity: ClassVar["attrgetter[Any]"] = attrgetter("direct")

    def __init__(self, stream: "Stream") -> None:
        self.stream = stream
        stream.handler = self

    @property
    def busy(self) -> bool:
        """Whether it has input that it has not finished with."""
        return False

    def resume(self) -> None:
        """Handles input that had to wait."""

    def on_data(self, data: bytes) -> None:
        pass

    def on_eof(self) -> None:
        self.stream.abort()

    def on_timer(self) -> None:
        self.stream.abort()

    def on_overflow(self, cause: str) -> None:
        """The outbox is full. Must close the stream."""
        self.stream.abort(reset=True)

    def on_inbox_full(self) -> None:
        """It holds too much of the budget for unfinished input. Must give that up."""
        self.stream.abort()

    def on_expiry(self) -> None:
        """The stream can carry little more: its TLS key is used up. Must close it soon."""
        self.stream.finish()

    def on_loss(self, counter: str) -> None:
        self.stream.table.scheduler.counters[counter] += 1

    def on_closed(self) -> None:
        """Called once, after the stream began to close."""


# For streams that are closing. It refers to none, so that they are freed without the cycle collector.
_NO_HANDLER = Handler.__new__(Handler)


class StreamTable:
    """A worker's streams, and what they share."""

    def __init__(self, settings: Settings, scheduler: Scheduler) -> None:
        self.settings = settings
        self.scheduler = scheduler
        self.poller = open_poller(settings.poller)
        self.by_fd: dict[int, Stream] = {}
        self.by_key: dict[bytes, Stream] = {}  # Those that requests must be able to find.
        self.wheel: Wheel[Stream] = Wheel(scheduler.now, self.by_fd)
        self.backlog: Backlog[Stream] = Backlog(settings)
        # Anyone may open a WebSocket, so their messages must not use up the room for back ends' requests.
        self.unfinished_requests: Holdings[Stream] = Holdings(settings.memory.inboxes)
        self.unfinished_messages: Holdings[Stream] = Holdings(settings.memory.inboxes)
        self.unfinished_records: Holdings[Stream] = Holdings(settings.memory.tls // 2)
        self.inboxes = self.unfinished_requests, self.unfinished_messages, self.unfinished_records
        self.holdings = self.backlog.budget, *self.inboxes
        # A tenant that is alone may have 32 of every 33. The listener sets the limit.
        self.descriptors: Budget[Share] = Budget(sys.maxsize, held_to_free=32)
        # Streams that no tenant's part of that covers, oldest first. They make way for new ones.
        self.spare: OrderedDict[Stream, None] = OrderedDict()
        self.last_id = 0

    def __len__(self) -> int:
        return len(self.by_fd)

    @property
    def at_rest(self) -> bool:
        return all(each.direct >= 0 and not each.busy for each in self.by_fd.values())

    def open(self, fd: int, address: str, kind: "type[Stream] | None" = None) -> "Stream":
        self.last_id += 1
        return (kind or Stream)(self, self.last_id, fd, address)


class Stream:
    __slots__ = (
        "address",
        "closing",
        "direct",
        "due",
        "events",
        "fd",
        "handler",
        "id",
        "outbox",
        "owner",
        "reading",
        "share",
        "table",
    )
    handler: Handler  # Making a handler sets it.

    def __init__(self, table: StreamTable, stream_id: int, fd: int, address: str) -> None:
        self.table = table
        self.id = stream_id  # Never reused, unlike `fd`.
        self.fd = fd  # Negative once closed.
        self.direct = fd  # While anyone may write straight to it, `fd` as the send loop takes it; else -1.
        self.address = address
        self.outbox: Outbox | None = None
        self.reading = True
        self.closing = False
        self.due = 0
        self.events = 0  # What the poller has reported, while the stream waits for its turn.
        # `owner` pays for its descriptor, its buffers and its writes. It is read in the time of `share`.
        self.owner = self.share = table.scheduler.share_of_address(address)
        table.spare[self] = None
        table.poller.register(fd, READ)
        table.by_fd[fd] = self

    @property
    def busy(self) -> bool:
        return not self.reading or self.handler.busy

    def set_owner(self, owner: Share, *, regardless: bool = False) -> bool:
        """Returns whether the owner's part of the descriptors covers it. If not, it is spare."""
        table = self.table
        if self.fd < 0:
            return False
        if self in table.spare:
            del table.spare[self]
        elif owner is self.owner:
            return True
        else:
            table.descriptors.add(self.owner, -1)
        for budget in table.holdings:
            if budget.used:
                budget.move(self, owner)
        self.owner = owner
        if covered := regardless or table.descriptors.admits(owner, 1):
            table.descriptors.add(owner, 1)
        else:
            table.spare[self] = None
        return covered

    def export_tls(self) -> tuple[bytes, bytes] | None:
        """What another process needs beside the descriptor, while nothing is queued. Then `detach` it."""
        return None

    def adopt_tls(self, exported: tuple[bytes, bytes] | None) -> None:
        pass

    def hold(self, budget: "Holdings[Stream]", size: int) -> None:
        """Counts input that its handler keeps. This stream or another may be closed to make room."""
        budget.set(self, size if self.fd >= 0 else 0)
        if size and budget.over:
            for stream in budget.victims():
                budget.set(stream, 0)
                if not stream.closing:
                    stream.handler.on_inbox_full()

    def expect_input(self) -> None:
        """For a new stream: has it read in this turn, and then gives it a timer if its handler has not."""
        table = self.table
        if len(self.share.ready) < WATCHED_WHILE_WAITING:
            self.events = READ
            if not table.scheduler.ran_at_once(self.share, self.serve):
                self.share.before_fanout(self.serve)
        if not self.due:
            self.set_timer(table.scheduler.now + table.settings.request_timeout)

    def unwatch(self) -> None:
        """Until it is served."""
        self.events |= _UNWATCHED
        self.table.poller.unregister(self.fd)

    def serve(self) -> None:
        events, self.events = self.events, 0
        if self.fd < 0:
            return
        if events & _UNWATCHED:
            self.table.poller.register(self.fd, self._wanted_events())
        if not self.table.scheduler.running:  # The poller will report it again, to us or to our successor.
            return
        try:
            if (events & READ and self.reading) or events & _FAILED:
                if data := self._read(self.handler.read_size):
                    self.handler.on_data(data)
                elif data is not None:
                    self.handler.on_eof()
            if events & WRITE:
                self.flush()
        except Exception:
            self.abort()
            raise

    def interrupt(self) -> None:
        """Reads no more until the handler has been resumed, after the share's other streams' turn."""
        self.set_reading(False)
        self.share.interrupted.append(self._resume)
        self.share.wake()

    def _resume(self) -> None:
        try:
            self.handler.resume()
        except Exception:
            self.abort()
            raise

    def _read(self, size: int) -> bytes | None:
        """Empty at the end of the input. None if there is nothing for the handler."""
        try:
            data = os.read(self.fd, size)
        except BlockingIOError:
            return None
        except OSError:
            self.abort()
            return None
        if self.closing and not data:
            self.abort()
        return None if self.closing else data

    def set_reading(self, reading: bool) -> None:
        if reading != self.reading and self.fd >= 0:
            self.reading = reading
            self._watch()

    def set_timer(self, deadline: float) -> None:
        if not self.closing:
            self.table.wheel.set(self, deadline)

    def on_timer(self) -> None:
        if self.closing:
            self.abort()
        else:
            self.handler.on_timer()

    def write(self, frame: bytes) -> None:
        sent = self._try_write(frame) if self.direct >= 0 else 0
        if sent != len(frame):
            self.queue((frame,), sent)

    def write_ahead(self, frame: bytes) -> None:
        """Sends a control frame at the next frame boundary, ahead of everything queued."""
        outbox = self.outbox
        if outbox is None:
            self.write(frame)
        elif not self.closing:
            outbox.commit((frame,))
            self.table.backlog.budget.set(self, len(outbox))

    def write_committed(self, *pieces: bytes) -> None:
        """Sends them behind everything queued, and lets nothing later pass or discard any of that."""
        if self.outbox is None and len(pieces) == 1:
            self.write(pieces[0])
        elif not self.closing:
            outbox = self.open_outbox()
            outbox.commit((*outbox.frames, *pieces))
            outbox.discard_frames()
            self._count_outbox(outbox)

    def queue(self, frames: Sequence[bytes], sent: Any) -> None:
        """Keeps what is left of `frames` after a write that took only `sent` bytes of them."""
        if self.closing:
            return
        backlog, at = self.table.backlog, 0
        if (outbox := self.outbox) is None:
            while sent >= len(frames[at]):
                sent -= len(frames[at])
                at += 1
            outbox = self.open_outbox()
            outbox.commit((memoryview(frames[at])[sent:],))
            frames = frames[at + 1 :]
        overflowed = False
        for frame in () if outbox.push_all(frames, backlog.max_bytes, backlog.max_frames) else frames:
            if replaces := type(frame) is Latest and outbox.supersede(frame):
                self.handler.on_loss("dropped_events")
            if outbox.has_room(frame, backlog.max_bytes, backlog.max_frames, replaces):
                outbox.push(frame)
            elif isinstance(frame, Droppable):
                self.handler.on_loss("dropped_events")
            else:
                # A long fan-out can keep the loop from a socket that has room by now.
                self._write_queued(outbox)
                if overflowed := not outbox.has_room(frame, backlog.max_bytes, backlog.max_frames):
                    break
                outbox.push(frame)
        if overflowed:
            self.handler.on_overflow("its outbox is full")
        self._count_outbox(outbox)

    def open_outbox(self) -> Outbox:
        if self.outbox is None:
            self.outbox = self.table.backlog.outboxes[self] = Outbox(self.table.scheduler.now)
            self.direct = -1
            self._watch()
        return self.outbox

    def flush(self) -> None:
        if (outbox := self.outbox) is None:
            return
        self._write_queued(outbox)
        self.table.backlog.budget.set(self, len(outbox))
        if not outbox:
            self._drop_outbox()
            self._watch()
            if self.closing:
                self._linger()
            else:
                self._on_drained()

    def _on_drained(self) -> None:
        self.direct = self.fd

    def when_drained(self, callback: Callable[[], None]) -> None:
        if self.outbox is None:
            self.owner.soon(callback)
        elif callback not in self.outbox.waiters:
            self.outbox.waiters.append(callback)

    def check_progress(self, now: float) -> None:
        """Resets a socket that has taken nothing for `write_timeout`."""
        if (outbox := self.outbox) is None:
            return
        # A very slow client takes bytes from the kernel long before the kernel takes more from us.
        in_kernel = _unacknowledged(self.fd)
        if in_kernel < outbox.in_kernel:
            outbox.progress_at = now
        outbox.in_kernel = in_kernel
        if self.events & WRITE:  # It has room, and is only waiting for its turn.
            outbox.progress_at = now
        if now - outbox.progress_at >= self.table.settings.write_timeout:
            if not self.closing:
                self.handler.on_loss("write_timeouts")
            self.abort(reset=True)

    def discard_queued(self) -> None:
        if self.outbox is not None:
            self.outbox.discard_frames()
            self.table.backlog.budget.set(self, len(self.outbox))

    def finish(self) -> None:
        """Sends what is queued, then the end of the stream. Takes nothing more in or out."""
        if not self.closing:
            self._begin_closing()
            self.table.wheel.cancel(self)
            self.set_reading(True)
            if self.outbox is None:
                self._linger()

    def abort(self, *, reset: bool = False) -> None:
        """Closes now. With `reset` the kernel also discards what it has not sent."""
        if self.fd < 0:
            return
        if not self.closing:
            self._begin_closing()
        with suppress(OSError), socket.socket(fileno=self.detach()) as sock:
            if reset:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            # During an upgrade the next worker holds a copy, which would keep the socket open.
            sock.shutdown(socket.SHUT_RDWR)

    def detach(self) -> int:
        """Leaves every table, and gives up the descriptor without closing it."""
        table, fd = self.table, self.fd
        self._drop_outbox()
        table.wheel.cancel(self)
        for budget in table.inboxes:
            if self in budget.sizes:
                budget.set(self, 0)
        if self in table.spare:
            del table.spare[self]
        else:
            table.descriptors.add(self.owner, -1)
        if not self.events & _UNWATCHED:
            # Before any close: epoll would keep a socket that another process shares.
            table.poller.unregister(fd)
        del table.by_fd[fd]
        self.fd = self.direct = -1
        self.closing, self.handler = True, _NO_HANDLER
        return fd

    def _begin_closing(self) -> None:
        self.closing, self.direct = True, -1
        self.owner.soon(self.handler.on_closed)

    def _count_outbox(self, outbox: Outbox) -> None:
        budget = self.table.backlog.budget
        budget.set(self, len(outbox) if outbox is self.outbox else 0)
        if budget.over:
            for stream in budget.victims():
                stream._evict()

    def _evict(self) -> None:
        mostly_head = self.outbox is not None and len(self.outbox) > 2 * self.outbox.size
        if not self.closing:
            self.handler.on_overflow("all outboxes are over their budget, and it is furthest behind")
        if mostly_head:  # A polite close would free little.
            self.abort(reset=True)

    def _linger(self) -> None:
        """Reads on for a moment: closing with unread input would reset, and could lose our last words."""
        sock = socket.socket(fileno=self.fd)
        with suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
        sock.detach()
        self.table.wheel.set(self, self.table.scheduler.now + LINGER_SECONDS)

    def _drop_outbox(self) -> None:
        if (outbox := self.outbox) is not None:
            del self.table.backlog.outboxes[self]
            self.table.backlog.budget.set(self, 0)
            self.outbox = None
            for waiter in outbox.waiters:
                self.owner.soon(waiter)

    def _write_queued(self, outbox: Outbox) -> None:
        for _ in range(_WRITES_A_STEP):
            if not (data := outbox.next_write()):
                return
            if sent := self._try_write(data):
                outbox.advance(sent)
                outbox.progress_at = self.table.scheduler.now
            if sent != len(data):
                return

    def _try_write(self, data: bytes) -> int:
        try:
            return os.write(self.fd, data)
        except OSError:  # If the socket has failed, the poller says so next.
            return 0

    def _watch(self) -> None:
        if not self.events & _UNWATCHED:
            self.table.poller.modify(self.fd, self._wanted_events())

    def _wanted_events(self) -> int:
        return (READ if self.reading else 0) | (0 if self.outbox is None else WRITE)


def _unacknowledged(fd: int) -> int:
    try:
        return int.from_bytes(fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except OSError:
        return 0
