"""A bare descriptor, and the rules for writing to it and closing it.

Nothing here calls back into the layers above while they may be walking a table: `on_gone` runs at the
end of the turn.
"""

import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from keepwire.net.outbox import Droppable, Latest, Outbox
from keepwire.net.poller import READ, WRITE

if TYPE_CHECKING:
    from keepwire.net.reactor import Reactor

LINGER_SECONDS = 2.0
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Connection:
    __slots__ = ("address", "closing", "direct", "due", "fd", "id", "inbox", "outbox", "reactor", "reading")
    read_size = 64 * 1024

    def __init__(self, reactor: "Reactor", connection_id: int, fd: int, address: str) -> None:
        self.reactor = reactor
        self.id = connection_id  # Never reused, unlike `fd`.
        self.fd = fd  # Negative once closed.
        self.direct = fd  # `fd` while anyone may write straight to it, else negative.
        self.address = address
        self.inbox: bytes | bytearray = b""
        self.outbox: Outbox | None = None
        self.reading = True
        self.closing = False
        self.due = 0

    @property
    def busy(self) -> bool:
        """Whether it has input that it has not finished with, or has stopped reading."""
        return bool(self.inbox) or not self.reading

    def on_data(self, data: bytes) -> None:
        raise NotImplementedError

    def on_eof(self) -> None:
        self.abort()

    def on_timer(self) -> None:
        self.abort()

    def on_overflow(self, cause: str) -> None:
        """The outbox is full. Must close the connection."""
        self.abort(reset=True)

    def on_loss(self, counter: str) -> None:
        self.reactor.counters[counter] += 1

    def on_gone(self) -> None:
        """Called once, after the connection began to close."""

    def resume(self) -> None:
        """Handles input that had to wait."""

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
            outbox.head += frame
            self.reactor.backlog.size += len(frame)

    def queue(self, frames: Sequence[bytes], sent: int) -> None:
        """Keeps what is left of `frames` after a write that took only `sent` bytes of them."""
        if self.closing:
            return
        backlog, at = self.reactor.backlog, 0
        if (outbox := self.outbox) is None:
            while sent >= len(frames[at]):
                sent -= len(frames[at])
                at += 1
            outbox = self.open_outbox(Outbox(frames[at][sent:], self.reactor.now))
            at += 1
        before = len(outbox)
        overflowed = False
        for frame in frames[at:]:
            if replaces := type(frame) is Latest and outbox.supersede(frame):
                self.on_loss("dropped_events")
            if outbox.has_room(frame, backlog.max_bytes, backlog.max_frames, replaces):
                outbox.push(frame)
            elif isinstance(frame, Droppable):
                self.on_loss("dropped_events")
            else:
                # A long fan-out can keep the loop from a socket that has room by now.
                self._write_queued(outbox)
                if overflowed := not outbox.has_room(frame, backlog.max_bytes, backlog.max_frames):
                    break
                outbox.push(frame)
        backlog.size += len(outbox) - before
        if overflowed:
            self.on_overflow("its outbox is full")
        backlog.enforce_budget()

    def open_outbox(self, outbox: Outbox) -> Outbox:
        self.outbox, self.direct = outbox, -1
        self.reactor.backlog.add(self, outbox)
        self._watch()
        return outbox

    def flush(self) -> None:
        if (outbox := self.outbox) is None:
            return
        before = len(outbox)
        self._write_queued(outbox)
        self.reactor.backlog.size += len(outbox) - before
        if not outbox:
            self._drop_outbox(outbox)
            self._watch()
            if self.closing:
                self._linger()
            else:
                self.direct = self.fd

    def set_reading(self, reading: bool) -> None:
        if reading != self.reading and self.fd >= 0:
            self.reading = reading
            self._watch()

    def discard_queued(self) -> None:
        if self.outbox is not None:
            self.reactor.backlog.size -= self.outbox.size
            self.outbox.discard_frames()

    def finish(self) -> None:
        """Sends what is queued, then the end of the stream. Takes nothing more in or out."""
        if not self.closing:
            self._begin_closing()
            self.reactor.wheel.cancel(self)
            self.set_reading(True)
            if self.outbox is None:
                self._linger()

    def abort(self, *, reset: bool = False) -> None:
        """Closes now. With `reset` the kernel also discards what it has not sent."""
        if self.fd < 0:
            return
        if not self.closing:
            self._begin_closing()
        if self.outbox is not None:
            self._drop_outbox(self.outbox)
        self.reactor.forget(self)
        with suppress(OSError), socket.socket(fileno=self.fd) as sock:
            if reset:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            # During an upgrade the next worker holds a copy, which would keep the socket open.
            sock.shutdown(socket.SHUT_RDWR)
        self.fd = -1

    def _begin_closing(self) -> None:
        self.closing, self.direct, self.inbox = True, -1, b""
        self.reactor.soon(self.on_gone)

    def _linger(self) -> None:
        """Reads on for a moment: closing with unread input would reset, and could lose our last words."""
        sock = socket.socket(fileno=self.fd)
        with suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
        sock.detach()
        self.reactor.wheel.set(self, self.reactor.now + LINGER_SECONDS)

    def _drop_outbox(self, outbox: Outbox) -> None:
        self.reactor.backlog.remove(self, outbox)
        self.outbox = None
        for waiter in outbox.waiters:
            self.reactor.soon(waiter)

    def _write_queued(self, outbox: Outbox) -> None:
        while outbox:
            data = outbox.next_write()
            if sent := self._try_write(data):
                outbox.advance(sent)
                outbox.progress_at = self.reactor.now
            if sent != len(data):
                return

    def _try_write(self, data: bytes) -> int:
        try:
            return os.write(self.fd, data)
        except OSError:  # If the socket has failed, the poller says so next.
            return 0

    def _watch(self) -> None:
        mask = (READ if self.reading else 0) | (0 if self.outbox is None else WRITE)
        self.reactor.poller.modify(self.fd, mask)
