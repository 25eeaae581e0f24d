"""Port 80: answers the authority's challenges, and sends everyone else to https. One request a connection."""

import asyncio
import re
from collections import Counter
from typing import cast

import httptools

from keepwire.certificates.state import challenges_path, read_table
from keepwire.settings.server import Settings

MAX_CONNECTIONS = 512
MAX_HEAD = 16 * 1024
_CHALLENGES = b"/.well-known/acme-challenge/"
_PATH = re.compile(rb"/[!-~]*")


class Site:
    def __init__(self, settings: Settings, tls_port: int) -> None:
        self.settings = settings
        self.open: dict[Visit, asyncio.TimerHandle] = {}  # The oldest first.
        self.refusals: Counter[str] = Counter()
        self._port = "" if tls_port == 443 else f":{tls_port}"

    def answer(self, target: bytes, host: bytes, with_body: bool) -> bytes:
        if target.startswith(_CHALLENGES):
            text = read_table(challenges_path(self.settings.data_dir)).get(target.decode("latin-1"))
            return _response("200 OK", body=text, with_body=with_body) if text else _response("404 Not Found")
        name, domains = host.decode("latin-1").partition(":")[0].lower().rstrip("."), self.settings.domain
        path = target.decode() if _PATH.fullmatch(target) else "/"
        location = f"https://{name if name in domains else domains[0]}{self._port}{path}"
        return _response("308 Permanent Redirect", f"Location: {location}\r\n")


class Visit(asyncio.Protocol):
    def __init__(self, site: Site) -> None:
        self._site = site
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._target = self._host = b""
        self._room = MAX_HEAD

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, site = cast(asyncio.Transport, transport), self._site
        site.open[self] = asyncio.get_running_loop().call_later(
            site.settings.request_timeout, self._drop, "timeout"
        )
        if len(site.open) > MAX_CONNECTIONS:
            next(iter(site.open))._drop("max_connections")

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None
        if timer := self._site.open.pop(self, None):
            timer.cancel()

    def data_received(self, data: bytes) -> None:
        if not (parser := self._parser):
            return
        try:
            parser.feed_data(data[: self._room])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse("bad_http", "400 Bad Request")
        self._room -= len(data)
        if self._room <= 0:
            self._refuse("head_too_large", "431 Request Header Fields Too Large")

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"host":
            self._host = value

    def on_headers_complete(self) -> None:
        if self._parser:
            self._finish(self._site.answer(self._target, self._host, self._parser.get_method() != b"HEAD"))

    def _refuse(self, cause: str, status: str) -> None:
        if self._parser:
            self._site.refusals[cause] += 1
            self._finish(_response(status))

    def _finish(self, response: bytes) -> None:
        """The client closes: if we did while its body was arriving, a reset could destroy the answer."""
        self._parser = None
        self._transport.write(response)
        self._transport.write_eof()

    def _drop(self, cause: str) -> None:
        if self._parser:
            self._site.refusals[cause] += 1
        self.connection_lost(None)
        self._transport.abort()


def _response(status: str, headers: str = "", body: str = "", with_body: bool = True) -> bytes:
    head = f"HTTP/1.1 {status}\r\n{headers}Content-Type: text/plain\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Connection: close\r\n\r\n{body if with_body else ''}".encode()
