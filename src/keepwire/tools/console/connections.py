"""Bounds on what a connection to the dashboard can hold, which uvicorn leaves to a proxy.

A connection is either being served, or waits for its client: to send a request, or to read an answer. Those
that wait have a deadline, and the one that has waited longest gives way when there are too many.
"""

import asyncio
import socket
from collections import Counter, deque
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from keepwire.tools.console.port import BUFFER, MAX_CONNECTIONS, MAX_HEAD, MAX_HEADERS, PATIENCE

MAX_PIPELINED = 32
_PIECE = 2048  # Limits are checked after each of these, since a read may hold thousands of requests.
_HEAD_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
)


class Connections:
    """All that one server has. `refusals` counts those that it closes, by cause."""

    def __init__(self, refusals: Counter[str]) -> None:
        self.refusals = refusals
        self.open: set[Connection] = set()
        self.waiting: dict[Connection, asyncio.TimerHandle] = {}  # The longest first.

    def add(self, connection: "Connection") -> None:
        self.open.add(connection)
        if len(self.open) > MAX_CONNECTIONS:
            next(iter(self.waiting)).drop("max_connections")

    def stop_waiting(self, connection: "Connection") -> None:
        if timer := self.waiting.pop(connection, None):
            timer.cancel()

    def remove(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.stop_waiting(connection)


class Connection(HttpToolsProtocol):
    def __init__(self, pool: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._pool = pool
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._head_size = (
            0  # Within a body, since its last byte: a chunked one may end in headers of its own.
        )
        self._is_half_sent = False
        self._unsent = 0  # Bytes that the client had yet to read when the wait began.

    def drop(self, cause: str | None) -> None:
        if cause:
            self._pool.refusals[cause] += 1
        self._pool.remove(self)
        self._abandon_requests()
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER)
        self._begin_wait()
        self._pool.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon_requests()
        super().connection_lost(exc)
        self._pool.remove(self)

    def data_received(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE):
            if self.transport.is_closing():
                return
            piece = data[start : start + _PIECE]
            self._head_size += len(piece)
            self._parse(piece)
            if self._head_size > MAX_HEAD or len(self.headers or ()) > MAX_HEADERS:
                if not self._unanswered:
                    self.transport.write(_HEAD_TOO_LARGE)
                self.drop("head_too_large")
            elif len(self._unanswered) > MAX_PIPELINED:
                self.drop("pipelining")

    def _parse(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                return self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
                if self._offers_upgrade():  # The parser has passed over its body, so it starts again.
                    data = self._head_without_upgrade() + data
                    self.parser = httptools.HttpRequestParser(self)
        return None

    def _offers_upgrade(self) -> bool:
        """As Java's client does with every request, for HTTP/2. A server may ignore that (RFC 9110, 7.8)."""
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _head_without_upgrade(self) -> bytes:
        start = b"%b %b HTTP/%b" % (
            self.parser.get_method(),
            self.url,
            self.parser.get_http_version().encode(),
        )
        lines = (b"%b: %b" % header for header in self.headers if header[0] != b"upgrade")
        return b"\r\n".join([start, *lines, b"", b""])

    def send_400_response(self, msg: str) -> None:
        self._pool.refusals["bad_http"] += 1
        super().send_400_response(msg)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_half_sent = True
        if not self._unanswered:
            self._begin_wait()

    def on_headers_complete(self) -> None:
        if self._offers_upgrade():
            return
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._head_size = 0

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_size = 0

    def on_message_complete(self) -> None:
        if self._offers_upgrade():
            return
        super().on_message_complete()
        self._head_size, self._is_half_sent = 0, False
        self._update_wait()

    def on_response_complete(self) -> None:
        if self._unanswered:
            self._unanswered.popleft().body = bytearray()  # What the route did not read.
        super().on_response_complete()
        self._update_wait()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_wait()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_wait()

    def _update_wait(self) -> None:
        if self._unanswered and not self._unanswered[0].more_body and not self.flow.write_paused:
            self._pool.stop_waiting(self)
        elif self in self._pool.open and self not in self._pool.waiting:
            self._begin_wait()

    def _begin_wait(self) -> None:
        self._pool.stop_waiting(self)
        self._unsent = self.transport.get_write_buffer_size()
        self._pool.waiting[self] = self.loop.call_later(PATIENCE, self._time_is_up)

    def _time_is_up(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent < self._unsent:  # It reads, if slowly.
            self._begin_wait()
        else:
            is_idle = not (self._unanswered or unsent or self._is_half_sent)
            self.drop(None if is_idle else "timeout")

    def _abandon_requests(self) -> None:
        """uvicorn tells only the last of the requests that were pipelined."""
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
