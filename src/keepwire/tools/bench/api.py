"""Signed calls to the HTTP API, over a pool of keep-alive connections."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote

import httptools

from keepwire.protocol.signing import signed_query
from keepwire.tools.bench.target import Target, cause_of

_MAX_WAITING = 100_000
_MAX_BODY = 16 << 20


class Answer(NamedTuple):
    status: int  # 0 if none came; `error` then says why.
    body: bytes
    headers: dict[bytes, bytes]  # Names are in lower case.
    error: str = ""

    @property
    def cause(self) -> str:
        return self.error or f"HTTP {self.status}"

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


class _Call(NamedTuple):
    request: bytes
    done: Callable[[Answer], None]
    deadline: float

    def fail(self, cause: str, detail: str) -> None:
        self.done(Answer(0, detail.encode(), {}, cause))


def request_bytes(
    target: Target, method: str, path: str, body: bytes = b"", headers: str = "", app: Target | None = None
) -> bytes:
    """A signed request for a `path` under /apps/{id}/. Each line of `headers` ends in CRLF.

    `app` is the app that makes the request, if that is not the target's own.
    """
    app = app or target
    path = f"/apps/{app.app_id}/{path}"
    query = signed_query(method, path, body, app.key, app.secret, time.time())
    return (
        f"{method} {target.prefix}{quote(path)}?{query} HTTP/1.1\r\nHost: {target.authority}\r\n"
        f"{headers}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    ).encode() + body


class Api:
    """Every call gets exactly one Answer, within about `timeout`. No call is retried."""

    def __init__(self, target: Target, timeout: float = 10, connections: int = 64) -> None:
        self.target, self._timeout, self._max_connections = target, timeout, connections
        self._waiting: deque[_Call] = deque()
        self._connections: set[_Connection] = set()
        self._idle: list[_Connection] = []
        self._sweeper = asyncio.get_running_loop().call_later(0.25, self._sweep)

    @property
    def connections(self) -> int:
        return len(self._connections)

    @property
    def is_saturated(self) -> bool:
        return bool(self._waiting)

    async def request(self, method: str, path: str, body: bytes = b"") -> Answer:
        """`path` lies under /apps/{id}/, such as "channels"."""
        answer = asyncio.get_running_loop().create_future()
        self.send(method, path, body, lambda result: None if answer.done() else answer.set_result(result))
        return await answer  # type: ignore[no-any-return]

    def send(
        self, method: str, path: str, body: bytes, done: Callable[[Answer], None], app: Target | None = None
    ) -> None:
        self.send_bytes(request_bytes(self.target, method, path, body, app=app), done)

    def send_bytes(self, request: bytes, done: Callable[[Answer], None]) -> None:
        call = _Call(request, done, time.monotonic() + self._timeout)
        if self._idle:
            self._idle.pop().start(call)
        elif len(self._waiting) >= _MAX_WAITING:
            call.fail("timeout", f"{_MAX_WAITING} earlier requests still wait for an answer")
        else:
            self._waiting.append(call)
            self._grow()

    def close(self) -> None:
        self._sweeper.cancel()
        while self._waiting:
            self._waiting.popleft().fail("cancelled", "the load ended")
        for connection in list(self._connections):
            connection.end("cancelled", "the load ended")

    def _grow(self) -> None:
        if self._waiting and len(self._connections) < self._max_connections:
            self._connections.add(_Connection(self, self._waiting.popleft()))

    def _free(self, connection: "_Connection") -> None:
        if self._waiting:
            connection.start(self._waiting.popleft())
        else:
            self._idle.append(connection)

    def _forget(self, connection: "_Connection") -> None:
        self._connections.discard(connection)
        if connection in self._idle:
            self._idle.remove(connection)
        self._grow()

    def _sweep(self) -> None:
        self._sweeper = asyncio.get_running_loop().call_later(0.25, self._sweep)
        now, detail = time.monotonic(), f"no answer within {self._timeout:g} s"
        while self._waiting and self._waiting[0].deadline < now:
            self._waiting.popleft().fail("timeout", detail)
        for connection in list(self._connections):
            if connection.call and connection.call.deadline < now:
                connection.end("timeout", detail)


class _Connection(asyncio.Protocol):
    """One connection, with one call at a time."""

    def __init__(self, api: Api, call: _Call) -> None:
        self.call: _Call | None = call
        self._api = api
        self._transport: Any = None
        self._parser: Any = httptools.HttpResponseParser(self)
        self._headers: dict[bytes, bytes] = {}
        self._body = b""
        self._opening = asyncio.create_task(self._open())

    async def _open(self) -> None:
        try:
            await self._api.target.connect(self)
        except OSError as error:
            self.end(cause_of(error), str(error))

    def start(self, call: _Call) -> None:
        self.call = call
        if self._transport.is_closing():
            self.end("connection lost", "the server closed the connection without an answer")
        else:
            self._transport.write(call.request)

    def end(self, cause: str, detail: str) -> None:
        call, self.call = self.call, None
        if self._transport:
            self._transport.abort()
        else:
            self._opening.cancel()
        self._api._forget(self)
        if call:
            call.fail(cause, detail)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        if self.call:
            self.start(self.call)

    def connection_lost(self, error: Exception | None) -> None:
        if self._headers and not self._headers.keys() & {b"content-length", b"transfer-encoding"}:
            self.on_message_complete()  # A body without a length ends with the connection.
        self.end("connection lost", str(error or "the server closed the connection without an answer"))

    def eof_received(self) -> None:
        if not self.call:
            self.end("", "")

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.end("not HTTP", repr(data[:100]))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        if len(self._body) < _MAX_BODY:
            self._body += body

    def on_message_complete(self) -> None:
        call, answer = self.call, Answer(self._parser.get_status_code(), self._body, self._headers)
        self.call, self._headers, self._body = None, {}, b""
        if call and self._parser.should_keep_alive():
            self._api._free(self)
        else:
            self.end("", "")
        if call:
            call.done(answer)
