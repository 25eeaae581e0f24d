"""The noisy tenant's clients. They may share a machine with the server, so they must cost little CPU.

They write bytes that were built beforehand, and parse nothing that comes back. They count the answers by
searching for fixed strings, and discard all other input.
"""

import asyncio
import json
import re
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from keepwire.net.frames import encode
from keepwire.tools.bench.drills.base import Setup
from keepwire.tools.bench.subscriber import upgrade_request
from keepwire.tools.bench.target import Target

_CONNECTING_AT_ONCE = 100
_SOCKET_ID = re.compile(rb'socket_id\\?": ?\\?"([^"\\]+)')


class NotProduced(Exception):
    """The overload did not happen, so the row cannot pass. The message says why."""


class Markers(NamedTuple):
    """The strings by which a good answer and a refusal are recognised."""

    accepted: bytes
    refused: tuple[bytes, ...]


GREETING = Markers(b"activity_timeout", (b"HTTP/1.1 4", b"HTTP/1.1 5", b"pusher:error"))
SUBSCRIBED = Markers(b"subscription_succeeded", (b"pusher:error", b"subscription_error"))
PONG = Markers(b"pusher:pong", ())
HTTP = Markers(b"HTTP/1.1 2", (b"HTTP/1.1 4", b"HTTP/1.1 5"))


def frame(payload: bytes) -> bytes:
    """A client's text frame. Its mask is zero, which leaves the payload as it is."""
    head = bytearray(encode(payload)[: -len(payload)])
    head[1] |= 0x80
    return bytes(head) + bytes(4) + payload


def subscribe_frame(channel: str, **fields: str) -> bytes:
    return frame(json.dumps({"event": "pusher:subscribe", "data": {"channel": channel, **fields}}).encode())


class RawClient(asyncio.Protocol):
    """One connection, for a WebSocket or for HTTP requests."""

    def __init__(self) -> None:
        self.transport: Any = None
        self.closed = False
        self.greeting = b""
        self.answered = asyncio.Event()  # Set once every awaited answer has come, or the connection is gone.
        self.answered.set()
        self._markers, self._awaited, self._tail = HTTP, 0, b""
        self._seen: Counter[bytes] = Counter()

    @property
    def accepted(self) -> int:
        return self._seen[self._markers.accepted]

    @property
    def refused(self) -> int:
        # Not the sum: a server may announce one refusal in two ways.
        return max((self._seen[marker] for marker in self._markers.refused), default=0)

    @property
    def socket_id(self) -> str:
        return found[1].decode() if (found := _SOCKET_ID.search(self.greeting)) else ""

    def send(self, data: bytes, markers: Markers, answers: int = 1) -> None:
        """Writes `data`, and counts the answers from zero."""
        self._markers, self._awaited, self._tail = markers, answers, b""
        self._seen.clear()
        if not self.closed and not self.transport.is_closing():
            self.answered.clear()
            self.transport.write(data)

    def close(self) -> None:
        if self.transport:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self.closed = True
        self.answered.set()

    def data_received(self, data: bytes) -> None:
        if self.answered.is_set():
            return
        if self._markers is GREETING:
            self.greeting = (self.greeting + data)[:2000]
        tail, data = self._tail, self._tail + data  # A marker may be split between two reads.
        for marker in (self._markers.accepted, *self._markers.refused):
            self._seen[marker] += data.count(marker) - tail.count(marker)
        self._tail = data[-32:]
        if self.accepted + self.refused >= self._awaited:
            self.answered.set()


class NoisyTenant:
    """The noisy side of one row. No wait lasts beyond the row's time limit."""

    def __init__(self, setup: Setup) -> None:
        assert setup.noisy
        self.setup, self.app = setup, setup.noisy
        self.run_id = secrets.token_hex(4)  # Keeps names and keys apart from those of earlier runs.
        self.sockets: list[RawClient] = []  # The WebSockets that the server accepted.
        self._clients: list[RawClient] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self._deadline = time.monotonic() + self.setup.seconds

    @property
    def seconds_left(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def scaled(self, count: int) -> int:
        return max(1, count * self.setup.load // 100)

    def close(self) -> None:
        for client in self._clients:
            client.close()

    async def wait(self, clients: Iterable[RawClient], seconds: float = float("inf")) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, self.seconds_left)):
                for client in clients:
                    await client.answered.wait()

    async def connect(self, count: int, app: Target | None = None) -> list[RawClient]:
        """Opens TCP connections. One that fails is returned as closed."""

        async def one(client: RawClient, turn: int) -> None:
            try:
                async with asyncio.timeout(min(self.setup.timeout, self.seconds_left)):
                    await (app or self.app).connect(client, turn)
            except OSError:
                client.closed = True

        clients = [RawClient() for _ in range(count)]
        self._clients += clients
        await asyncio.gather(*map(one, clients, range(count)))
        return clients

    async def try_sockets(self, count: int, app: Target | None = None) -> list[RawClient]:
        """Opens WebSockets, a batch at a time, until it has `count` or one of them fails."""
        request, opened = upgrade_request(app or self.app), list[RawClient]()
        for first in range(0, count, _CONNECTING_AT_ONCE):
            batch = await self.connect(min(_CONNECTING_AT_ONCE, count - first), app)
            for client in batch:
                client.send(request, GREETING)
            await self.wait(batch, self.setup.timeout)
            opened += [client for client in batch if client.accepted]
            if len(opened) < first + len(batch):
                break
        self.sockets += opened
        return opened

    async def open_sockets(self, count: int, app: Target | None = None) -> list[RawClient]:
        if len(opened := await self.try_sockets(count, app)) < count:
            raise NotProduced(f"only {len(opened):,} of {count:,} sockets could be opened")
        return opened

    async def pipeline(self, batches: Iterable[Sequence[bytes]], connections: int) -> tuple[int, int]:
        """Sends each batch of HTTP requests in one write. Returns how many were accepted and refused."""
        remaining, accepted, refused = iter(batches), 0, 0

        async def work(client: RawClient) -> None:
            nonlocal accepted, refused
            batch: Sequence[bytes] = ()
            most = None
            while self.seconds_left and (batch := batch or next(remaining, ())):
                client.send(b"".join(batch[:most]), HTTP, len(batch[:most]))
                await self.wait([client])
                accepted, refused = accepted + client.accepted, refused + client.refused
                batch = batch[client.accepted + client.refused :]
                if client.closed:  # Some servers close after each answer.
                    self._clients.remove(client)
                    (client,), most = await self.connect(1), 1
                    if client.closed:
                        return

        await asyncio.gather(*map(work, await self.connect(connections)))
        return accepted, refused
