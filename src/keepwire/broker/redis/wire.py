"""One connection to Redis that carries commands and subscriptions alike (RESP3).

So replies and messages arrive in the one order in which Redis made them: when a reply describes a
channel, every earlier message on it has been handled, and no later one. Everything else in this package
rests on that. Calls are pipelined, and answered by callbacks, which redis-py does not offer.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from hashlib import sha1
from typing import Any, cast

from hiredis import PushNotification, Reader, pack_command
from redis.exceptions import RedisError

from keepwire.broker.redis import timings
from keepwire.broker.redis.location import TIMEOUT, Location
from keepwire.logs import log

Argument = str | bytes | int | float
Reply = Callable[[Any], None]  # Gets a `Failed` if there is no answer, or an error.
_SILENT_CHECKS = 6  # Counted rather than timed, so that a stall of our own is not blamed on Redis.


class Failed(Exception):
    pass


class Script:
    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = sha1(source.encode(), usedforsecurity=False).hexdigest()


def ignore(_: Any) -> None:
    pass


class Wire(asyncio.Protocol):
    """It is used once: when it is lost, every call that waits fails, and so does every later one."""

    def __init__(self) -> None:
        self.on_message: Callable[[bytes, bytes], None] = lambda topic, message: None
        self.address: tuple[str, int] | None = None
        self.lost = asyncio.Event()
        self.cause = "not connected yet"
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._reader = Reader(replyError=Failed, notEnoughData=...)
        self._unsent: list[bytes] = []
        self._waiting: deque[Reply] = deque()
        self._silence = 0

    @property
    def idle(self) -> bool:
        return not self._waiting

    @property
    def open(self) -> bool:
        return self._transport is not None

    def call(self, reply: Reply, *command: Argument) -> None:
        """For the node's own calls. A tenant's go through its lane."""
        self.send(reply, pack_command(command))  # type: ignore[arg-type]

    def ask(self, *command: Argument) -> "asyncio.Future[Any]":
        future = self._loop.create_future()
        self.call(settler(future), *command)
        return future

    def send(self, reply: Reply, packed: bytes) -> None:
        if self._transport is None and not self._waiting:
            reply(Failed(self.cause))
            return
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(packed)
        self._waiting.append(reply)

    def drop(self, cause: str) -> None:
        if self._transport is None:
            return
        self._transport.abort()
        self._transport, self.cause = None, cause
        self.lost.set()
        self._unsent.clear()
        self._loop.call_soon(self._fail_waiting)  # Not now: our caller may be walking a table.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._check()

    def connection_lost(self, error: Exception | None) -> None:
        self.drop(str(error or "Redis closed the connection"))

    def data_received(self, data: bytes) -> None:
        self._silence = 0
        self._reader.feed(data)
        try:
            while self._transport and (answer := self._reader.gets()) is not ...:
                if type(answer) is PushNotification and answer[0] == b"message":
                    self.on_message(answer[1], answer[2])
                else:
                    if type(answer) is Failed and str(answer).startswith("NOSCRIPT"):
                        self.drop(str(answer))  # The next wire loads them again.
                    self._waiting.popleft()(answer)
        except Exception as error:  # noqa: BLE001 - starting afresh puts any state right
            log.exception("cannot handle what Redis sent")
            self.drop(repr(error))

    def _flush(self) -> None:
        if self._transport:
            self._transport.write(b"".join(self._unsent))
        self._unsent.clear()

    def _fail_waiting(self) -> None:
        while self._waiting:
            self._waiting.popleft()(Failed(self.cause))

    def _check(self) -> None:
        if self._transport is None:
            return
        self._silence += 1
        if self._silence > _SILENT_CHECKS:
            self.drop(f"Redis has not answered for {_SILENT_CHECKS * timings.LIVENESS_CHECK:g} s")
            return
        if self._silence > 2 and not self._waiting:
            self.call(ignore, "PING")
        self._loop.call_later(timings.LIVENESS_CHECK, self._check)


def settler(future: "asyncio.Future[Any]") -> Reply:
    def settle(answer: Any) -> None:
        if not future.done():
            future.set_exception(answer) if isinstance(answer, Failed) else future.set_result(answer)

    return settle


class Dialer:
    """Opens wires to whichever server is the master now."""

    def __init__(self, url: str, *scripts: Script) -> None:
        self.location = Location.parse(url)
        self._scripts = scripts
        self._ssl = self.location.ssl_context()
        self._sentinel = self.location.sentinel() if self.location.master else None
        self._following: set[asyncio.Task[None]] = set()

    async def master(self) -> tuple[str, int]:
        if self._sentinel is None:
            return self.location.hosts[0]
        try:
            host, port = await self._sentinel.discover_master(self.location.master or "")
        except (RedisError, OSError):
            cause = f"no sentinel knows a working master called {self.location.master}"
            try:  # That error prints whole clients, perhaps with their passwords. This one does not.
                await self._sentinel.sentinels[0].ping()
            except (RedisError, OSError) as error:
                cause += f", and one cannot be asked: {self.location.explain(error)}"
            raise Failed(cause) from None
        return host, int(port)

    async def dial(self) -> Wire:
        """Raises Failed."""
        loop, where, wire = asyncio.get_running_loop(), self.location, Wire()
        try:
            wire.address = None if where.path else await self.master()
            async with asyncio.timeout(TIMEOUT):
                if wire.address:
                    await loop.create_connection(lambda: wire, *wire.address, ssl=self._ssl)
                else:
                    await loop.create_unix_connection(lambda: wire, where.path)
        except OSError as error:
            raise Failed(f"cannot connect: {str(error) or 'timed out'}") from None
        try:
            login = ("AUTH", where.username or "default", where.password) if where.password else ()
            try:
                hello = await wire.ask("HELLO", 3, *login)
            except Failed as error:
                raise Failed(where.explain(error)) from None
            if hello[b"role"] != b"master" or hello[b"mode"] != b"standalone":
                found = b"%b %b" % (hello[b"mode"], hello[b"role"])
                raise Failed(f"expected a standalone master, and found a {found.decode()}")
            if [int(part) for part in hello[b"version"].split(b".")[:2]] < [6, 2]:
                raise Failed(f"expected Redis 6.2 or later, and found {hello[b'version'].decode()}")
            await wire.ask("SELECT", where.db)
            for script in self._scripts:
                await wire.ask("SCRIPT", "LOAD", script.source)
        except BaseException:
            wire.drop("it was not usable")
            raise
        if self._sentinel:
            self._following.add(task := asyncio.create_task(self._follow_sentinels(wire)))
            task.add_done_callback(self._following.discard)
        return wire

    async def _follow_sentinels(self, wire: Wire) -> None:
        """A master that was cut off does not know that it has been replaced."""
        while wire.open:
            try:
                if await self.master() != wire.address:
                    wire.drop("the sentinels have chosen another master")
            except Failed as error:
                log.occasionally("cannot ask the sentinels", cause=str(error))
            await asyncio.sleep(timings.ASK_SENTINELS)
