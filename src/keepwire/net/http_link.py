"""A stream that speaks HTTP: one request at a time, so that answers keep their order."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from keepwire.net import http
from keepwire.net.http import Chunks, HttpError, Request
from keepwire.net.outbox import WRITE_SIZE
from keepwire.net.records import HttpRecord
from keepwire.net.share import Share
from keepwire.net.stream import Handler, Stream

_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
_UNCOUNTED = 2048  # A request this small costs about as much as its connection does anyway.


class Switch(Struct, gc=False):
    """An answer that ends HTTP on its stream."""

    take_over: Callable[[Stream, bytes], None]  # Gets the stream, and the input that followed the request.


Answer = bytes | list[bytes] | HttpError | Switch  # A list is a head, and then a large body in pieces.


class Router(Protocol):
    @property
    def take_usual(self) -> Callable[["HttpLink", bytes], bool]:
        """Is offered raw input first. To take it, it calls the link's `begin` or `wait_for_body`."""

    def body_limit(self, request: Request) -> int:
        """Asked before a body is buffered. May raise HttpError."""

    def route(self, request: Request, respond: Callable[[Answer], None]) -> None:
        """Must raise HttpError, or see that `respond` is called once, now or later."""

    def count_refusal(self, error: HttpError, request: Request | None, peer: str) -> None: ...


class _Unfinished(NamedTuple):
    """A request whose body is still arriving."""

    request: Request
    body_at: int
    chunks: Chunks | None


class HttpLink(Handler):
    """`inbox` holds the raw bytes of every request that has not been handled."""

    __slots__ = ("continued", "deadline", "handling", "home", "idle_since", "inbox", "router", "unfinished")
    activity = attrgetter("handler.idle_since", "handler.inbox", "reading", "due", "direct")

    def __init__(self, stream: Stream, router: Router) -> None:
        super().__init__(stream)
        self.router = router
        self.home = stream.table.scheduler.share_of_address(stream.address)
        self.inbox: bytes | bytearray = b""
        self.handling: Request | None = None
        self.unfinished: _Unfinished | None = None
        self.continued = False
        self.idle_since = stream.table.scheduler.now
        self.deadline = 0.0  # For the request that is arriving. 0.0 between requests.

    @classmethod
    def accept(cls, router: Router, stream: Stream) -> None:
        cls(stream, router).deadline = stream.table.scheduler.now + stream.table.settings.request_timeout

    @property
    def busy(self) -> bool:
        return bool(self.inbox) or self.handling is not None

    def snapshot(self) -> dict[str, Any]:
        return {
            "inbox": bytes(self.inbox),
            "continued": self.continued,
            "deadline": self.deadline,
            "idle_since": self.idle_since,
        }

    def restore(self, record: HttpRecord) -> None:
        self.inbox = record.inbox
        self.continued, self.deadline, self.idle_since = record.continued, record.deadline, record.idle_since
        self.stream.table.unfinished_requests.set(self.stream, self._unfinished_size)

    def claim(self, owner: Share) -> bool:
        stream, earlier = self.stream, self.stream.owner
        # Not read in the owner's share, since a proxy may send another tenant's request next.
        stream.table.scheduler.payer, stream.share = owner, self.home
        if owner is earlier and stream not in stream.table.spare:
            return True
        if stream in earlier.fanout.replies:
            earlier.fanout.flush()  # Or this request's answer might leave before that one.
        return stream.set_owner(owner)

    def on_data(self, data: bytes) -> None:
        stream = self.stream
        is_free = stream.direct >= 0 and not self.handling
        if self.inbox:
            self._add_to_inbox(data, is_free)
        elif is_free and self.router.take_usual(self, data):
            pass
        elif is_free and (request := http.parse_usual(data, stream.address, self)):
            self._handle(request)
            if self.handling:
                self._count_input()
        else:
            self.inbox = data
            self._take_requests()

    def _add_to_inbox(self, data: bytes, is_free: bool) -> None:
        """A request that comes in just two pieces is offered once more. After that it is a `bytearray`."""
        if isinstance(inbox := self.inbox, bytearray):
            inbox += data
        elif is_free and not self.unfinished and self.router.take_usual(self, inbox + data):
            return
        else:
            self.inbox = bytearray(inbox) + data
        self._take_requests()

    def begin(self, request: Request, owner: Share) -> None:
        """For a request that is all of the input. The caller must see that `respond` is called."""
        self.claim(owner)
        self.handling, self.deadline, self.idle_since = request, 0.0, self.stream.table.scheduler.now
        self.inbox = b""
        if len(request.body) > _UNCOUNTED:
            self._count_input()

    def wait_for_body(self, owner: Share, data: bytes) -> bool:
        """Keeps the start of a request, to offer it again with what comes next. It does so only once."""
        if self.inbox:
            return False
        self.claim(owner)
        self.inbox = data
        if not self.deadline:
            self._set_deadline()
        if len(data) > _UNCOUNTED:
            self._count_input()
        return True

    def on_eof(self) -> None:
        stream = self.stream
        if not stream.reading:  # Only a failed socket is reported while we are not reading.
            stream.abort()
        elif self.handling or stream.outbox is not None or stream in stream.owner.fanout.replies:
            self._wait()  # It has said all it will, and still wants its answers.
        else:
            stream.abort()

    def on_timer(self) -> None:
        stream = self.stream
        now, settings = stream.table.scheduler.now, stream.table.settings
        if self.handling or stream.outbox is not None:
            stream.set_timer(now + settings.request_timeout)
        elif now < (due := self.deadline or self.idle_since + settings.keepalive_timeout):
            stream.set_timer(due)
        elif self.deadline and self.inbox:
            message = f"the request was not finished within {settings.request_timeout:g} s"
            self._fail(HttpError(408, "request_timeout", message))
        else:
            stream.abort()

    def on_inbox_full(self) -> None:
        if self.handling:  # It may have taken effect, so a refusal could be untrue.
            self.on_loss("inbox_disconnects")
            self.stream.abort()
        else:
            self._fail(HttpError(503, "inbox_budget", "too many large requests are arriving at once", 1))

    def on_expiry(self) -> None:
        if not self.handling:  # Otherwise its answer brings us here again.
            self._stop()

    def on_closed(self) -> None:
        self.inbox, self.unfinished, self.handling = b"", None, None

    def resume(self) -> None:
        stream = self.stream
        if stream.handler is self and not stream.closing and stream.table.scheduler.running:
            stream.set_reading(True)
            self._take_requests()

    def respond(self, answer: Answer) -> None:
        request, self.handling = self.handling, None
        if request is None:
            return
        stream = self.stream
        if type(answer) is bytes and request.head.plain and not stream.closing:
            stream.owner.fanout.reply(stream, answer)
        elif isinstance(answer, Switch):
            self._switch(answer)
            return
        elif not self._respond_otherwise(request, answer):
            return
        if not stream.reading:
            stream.share.soon(self.resume)
        if stream in stream.table.unfinished_requests.sizes:
            self._count_input()

    def _respond_otherwise(self, request: Request, answer: bytes | list[bytes] | HttpError) -> bool:
        """Returns whether the stream goes on with HTTP."""
        if isinstance(answer, HttpError):
            self.router.count_refusal(answer, request, request.peer)
            answer = answer.response()
        stream, head = self.stream, request.head
        if stream.closing:
            return False
        body = None
        if isinstance(answer, list):
            answer, *body = answer if sum(map(len, answer)) > WRITE_SIZE else (b"".join(answer),)
        if head.method == "HEAD":
            answer = answer[: answer.index(b"\r\n\r\n") + 4]
        if head.connection:
            answer = answer.replace(b"\r\n", b"\r\nConnection: %b\r\n" % head.connection, 1)
        stream.owner.fanout.reply(stream, answer)
        if body:
            stream.owner.fanout.flush()
            stream.write_committed(*body)
        if head.connection == b"close":
            self._stop()
        return head.connection != b"close"

    def _switch(self, switch: Switch) -> None:
        stream, rest, self.inbox = self.stream, bytes(self.inbox), b""
        if stream.closing:
            return
        stream.set_reading(True)
        if stream in stream.table.unfinished_requests.sizes:
            self._count_input()
        if stream in stream.owner.fanout.replies:
            stream.owner.fanout.flush()
        switch.take_over(stream, rest)

    def _take_requests(self) -> None:
        stream, scheduler = self.stream, self.stream.table.scheduler
        while self.inbox and not stream.closing:
            unsent = stream.owner.fanout.replies.get(stream, b"")
            if self.handling or stream.outbox is not None or len(unsent) > WRITE_SIZE:
                self._wait()
                break
            try:
                request = self._next_request()
            except HttpError as error:
                self._fail(error)
                break
            if request is None:
                if self.inbox and not self.deadline:
                    self._set_deadline()
                break
            self._handle(request)
            if self.inbox and not self.handling and scheduler.step_is_over:
                if stream.share is self.home:  # Or its backlog would keep others at that address unread.
                    stream.share = stream.owner
                stream.interrupt()
                break
        if self.inbox or self.handling or stream in stream.table.unfinished_requests.sizes:
            self._count_input()

    def _handle(self, request: Request) -> None:
        scheduler = self.stream.table.scheduler
        self.handling, self.deadline, self.idle_since = request, 0.0, scheduler.now
        self.stream.share = scheduler.strangers  # Unless the request is claimed.
        try:
            self.router.route(request, self.respond)
        except HttpError as error:
            self.respond(error)

    def _next_request(self) -> Request | None:
        buffer = self.inbox
        if buffer[0] in b"\r\n":  # Some clients end a body with a blank line (RFC 9112, 2.2).
            buffer = self.inbox = buffer.lstrip(b"\r\n")
            if not buffer:
                return None
        if self.unfinished:
            request, start, _ = self.unfinished
        elif parsed := http.parse_head(buffer):
            head, target, start = parsed
            request = Request(head, target, self.stream.address, self)
        else:
            return None
        end = start + request.head.length
        if request.head.chunked or len(buffer) < end:
            chunks = (self.unfinished or self._admit_body(request, start)).chunks
            if (found := chunks.read(buffer) if chunks else None) is None:
                return None
            request.body, end = found
        else:
            request.body = (
                buffer[start:end] if type(buffer) is bytes else bytes(memoryview(buffer)[start:end])
            )
        if self.unfinished:
            self.unfinished, self.continued = None, False
        self.inbox = buffer[end:] if end < len(buffer) else b""
        return request

    def _admit_body(self, request: Request, start: int) -> _Unfinished:
        head = request.head
        self.unfinished = _Unfinished(request, start, None)  # Now, so that a refusal finds its owner.
        limit = self.router.body_limit(request)
        if head.length > limit:
            raise http.too_large(limit)
        if request.owner:
            self.stream.share = self.stream.owner
        if head.chunked:
            self.unfinished = _Unfinished(request, start, Chunks(start, limit))
        if not self.continued and head.headers.get(b"expect", b"").lower() == b"100-continue":
            self.continued = True
            self.stream.owner.fanout.reply(self.stream, _CONTINUE)
        return self.unfinished

    @property
    def _unfinished_size(self) -> int:
        size = len(self.inbox)
        if self.handling:
            size += len(self.handling.body) + self.handling.head.memory
        elif self.unfinished:
            request, _, chunks = self.unfinished
            size += request.head.memory + (chunks.memory if chunks else 0)
        return size if size > _UNCOUNTED else 0

    def _count_input(self) -> None:
        self.stream.hold(self.stream.table.unfinished_requests, self._unfinished_size)

    def _set_deadline(self) -> None:
        table = self.stream.table
        self.deadline = table.scheduler.now + table.settings.request_timeout
        self.stream.set_timer(self.deadline)

    def _wait(self) -> None:
        self.stream.set_reading(False)
        if not self.handling:
            self.stream.when_drained(self.resume)

    def _fail(self, error: HttpError) -> None:
        """Refuses a request whose end we cannot find, or will not wait for."""
        stream = self.stream
        self.router.count_refusal(error, self.unfinished.request if self.unfinished else None, stream.address)
        stream.owner.fanout.reply(stream, error.response(closing=True))
        self._stop()

    def _stop(self) -> None:
        self.inbox = b""
        self.stream.set_reading(False)
        self.stream.owner.soon(self.stream.finish)
