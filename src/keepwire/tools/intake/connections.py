"""The intake's connections: bounds on their number and memory, and their passage through an upgrade.

Between requests a connection holds no state, so its descriptor is all that has to move. Closing it instead
would race with the client's next request. A TLS connection does hold state, so it is closed after all.
"""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from aiohttp import StreamReader, web

from keepwire.limits.budget import Budget
from keepwire.logs import log
from keepwire.settings.intake import Intake
from keepwire.settings.server import Settings
from keepwire.system.sockets import bind_unix, connect_unix
from keepwire.tools.intake.ledger import Counts

if TYPE_CHECKING:
    from keepwire.certificates.listener import TlsListener

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_KEEP_ALIVE = 620  # Longer than any agent or proxy keeps one, so that it is they who close.
_MAX_HEAD = 64 * 1024  # aiohttp limits each line, but lets them add up to 512 KB, and queues 32 such heads.
_LAST_REQUESTS_SECONDS = 0.5  # Busy TLS connections get an answer that tells them to close.
_AT_ONCE = 200  # Descriptors in one message.


class Connection(web.RequestHandler):
    def __init__(self, pool: "Connections") -> None:
        super().__init__(
            pool.server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=_KEEP_ALIVE,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            max_line_size=32 * 1024,  # Queries come in URLs.
            max_headers=64,
            read_bufsize=64 * 1024,
        )
        self.idle = True  # No byte of a request has been read, and no answer is owed.
        self._pool = pool
        self._body: StreamReader | None = None  # Of the request that began last.
        self._begun = 0
        self._head_size = 0  # What has come since that body ended.
        self._last_head_weight = 0

    def begin(self, request: web.BaseRequest) -> None:
        self.idle, self._body = False, request.content
        self._begun += 1
        if self._begun == self._request_count:
            self._head_size = 0
        # aiohttp keeps a head, in several forms, until the next one comes.
        size = len(request.raw_path) + sum(
            [len(name) + len(value) + 40 for name, value in request.raw_headers]
        )
        self._last_head_weight = 5 * size
        self._pool.weigh(self, self._last_head_weight + self._head_size)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # An answer is not done while any of it is in memory. At 0, TLS would pause for good.
        cast(asyncio.Transport, transport).set_write_buffer_limits(high=1, low=0)
        self._pool.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._pool.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self.idle = self.idle and not data
        if self._body is None or self._body.is_eof():
            self._head_size += len(data)
        super().data_received(data)
        # The bytes may be the body of a request that is about to begin.
        one_is_due = self._request_count == self._begun + 1
        if self._head_size > _MAX_HEAD and not one_is_due:
            self._pool.counts["refusals", "bad_http"] += 1
            self._pool.drop(self)
        else:
            self._pool.weigh(
                self, self._last_head_weight + self._head_size + 2 * min(self._head_size, _MAX_HEAD)
            )

    def log_exception(self, *args: Any, **kw: Any) -> None:
        """aiohttp would log the bytes of a malformed request, and they may hold a token."""
        self._pool.counts["refusals", "bad_http"] += 1


class Connections:
    server: web.Server

    def __init__(self, settings: Intake, run_dir: Path, counts: Counts) -> None:
        self.counts = counts
        self.draining = False
        self._limit = settings.max_connections
        self._heads: Budget[Connection] = Budget(settings.memory.heads)
        self._all: set[Connection] = set()
        # Those that may be closed to make room, each oldest first. The rest are serving a tenant.
        self._refused: dict[Connection, None] = {}
        self._spare: dict[Connection, None] = {}
        self._listeners: list[asyncio.Server | TlsListener] = []
        self._tls: TlsListener | None = None
        self._inbox_path = run_dir / f"intake-{os.getpid()}.heir"
        self._inheriting: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._all)

    async def start(self, listeners: list[socket.socket], handle: Handler, settings: Settings) -> None:
        self.server = web.Server(handle)
        loop = asyncio.get_running_loop()
        self._inheriting = asyncio.create_task(self._inherit(bind_unix(self._inbox_path, 0o600)))
        if settings.intake and settings.intake.tls:
            from keepwire.certificates.listener import TlsListener

            self._tls = TlsListener(settings, listeners, lambda: Connection(self), self._refused_for)
            self._listeners.append(self._tls)
            return
        for sock in listeners:
            self._listeners.append(
                await loop.create_server(lambda: Connection(self), sock=sock, backlog=4096)
            )

    def _refused_for(self, cause: str) -> None:
        self.counts["refusals", cause] += 1

    def add(self, connection: Connection) -> None:
        self._all.add(connection)
        self._spare[connection] = None
        if len(self._all) > self._limit:
            evicted = next(iter(self._refused or self._spare))
            self.counts["refusals", "max_connections"] += 1
            self.drop(evicted)

    def remove(self, connection: Connection) -> None:
        self.weigh(connection, 0)
        self._all.discard(connection)
        self.protect(connection)

    def weigh(self, connection: Connection, weight: int) -> None:
        """Notes the memory that it takes before a token says whose it is. The heaviest gives way."""
        if connection in self._all:
            self._heads.add(connection, weight - self._heads.held.get(connection, 0))
        if weight and self._heads.over:
            self.counts["refusals", "max_memory"] += 1
            self.drop(self._heads.largest())

    def protect(self, connection: Connection) -> None:
        self._refused.pop(connection, None)
        self._spare.pop(connection, None)

    def release(self, connection: Connection, *, refused: bool) -> None:
        self.protect(connection)
        if connection in self._all:
            (self._refused if refused else self._spare)[connection] = None

    def drop(self, connection: Connection) -> None:
        self.remove(connection)
        if connection.transport:
            connection.transport.abort()  # Closes our descriptor, but not a duplicate that was passed on.

    async def drain(self, timeout: float) -> None:
        """Stops accepting, finishes the requests in progress, and passes the other connections on."""
        self.draining = True
        for listener in self._listeners:
            listener.close()
        if self._inheriting:
            self._inheriting.cancel()
        self._inbox_path.unlink(missing_ok=True)
        successor = self._find_successor()
        try:
            async with asyncio.timeout(timeout):
                await asyncio.sleep(0.01)  # For connections that are accepted and not yet set up.
                if self._tls:
                    await self._tls.wait_closed()
                    await asyncio.sleep(_LAST_REQUESTS_SECONDS if self._all else 0)
                while self._all:
                    self._pass_on_idle(successor)
                    await asyncio.sleep(0.005)
        except TimeoutError:
            log.warning("requests were still in progress; their agents will retry", count=len(self._all))
        for connection in list(self._all):
            self.drop(connection)
        if successor:
            successor.close()

    def _find_successor(self) -> socket.socket | None:
        for path in self._inbox_path.parent.glob("intake-*.heir"):
            try:
                return connect_unix(path, timeout=0)
            except ConnectionRefusedError:  # Left by a crash.
                path.unlink(missing_ok=True)
            except OSError:
                pass
        return None

    def _pass_on_idle(self, successor: socket.socket | None) -> None:
        idle = {
            connection: transport
            for connection in self._all
            if connection.idle
            and (transport := connection.transport)
            and not (transport.is_closing() or transport.get_write_buffer_size())
        }
        for connection, transport in idle.items():
            if transport.get_extra_info("sslcontext"):
                self.remove(connection)
                transport.close()
        batch = [connection for connection in idle if connection in self._all][:_AT_ONCE]
        try:
            if successor and batch:
                descriptors = [idle[connection].get_extra_info("socket").fileno() for connection in batch]
                socket.send_fds(successor, [b"."], descriptors)
        except BlockingIOError:
            return
        except OSError as error:
            log.occasionally("idle connections could not be passed on", error=str(error))
        for connection in batch:
            self.drop(connection)

    async def _inherit(self, inbox: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with inbox:
            while True:
                try:
                    giver, _ = await loop.sock_accept(inbox)
                except OSError:
                    await asyncio.sleep(0.1)
                    continue
                with giver:
                    await self._take_from(giver)

    async def _take_from(self, giver: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                data, descriptors, _, _ = socket.recv_fds(giver, 1, _AT_ONCE)
            except BlockingIOError:
                await asyncio.sleep(0.005)
                continue
            except OSError:
                return
            if not data:
                return
            for descriptor in descriptors:
                with suppress(OSError):
                    await loop.connect_accepted_socket(
                        lambda: Connection(self), socket.socket(fileno=descriptor)
                    )
