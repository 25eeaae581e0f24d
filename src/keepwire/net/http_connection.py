"""A connection that speaks HTTP: one request at a time, so that answers keep their order."""

from typing import TYPE_CHECKING

from keepwire.net import http
from keepwire.net.connection import Connection
from keepwire.net.http import Chunks, Head, HttpError
from keepwire.net.outbox import WRITE_SIZE

if TYPE_CHECKING:
    from keepwire.net.reactor import Reactor

_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
_SMALL_BODY = 16 * 1024  # Needs no share of the inbox budget, so that large ones cannot crowd it out.


class HttpConnection(Connection):
    """`inbox` holds the raw bytes of every request that has not been handled."""

    __slots__ = ("chunks", "continued", "deadline", "handling", "idle_since", "reserved", "unfinished")

    def __init__(self, reactor: "Reactor", connection_id: int, fd: int, address: str) -> None:
        super().__init__(reactor, connection_id, fd, address)
        self.handling: Head | None = None
        self.unfinished: tuple[Head, str, int] | None = None
        self.chunks: Chunks | None = None
        self.reserved = 0
        self.continued = False
        self.idle_since = reactor.now
        self.deadline = reactor.now + reactor.settings.request_timeout  # 0.0 between requests.
        reactor.wheel.set(self, self.deadline)

    @property
    def busy(self) -> bool:
        return super().busy or self.handling is not None

    def body_limit(self, head: Head, target: str) -> int:
        """Asked before a body is buffered. May raise HttpError."""
        raise NotImplementedError

    def on_request(self, head: Head, target: str, body: bytes) -> None:
        """Must raise HttpError, or see that `answer` or `refuse` is called, now or later."""
        raise NotImplementedError

    def on_refusal(self, error: HttpError) -> None:
        """For counting."""

    def answer(self, response: bytes) -> None:
        head, self.handling = self.handling, None
        if head is None:
            return
        if head.method == "HEAD":
            response = response[: response.index(b"\r\n\r\n") + 4]
        if head.connection:
            response = response.replace(b"\r\n", b"\r\nConnection: %b\r\n" % head.connection, 1)
        self._send(response)
        if head.connection == b"close":
            self._stop()
        elif self.inbox or not self.reading:
            self.reactor.soon(self.resume)

    def refuse(self, error: HttpError) -> None:
        self.on_refusal(error)
        self.answer(error.response())

    def hand_socket_to(self, successor: Connection, response: bytes) -> bytes:
        """Ends HTTP with that response. Returns the input that followed the request."""
        reactor, rest = self.reactor, bytes(self.inbox)
        self.set_reading(True)
        reactor.wheel.cancel(self)
        reactor.add(successor)
        response = reactor.answers.pop(self, b"") + response
        self.fd = self.direct = -1
        self.closing, self.inbox = True, b""
        successor.write(response)
        return rest

    def on_data(self, data: bytes) -> None:
        if not self.inbox:
            self.inbox = data
        elif isinstance(self.inbox, bytearray):
            self.inbox += data
        else:
            self.inbox = bytearray(self.inbox) + data
        self._take_requests()

    def on_eof(self) -> None:
        if not self.reading:  # Only a failed socket is reported while we are not reading.
            self.abort()
        elif self.handling or self.outbox is not None or self in self.reactor.answers:
            self._wait()  # It has said all it will, and still wants its answers.
        else:
            self.abort()

    def on_timer(self) -> None:
        now, settings = self.reactor.now, self.reactor.settings
        if self.handling or self.outbox is not None:
            self.reactor.wheel.set(self, now + settings.request_timeout)
        elif now < (due := self.deadline or self.idle_since + settings.keepalive_timeout):
            self.reactor.wheel.set(self, due)
        elif self.deadline and self.inbox:
            message = f"the request was not finished within {settings.request_timeout:g} s"
            self._fail(HttpError(408, "request_timeout", message))
        else:
            self.abort()

    def on_gone(self) -> None:
        self._forget_unfinished()

    def resume(self) -> None:
        if not self.closing and self.reactor.running:
            self.set_reading(True)
            self._take_requests()

    def _take_requests(self) -> None:
        reactor, answers = self.reactor, self.reactor.answers
        while self.inbox:
            if (
                self.handling
                or self.outbox is not None
                or (self in answers and len(answers[self]) > WRITE_SIZE)
            ):
                self._wait()
                return
            try:
                request = self._next_request()
            except HttpError as error:
                self._fail(error)
                return
            if request is None:
                if self.inbox and not self.deadline:
                    self.deadline = reactor.now + reactor.settings.request_timeout
                    reactor.wheel.set(self, self.deadline)
                return
            self.handling, self.deadline, self.idle_since = request[0], 0.0, reactor.now
            try:
                self.on_request(*request)
            except HttpError as error:
                self.refuse(error)

    def _next_request(self) -> tuple[Head, str, bytes] | None:
        buffer = self.inbox
        if buffer[0] in b"\r\n":  # Some clients end a body with a blank line (RFC 9112, 2.2).
            buffer = self.inbox = buffer.lstrip(b"\r\n")
            if not buffer:
                return None
        parsed = self.unfinished or http.parse_head(buffer)
        if parsed is None:
            return None
        head, target, start = parsed
        end = start + head.length
        if head.chunked or len(buffer) < end:
            if self.unfinished is None:
                self._admit_body(parsed)
            found = self.chunks.read(buffer) if self.chunks else None
            if found is None:
                self._reserve(head.length or len(buffer))
                return None
            body, end = found
        else:
            body = bytes(buffer[start:end])
        if self.unfinished:
            self._forget_unfinished()
        self.inbox = buffer[end:] if end < len(buffer) else b""
        return head, target, body

    def _admit_body(self, parsed: tuple[Head, str, int]) -> None:
        head, target, start = parsed
        limit = self.body_limit(head, target)
        if head.length > limit:
            raise http.too_large(limit)
        self._reserve(head.length)
        self.unfinished = parsed
        self.chunks = Chunks(start, limit) if head.chunked else None
        if not self.continued and head.headers.get(b"expect", b"").lower() == b"100-continue":
            self.continued = True
            self._send(_CONTINUE)

    def _reserve(self, size: int) -> None:
        reactor = self.reactor
        if size > max(_SMALL_BODY, self.reserved):
            others = reactor.inbox_reserved - self.reserved
            if others and others + size > reactor.settings.inbox_budget:
                raise HttpError(503, "inbox_budget", "too many large requests are arriving at once", 1)
            self.reserved, reactor.inbox_reserved = size, others + size

    def _forget_unfinished(self) -> None:
        self.reactor.inbox_reserved -= self.reserved
        self.unfinished, self.chunks, self.reserved, self.continued = None, None, 0, False

    def _wait(self) -> None:
        self.set_reading(False)
        if self.handling:
            return
        if self.outbox is None:
            self.reactor.soon(self.resume)
        else:
            self.outbox.waiters[:] = [self.resume]

    def _send(self, response: bytes) -> None:
        answers = self.reactor.answers
        if not answers:
            self.reactor.wake()
        answers[self] = answers[self] + response if self in answers else response

    def _fail(self, error: HttpError) -> None:
        """Refuses a request whose end we cannot find, or will not wait for."""
        self.on_refusal(error)
        self._send(error.response(closing=True))
        self._stop()

    def _stop(self) -> None:
        self.inbox = b""
        self.set_reading(False)
        self.reactor.soon(self.finish)
