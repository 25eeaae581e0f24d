"""HTTP/1.1 messages, as pure functions.

httptools parses a request's head. Its state cannot be saved, so it only ever sees a whole head, and
bodies are framed here, from raw bytes that can move to another process at any point.
"""

import math
import re
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Protocol, Self

import httptools
from msgspec import Struct

from keepwire.net.share import Share
from keepwire.speedups import parse_get

MAX_HEAD = 16 * 1024
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,8})(?:[ \t]*;[^\r\n]{0,200})?")
_MAX_CHUNKS = 16_384
_ENTRY_MEMORY = 128  # For a header, or a chunk's place.
# Parsing headers is a fifth of a publish's cost, and a back end sends the same few blocks again and again.
_KNOWN_HEADS, _KNOWN_HEAD_SIZE, _KNOWN_HEAD_LINES = 1024, 1024, 24
known_heads: dict[bytes, "Head"] = {}  # By what follows the target, up to the empty line.
_FRAMING = frozenset((b"content-length", b"transfer-encoding"))
_OPTIONS = frozenset(
    (b"expect", b"upgrade", b"idempotency-key", b"x-idempotency-key")
)  # Each changes the answer.
_USUAL_START = re.compile(rb"POST (/[!-~]{0,1024}+) ")


def response(
    body: bytes, status: int = 200, content_type: str = "application/json", headers: Mapping[str, object] = {}
) -> bytes:
    return response_head(len(body), status, content_type, headers) + body


def response_head(
    length: int, status: int = 200, content_type: str = "application/json", headers: Mapping[str, object] = {}
) -> bytes:
    extra = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    start = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: {content_type}\r\n"
    return f"{start}Content-Length: {length}\r\n{extra}\r\n".encode()


class HttpError(Exception):
    """`cause` is the name under which the refusal is counted."""

    def __init__(
        self,
        status: int,
        cause: str,
        message: str,
        retry_after: float | None = None,
        headers: Mapping[str, object] = {},
    ) -> None:
        super().__init__(message)
        self.status = status
        self.cause = cause
        self.retry_after = retry_after
        self._headers = {"X-Keepwire-Cause": cause, "X-Content-Type-Options": "nosniff", **headers}
        if retry_after is not None:
            self._headers["Retry-After"] = max(1, math.ceil(retry_after))

    def response(self, *, closing: bool = False) -> bytes:
        headers = self._headers | ({"Connection": "close"} if closing else {})
        body = f"{self}\n".encode(errors="replace")
        return response(body, self.status, "text/plain; charset=utf-8", headers)


class Head:
    """A request's head, apart from its target. Shared between requests, so never change one."""

    __slots__ = ("chunked", "connection", "has_options", "headers", "length", "method", "plain")

    def __init__(self, raw: bytes | bytearray) -> None:
        self.headers: dict[bytes, bytes] = {}
        parser = httptools.HttpRequestParser(self)  # type: ignore[arg-type,unused-ignore]
        try:
            parser.feed_data(raw)
        except httptools.HttpParserUpgrade:
            pass
        except httptools.HttpParserError as error:
            raise HttpError(400, "bad_http", f"this is not valid HTTP: {error}") from None
        self.method = parser.get_method().decode()
        length = self.headers.get(b"content-length", b"0")
        if len(length) > 20:  # httptools allows leading zeros without end, and int() does not.
            raise HttpError(400, "bad_http", "Content-Length has too many digits")
        self.length = int(length)
        self.chunked = b"transfer-encoding" in self.headers
        if self.chunked and self.headers[b"transfer-encoding"].lower() != b"chunked":
            raise HttpError(400, "bad_http", "the only transfer encoding understood is chunked")
        # What the answer's own Connection header must say, if anything.
        asked = self.headers.get(b"connection", b"").lower()
        self.connection = b"close" if b"close" in asked else b""
        if parser.get_http_version() != "1.1":
            self.connection = b"keep-alive" if b"keep-alive" in asked else b"close"
        self.plain = not self.connection and self.method != "HEAD"  # Its answer is sent as it is.
        self.has_options = not _OPTIONS.isdisjoint(self.headers)

    @classmethod
    def of_get(cls, headers: dict[bytes, bytes]) -> Self | None:
        """For those of `parse_get`, unless one of them has a say in where the request or the stream ends."""
        if not _FRAMING.isdisjoint(headers) or b"close" in headers.get(b"connection", b"").lower():
            return None
        head = cls.__new__(cls)
        head.method, head.headers, head.length, head.connection = "GET", headers, 0, b""
        head.chunked, head.plain, head.has_options = False, True, not _OPTIONS.isdisjoint(headers)
        return head

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) in self.headers:
            self.headers[name] += b", " + value.strip()
        else:
            self.headers[name] = value.strip()

    @property
    def memory(self) -> int:
        """Beyond its text. A head of many short lines takes fifteen times its length."""
        return _ENTRY_MEMORY * len(self.headers)

    def text(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")


class Owner(Protocol):
    def count_refusal(self, cause: str, message: str, channels: Iterable[str], address: str, /) -> None: ...


class Connection(Protocol):
    def claim(self, owner: Share) -> bool:
        """Says whose request this is. Returns whether the owner may keep the connection open for good."""


class Request(Struct, gc=False):
    head: Head
    target: str
    peer: str  # The address at the socket's other end, which may be a proxy's.
    connection: Connection
    body: bytes = b""
    owner: Owner | None = None  # Set by the handler, so that a refusal is counted for the right app.


def parse_head(buffer: bytes | bytearray) -> tuple[Head, str, int] | None:
    """The head at the start of `buffer` as (head, target, where it ends), or None if it is incomplete."""
    end = buffer.find(b"\r\n\r\n", 0, MAX_HEAD) + 4
    if end < 4:
        _check_unfinished(buffer)
        return None
    parts = buffer[:end].decode("latin-1").split(" ", 2)
    if len(parts) < 3 or not (
        parts[1].startswith(("/", "*")) and parts[1].isascii() and parts[1].isprintable()
    ):
        raise HttpError(400, "bad_http", "this is not valid HTTP: expected METHOD /path HTTP/1.1")
    method, target, rest = parts
    if method != "POST" or len(rest) > _KNOWN_HEAD_SIZE or rest.count("\n") > _KNOWN_HEAD_LINES:
        return Head(buffer[:end]), target, end
    if (head := known_heads.get(key := rest[:-4].encode("latin-1"))) is None:
        if len(known_heads) >= _KNOWN_HEADS:
            known_heads.clear()
        head = known_heads[key] = Head(buffer[:end])
    return head, target, end


def parse_usual(data: bytes, peer: str, connection: Connection) -> Request | None:
    """The quick way, if `data` is just one GET, or one whole POST with a head that has been seen before."""
    if get := parse_get(data):
        if len(data) <= MAX_HEAD and (head := Head.of_get(get[1])):
            return Request(head, get[0], peer, connection)
    elif usual := _USUAL_START.match(data):
        rest, _, body = data[usual.end() :].partition(b"\r\n\r\n")
        if (head := known_heads.get(rest)) and len(body) == head.length > 0:
            return Request(head, usual[1].decode(), peer, connection, body)
    return None


def _check_unfinished(buffer: bytes | bytearray) -> None:
    if buffer.startswith(b"\x16"):
        raise HttpError(400, "bad_http", "this port speaks plain HTTP; TLS is served on tls_port")
    if not buffer[:1].isupper() or b"\n\n" in buffer[:MAX_HEAD]:
        raise HttpError(400, "bad_http", "this is not valid HTTP: expected METHOD /path HTTP/1.1 and CRLF")
    if len(buffer) >= MAX_HEAD:
        raise HttpError(431, "head_too_large", f"the request's head is over {MAX_HEAD} bytes")


def too_large(limit: int) -> HttpError:
    return HttpError(413, "body_too_large", f"the request's body is over {limit} bytes")


class Chunks:
    """Finds a chunked body in a growing buffer. It only remembers how far it got, so it can start over."""

    __slots__ = ("_at", "_limit", "_size", "_spans")

    def __init__(self, start: int, limit: int) -> None:
        self._at = start
        self._limit = limit
        self._size = 0
        self._spans: list[slice] = []

    @property
    def memory(self) -> int:
        return _ENTRY_MEMORY * len(self._spans)

    def read(self, buffer: bytes | bytearray) -> tuple[bytes, int] | None:
        """The body and where it ends, or None if it is incomplete."""
        while (line_end := buffer.find(b"\r\n", self._at, self._at + 256)) >= 0:
            line = _CHUNK_SIZE.fullmatch(buffer[self._at : line_end])
            if not line:
                raise HttpError(400, "bad_http", "a chunk's size is not valid")
            start, size = line_end + 2, int(line[1], 16)
            if size == 0:
                return self._finish(buffer, line_end)
            if self._size + (start - self._at) + size > self._limit:
                raise too_large(self._limit)
            if len(self._spans) >= _MAX_CHUNKS:
                raise HttpError(413, "body_too_large", f"the body has more than {_MAX_CHUNKS} chunks")
            if len(buffer) < start + size + 2:
                return None
            if not buffer.startswith(b"\r\n", start + size):
                raise HttpError(400, "bad_http", "a chunk is longer than it says")
            self._spans.append(slice(start, start + size))
            self._size += start + size + 2 - self._at
            self._at = start + size + 2
        if len(buffer) >= self._at + 256:
            raise HttpError(400, "bad_http", "a chunk's size is not valid")
        return None

    def _finish(self, buffer: bytes | bytearray, trailers_at: int) -> tuple[bytes, int] | None:
        end = buffer.find(b"\r\n\r\n", trailers_at, trailers_at + MAX_HEAD)
        if end >= 0:
            return b"".join(buffer[span] for span in self._spans), end + 4
        if len(buffer) >= trailers_at + MAX_HEAD:
            raise HttpError(431, "head_too_large", f"the request's trailers are over {MAX_HEAD} bytes")
        return None
