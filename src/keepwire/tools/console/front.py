"""The console's port. It answers those who monitor the server, and relays everyone else to the dashboard.

It knows only a plain GET of /up, /stats or /metrics, without a login. At the first request that is anything
else, the rest of the connection is the dashboard's, byte for byte.
"""

import asyncio
import hmac
import re
import socket
import time
from asyncio import StreamReader, StreamWriter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

from keepwire.acceptor import Acceptor
from keepwire.logs import log
from keepwire.system.errors import UpgradeError
from keepwire.tenants.errors import StoreError
from keepwire.tools.console import port, tokens
from keepwire.tools.console.exposition import CONTENT_TYPE
from keepwire.tools.console.monitor import Monitor
from keepwire.tools.console.on_demand import Dashboard

_START = re.compile(rb"GET (%b)(?:\?[!-~]*)? HTTP/1\.([01])\r\n" % b"|".join(port.MONITORING))
_HEADER = re.compile(rb"([\w-]+):([\t -~]*)")
_ROOM_BESIDE_RELAYS = 100  # So that the dashboard's connections cannot keep a scrape out.
_LOOKUP_SECONDS, _RETRY_SECONDS = 2.0, 0.1
_NO_DASHBOARD = (
    "the dashboard cannot start, and the server's log says why; "
    "if the running release was removed or replaced, run `keepwire upgrade`"
)


class _Request(NamedTuple):
    path: bytes
    headers: dict[bytes, bytes]
    keep_alive: bool


class _Answer(NamedTuple):
    status: int
    body: bytes
    content_type: str = "application/json"


class Front:
    def __init__(self, monitor: Monitor, dashboard: Dashboard, listeners: Sequence[socket.socket]) -> None:
        self._monitor, self._dashboard = monitor, dashboard
        self._loop, self._refusals = asyncio.get_running_loop(), monitor.refusals
        self._admin_digest = monitor.settings.admin_token and tokens.digest(monitor.settings.admin_token)
        self._tasks: set[asyncio.Task[object]] = set()
        self._waiting: dict[StreamWriter, None] = {}  # For their clients. The longest first.
        self._between_requests: set[StreamWriter] = set()
        self._relays = 0
        self._lookup = asyncio.Lock()
        self._closing = False
        self._tls = None
        if monitor.settings.console_tls:
            from keepwire.certificates.listener import TlsListener

            self._tls = TlsListener(monitor.settings, listeners, self._protocol, self._count)
        else:
            self._acceptor = Acceptor(listeners, self._accept)

    async def close(self) -> None:
        self._closing = True
        if self._tls:
            self._tls.close()
            await self._tls.wait_closed()
        else:
            self._acceptor.close()
        if len(self._tasks) > self._relays:
            await asyncio.sleep(port.LAST_REQUESTS_SECONDS)
        for writer in self._between_requests:
            writer.transport.abort()
        await self._dashboard.stop()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)

    def _accept(self, sock: socket.socket) -> None:
        self._keep(asyncio.create_task(self._loop.connect_accepted_socket(self._protocol, sock)))

    def _protocol(self) -> asyncio.Protocol:
        return asyncio.StreamReaderProtocol(
            StreamReader(port.BUFFER), lambda *ends: self._keep(asyncio.create_task(self._serve(*ends)))
        )

    def _keep(self, task: asyncio.Task[object]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _count(self, cause: str) -> None:
        self._refusals[cause] += 1

    async def _serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        try:
            if sock := writer.get_extra_info("socket"):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, port.BUFFER)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            unread = bytearray()
            while await self._serve_request(reader, writer, unread):
                await asyncio.sleep(0)
            async with self._waiting_for(writer):
                if not writer.is_closing():  # Python 3.11.2 could not abort a TLS transport afterwards.
                    writer.close()
                await writer.wait_closed()
        except (OSError, EOFError):
            pass
        except Exception:  # noqa: BLE001 - it costs this connection.
            log.exception("the console cannot answer a request")
        finally:
            writer.transport.abort()

    async def _serve_request(self, reader: StreamReader, writer: StreamWriter, unread: bytearray) -> bool:
        """Returns whether another may follow."""
        await self._read_head(reader, writer, unread)
        head, end, rest = bytes(unread).partition(b"\r\n\r\n")
        if len(head) > port.MAX_HEAD and not _is_foreign(head):
            await self._send(writer, self._refuse(431, "head_too_large", "the request's head is too large"))
        elif end and (request := _parse(head)) and (answer := await self._answer(request)):
            unread[:] = rest
            keep_alive = request.keep_alive and not self._closing
            await self._send(writer, answer, keep_alive)
            return keep_alive
        else:
            await self._relay(reader, writer, unread)
        return False

    async def _read_head(self, reader: StreamReader, writer: StreamWriter, unread: bytearray) -> None:
        """Or as much as shows that it is not ours."""
        self._between_requests.add(writer)
        try:
            async with self._waiting_for(writer, is_idle=lambda: not unread):
                while not (b"\r\n\r\n" in unread or _is_foreign(unread) or len(unread) > port.MAX_HEAD):
                    if not (data := await reader.read(port.BUFFER)):
                        raise EOFError
                    unread += data
        finally:
            self._between_requests.remove(writer)

    async def _answer(self, request: _Request) -> _Answer | None:
        """None where only the dashboard can tell who is asking."""
        if request.path == b"/up":
            return _Answer(200, b"OK", "text/plain; charset=utf-8")
        scheme, _, token = request.headers.get(b"authorization", b"").decode().partition(" ")
        if scheme.lower() != "bearer" or not token:
            has_login = b"keepwire_login" in request.headers.get(b"cookie", b"")
            return None if has_login else self._refuse(401, "unauthenticated", port.SIGN_IN)
        try:
            holder = await self._holder_of(token.strip())
        except (StoreError, TimeoutError):
            return None
        if holder != "operator":
            return None if holder else self._refuse(401, "unauthenticated", port.BAD_TOKEN)
        if request.path == b"/stats":
            return _Answer(*await self._monitor.stats())
        return _Answer(200, (await self._monitor.metrics()).encode(), CONTENT_TYPE)

    async def _holder_of(self, token: str) -> str | None:
        if self._admin_digest and hmac.compare_digest(tokens.digest(token), self._admin_digest):
            return "operator"
        async with asyncio.timeout(_LOOKUP_SECONDS):
            await self._lookup.acquire()  # So that strangers occupy one thread at most.
        try:
            return await asyncio.to_thread(tokens.holder_of, self._monitor.tables, token, time.time())
        finally:
            self._lookup.release()

    def _refuse(self, status: int, cause: str, message: str) -> _Answer:
        self._count(cause)
        return _Answer(status, port.failure(cause, message))

    async def _send(self, writer: StreamWriter, answer: _Answer, keep_alive: bool = False) -> None:
        lines = [
            f"HTTP/1.1 {answer.status} {HTTPStatus(answer.status).phrase}",
            time.strftime("date: %a, %d %b %Y %H:%M:%S GMT", time.gmtime()),
            f"content-length: {len(answer.body)}",
            f"content-type: {answer.content_type}",
            "cache-control: no-store",
            *(b": ".join(header).decode() for header in port.HEADERS),
            *["www-authenticate: Bearer"] * (answer.status == 401),
            *["connection: close"] * (not keep_alive),
        ]
        whole = "\r\n".join([*lines, "", ""]).encode() + answer.body
        for start in range(0, len(whole), port.BUFFER):
            await self._write(writer, whole[start : start + port.BUFFER])

    async def _write(self, writer: StreamWriter, data: bytes) -> None:
        writer.write(data)
        if writer.transport.get_write_buffer_size() or writer.is_closing():
            async with self._waiting_for(writer):
                await writer.drain()

    async def _relay(self, reader: StreamReader, writer: StreamWriter, unread: bytearray) -> None:
        client, server = (writer.get_extra_info(name) for name in ("peername", "sockname"))
        if client is None:  # It has gone already.
            return
        connect = partial(self._dashboard.connect, self._monitor.answer, client=client[:2], server=server[:2])
        try:
            async with self._waiting_for(writer):
                while (connected := connect()) is None:
                    if writer.is_closing():
                        return
                    await asyncio.sleep(_RETRY_SECONDS)
        except (UpgradeError, OSError) as error:
            log.occasionally("the dashboard cannot start", cause=str(error))
        else:
            sock, process = connected
            self._relays += 1
            asking = asyncio.create_task(self._pass_on(reader, sock, bytes(unread)))
            try:
                with suppress(ConnectionError):
                    while data := await self._loop.sock_recv(sock, port.BUFFER):
                        self._dashboard.used_at = time.monotonic()
                        self._dashboard.asking.discard(sock)
                        await self._write(writer, data)
            finally:
                self._relays -= 1
                asking.cancel()
                self._dashboard.asking.discard(sock)
                asking.add_done_callback(lambda _: sock.close())
            if "ready" in process.received:
                return
        await self._send(writer, self._refuse(503, "dashboard_down", _NO_DASHBOARD))

    async def _pass_on(self, reader: StreamReader, sock: socket.socket, data: bytes) -> None:
        with suppress(OSError):
            while data:
                self._dashboard.asking.add(sock)
                await self._loop.sock_sendall(sock, data)
                data = await reader.read(port.BUFFER)
        with suppress(OSError):
            sock.shutdown(socket.SHUT_WR)

    @asynccontextmanager
    async def _waiting_for(
        self, writer: StreamWriter, is_idle: Callable[[], bool] = bool
    ) -> AsyncIterator[None]:
        """A client has a deadline, and the one that has been waited for longest gives way to a crowd."""
        self._waiting[writer] = None
        if len(self._waiting) > max(port.MAX_CONNECTIONS - self._relays, _ROOM_BESIDE_RELAYS):
            del self._waiting[oldest := next(iter(self._waiting))]
            oldest.transport.abort()
            self._count("max_connections")
        try:
            async with asyncio.timeout(port.PATIENCE):
                yield
        except TimeoutError:
            if not is_idle():
                self._count("timeout")
            raise
        finally:
            self._waiting.pop(writer, None)


def _is_foreign(start: bytes | bytearray) -> bool:
    return b"\n" in start and not _START.match(start)


def _parse(head: bytes) -> _Request | None:
    """None unless it is a plain request for what the front has."""
    if not (start := _START.match(head + b"\r\n")):
        return None
    lines = [_HEADER.fullmatch(line) for line in head.split(b"\r\n")[1:]]
    if not all(lines) or len(lines) > port.MAX_HEADERS:
        return None
    headers = {line[1].lower(): line[2].strip() for line in reversed(lines) if line}
    if b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0":
        return None
    return _Request(
        start[1], headers, start[2] == b"1" and b"close" not in headers.get(b"connection", b"").lower()
    )
