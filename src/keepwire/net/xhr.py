"""pusher-js's fallbacks over HTTP, xhr_streaming and xhr_polling, which are a dialect of SockJS.

Their session outlives its requests, so its stream is a `Mailbox`: an outbox with no socket behind it. A
request that waits for messages is a `Collector`, which carries them off as lines: `o` to open, `h` for a
heartbeat, `a["MESSAGE"]`, and `c[CODE,"REASON"]` to close.

The client acknowledges nothing. So whenever a line may not have arrived, the session ends, and the client
knows that it has to recover.
"""

import socket
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Self

from msgspec import json

from keepwire.net.http import Head
from keepwire.net.http_link import HttpLink, Router
from keepwire.net.outbox import Outbox
from keepwire.net.poller import WRITE
from keepwire.net.records import CollectorRecord, MailboxRecord
from keepwire.net.stream import Handler, Stream, StreamTable
from keepwire.net.stream_link import Opened, StreamLink

HEADERS = {"Access-Control-Allow-Origin": "*", "Cache-Control": "no-store, no-transform"}
CONTENT_TYPE = "application/javascript; charset=utf-8"
_HEAD = "HTTP/1.1 200 OK\r\n{}".format(
    "".join(f"{name}: {value}\r\n" for name, value in HEADERS.items())
    + f"Content-Type: {CONTENT_TYPE}\r\nX-Content-Type-Options: nosniff\r\nX-Accel-Buffering: no\r\n"
).encode()
# A streaming client drops its request at the first line that ends past this length, and whatever followed.
_STREAM_LENGTH = 256 * 1024
# Deleting these from UTF-8 leaves a byte for each character, or for each that JavaScript counts twice.
_CONTINUING, _NOT_ASTRAL = bytes(range(0x80, 0xC0)), bytes(range(0xF0))
_REMEMBERED_REQUESTS = 8


def goodbye(code: int, reason: str) -> bytes:
    return b"c%b\n" % json.encode((code, reason))


def rejection(code: int, reason: str, last_message: bytes) -> bytes:
    return b"o\na%b\n%b" % (json.encode([last_message.decode()]), goodbye(code, reason))


class Mailbox(Stream):
    """Its outbox has messages as lines of JSON, shared with other mailboxes, and SockJS's other lines.

    Its descriptor is a socket that leads nowhere and always has room. With that it is counted, polled and
    moved like any other stream.
    """

    __slots__ = ("collector", "key", "mid_line", "recent", "server")

    def __init__(self, table: StreamTable, stream_id: int, fd: int, address: str) -> None:
        super().__init__(table, stream_id, fd, address)
        self.direct = -1
        self.key = b""
        self.server = 0  # The number in its path, which says whose it is among several workers.
        self.collector: Collector | None = None
        self.mid_line = False  # Whether a part of a long message has been taken.
        self.recent: tuple[str, ...] = ()  # The last requests' own marks.

    @classmethod
    def open(cls, request: Stream, address: str, key: bytes, server: int, opened: Opened) -> Self:
        """Raises OSError."""
        table = request.table
        mailbox = table.open(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).detach(), address, cls)
        assert isinstance(mailbox, cls)
        mailbox.restore(MailboxRecord(mailbox.id, key, server, False, ()))
        link = XhrLink(mailbox)
        link.move_to(request.owner.name)
        link.receiver, greeting = opened(link)
        mailbox.write_committed(b"o\n", _as_line(greeting))
        return mailbox

    def record(self) -> MailboxRecord:
        return MailboxRecord(self.id, self.key, self.server, self.mid_line, self.recent)

    def restore(self, record: MailboxRecord) -> None:
        self.key, self.server, self.mid_line, self.recent = (
            record.key,
            record.server,
            record.mid_line,
            record.recent,
        )
        self.table.by_key[self.key] = self

    def hear(self, mark: str) -> bool:
        """Notes a request. Returns whether it is new: a browser repeats one whose connection was dead."""
        if isinstance(link := self.handler, XhrLink):
            link.heard_at = self.table.scheduler.now
        if mark and mark in self.recent:
            return False
        self.recent = (mark, *self.recent[: _REMEMBERED_REQUESTS - 1])
        return True

    def attach(self, collector: "Collector | None") -> None:
        self.collector = collector
        if collector:
            collector.mailbox = self
        self._watch()

    def check_progress(self, now: float) -> None:
        if self.outbox is not None and self.collector and self.collector.stream.outbox is not None:
            self.outbox.progress_at = now  # That stream has its own timeout.
        super().check_progress(now)

    def abort(self, *, reset: bool = False) -> None:
        if collector := self.collector:
            collector.leave()
            collector.stream.abort(reset=True) if reset or self.mid_line else collector.end()
        super().abort()

    def detach(self) -> int:
        if self.table.by_key.get(self.key) is self:
            del self.table.by_key[self.key]
        return super().detach()

    def _write_queued(self, outbox: Outbox) -> None:
        if not ((collector := self.collector) and collector.has_room):
            return
        waiting, pieces = outbox.next_write(), []
        for line in (waiting[: waiting.rfind(b"\n") + 1] or waiting).splitlines(keepends=True):
            outbox.advance(len(line))
            pieces.append(self._as_sockjs(line))
            collector.count(pieces[-1])
            if collector.is_full and not self.mid_line:
                break
        outbox.progress_at = self.table.scheduler.now
        collector.carry(b"".join(pieces), self.mid_line)
        if self.fd < 0:  # Making room for that has closed it.
            outbox.advance(len(outbox))

    def _as_sockjs(self, line: bytes) -> bytes:
        if not (self.mid_line or line.startswith(b"{")):
            return line
        start, self.mid_line = b"" if self.mid_line else b'a["', not line.endswith(b"\n")
        return start + line.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b'"]\n')

    def _on_drained(self) -> None:
        """Nobody may write straight to it."""

    def _linger(self) -> None:
        self.abort()

    def _watch(self) -> None:
        if self.fd >= 0:
            super()._watch()

    def _wanted_events(self) -> int:
        return WRITE if self.outbox is not None and self.collector and self.collector.has_room else 0


class Collector(Handler):
    """The answer to a poll ends with the first lines that it gets. A streaming one is ended by its client."""

    __slots__ = ("chunked", "length", "mailbox", "router", "streaming")
    activity = attrgetter("handler.length", "handler.mailbox", "due", "direct")

    def __init__(self, stream: Stream, router: Router, *, streaming: bool, chunked: bool) -> None:
        super().__init__(stream)
        self.router, self.streaming, self.chunked = router, streaming, chunked
        self.mailbox: Mailbox | None = None
        self.length = 0  # Of the answer so far, as JavaScript counts.

    @classmethod
    def begin(cls, stream: Stream, router: Router, head: Head, *, streaming: bool) -> Self:
        collector = cls(stream, router, streaming=streaming, chunked=head.plain)
        framing = b"Transfer-Encoding: chunked" if head.plain else b"Connection: close"
        stream.write_committed(b"%b%b\r\n\r\n" % (_HEAD, framing))
        return collector

    def snapshot(self) -> dict[str, Any]:
        key = self.mailbox.key if self.mailbox else None
        return {
            "inbox": b"",
            "key": key,
            "streaming": self.streaming,
            "chunked": self.chunked,
            "length": self.length,
        }

    @classmethod
    def restore(cls, stream: Stream, router: Router, record: CollectorRecord) -> Self:
        collector = cls(stream, router, streaming=record.streaming, chunked=record.chunked)
        collector.length = record.length
        return collector

    @property
    def has_room(self) -> bool:
        return self.stream.outbox is None and not self.stream.closing

    @property
    def is_full(self) -> bool:
        return self.streaming and self.length > _STREAM_LENGTH

    def count(self, text: bytes) -> None:
        if text.isascii():
            self.length += len(text)
        else:
            self.length += len(text.translate(None, _CONTINUING)) + len(text.translate(None, _NOT_ASTRAL))

    def carry(self, text: bytes, mid_line: bool) -> None:
        stream = self.stream
        if not mid_line and (self.is_full or not self.streaming):
            self.leave()
        if self.mailbox is None and not self.streaming:
            self.end(text)
            return
        stream.write_committed(self._framed(text))
        if self.mailbox is None:
            stream.set_timer(stream.table.scheduler.now + stream.table.settings.request_timeout)
        else:
            self.resume()

    def resume(self) -> None:
        """Has the mailbox go on, as soon as the stream has room."""
        if self.mailbox:
            self.mailbox.attach(self)
            if self.stream.outbox is not None:
                self.stream.when_drained(self.resume)

    def leave(self) -> None:
        if mailbox := self.mailbox:
            self.mailbox = None
            mailbox.attach(None)

    def end(self, text: bytes = b"") -> None:
        stream = self.stream
        if stream.closing:
            return
        stream.write_committed(self._framed(text) + (b"0\r\n\r\n" if self.chunked else b""))
        if self.chunked and not stream.closing:
            HttpLink(stream, self.router).on_timer()
        else:
            stream.finish()

    def on_data(self, data: bytes) -> None:
        self.stream.abort()  # No browser sends a request behind one that waits.

    def on_timer(self) -> None:
        if self.mailbox is None:
            self.stream.abort()

    def on_closed(self) -> None:
        if mailbox := self.mailbox:
            self.leave()
            mailbox.abort()

    def _framed(self, text: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(text), text) if self.chunked and text else text


def _as_line(message: bytes) -> bytes:
    return message + b"\n"


class XhrLink(StreamLink):
    __slots__ = ()
    encoding = staticmethod(_as_line)

    def take(self, messages: Sequence[bytes]) -> None:
        for message in messages:
            if self.closing:
                return
            if len(message) > self.stream.table.settings.max_message_size:
                self._fail(1009, "message_too_large", "the message is larger than max_message_size")
            else:
                self.receiver.on_message(message, True)

    def send_pieces(self, pieces: Sequence[bytes]) -> None:
        self.stream.owner.fanout.send_pieces(self.stream, (*pieces, b"\n"))

    def send_ahead(self, message: bytes) -> None:
        """In order: between polls even a prompt client has a queue, and any message shows that we live."""
        self.send(message)

    def ping(self) -> None:
        self.stream.write_ahead(b"h\n")

    @staticmethod
    def _goodbye(code: int, reason: str, last_message: bytes) -> bytes:
        return (last_message and _as_line(last_message)) + goodbye(code, reason)
