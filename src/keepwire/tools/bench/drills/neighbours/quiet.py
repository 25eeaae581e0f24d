"""The quiet tenant. It has its own process, so that the noisy tenant's work cannot delay its measurements.

Besides steady publishes, it does what needs room on the server: it opens new connections, and sends
requests and messages that arrive in two parts.
"""

import asyncio
import json
import multiprocessing
import secrets
import time
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, Self

import uvloop

from keepwire.tools.bench.api import Answer, request_bytes
from keepwire.tools.bench.drills.base import CannotRun
from keepwire.tools.bench.drills.calls import succeeded
from keepwire.tools.bench.drills.neighbours.noisy import HTTP, RawClient, frame
from keepwire.tools.bench.drills.neighbours.server import HISTORY_PREFIX
from keepwire.tools.bench.drills.traffic import in_background, publish
from keepwire.tools.bench.load import Load
from keepwire.tools.bench.pool import start_without_sigint
from keepwire.tools.bench.tally import Tally
from keepwire.tools.bench.target import Target, cause_of

_CHANNELS, _FANOUT, _INTERVAL = 10, 2, 0.05
_PROBE_INTERVAL, _BETWEEN_PARTS = 0.25, 0.02
# Both are within Pusher's 10 KB. The event's data is written with escapes, which makes a body of 54 KB.
_LARGE_EVENT = json.dumps({"name": "drill", "channels": ["drill"], "data": "\x01" * 9000}).encode()
_LARGE_PING = frame(json.dumps({"event": "pusher:ping", "data": {"padding": "x" * 9000}}).encode())


def key_headers(key: str) -> str:
    """An idempotency key, under both of the names that servers read."""
    return f"Idempotency-Key: {key}\r\nX-Idempotency-Key: {key}\r\n"


class QuietTenant:
    """The parent's handle on that process. Each method runs the one of the same name in `_Tenant`."""

    def __init__(self, target: Target, timeout: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(theirs, target, timeout), daemon=True)
        start_without_sigint(self._process)
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    async def start(self) -> None:
        await self._call("start")

    async def stop(self) -> Tally:
        tally: Tally = await self._call("stop")
        return tally

    async def publish_with_key(self) -> bool:
        return bool(await self._call("publish_with_key"))

    async def _call(self, method: str) -> Any:
        try:
            self._pipe.send(method)
            return await _receive(self._pipe)
        except (EOFError, OSError):
            raise CannotRun("the quiet tenant's process ended unexpectedly") from None


class _Tenant:
    def __init__(self, load: Load) -> None:
        self._load = load
        self._stopping = asyncio.Event()
        self._retry: bytes | None = None
        load.add_channel(f"{HISTORY_PREFIX}{secrets.token_hex(4)}")

    async def start(self) -> None:
        """Replaces any sockets that were closed, and starts the traffic."""
        await self._load.grow(_CHANNELS, _FANOUT)
        self._stopping.clear()
        self._traffic = asyncio.create_task(self._run())

    async def stop(self) -> Tally:
        """Waits for what is in flight, and returns all that was counted since the last stop."""
        self._stopping.set()
        await self._traffic
        if self._retry:
            if not succeeded(answer := await self._send(self._retry)):
                self._load.tally.fail("publish", answer.cause, answer.text)
            self._retry = None
        await self._flush()
        return self._load.take()

    async def publish_with_key(self) -> bool:
        """Publishes an event that the next `stop` retries. False if even an immediate retry is repeated."""
        load, channel = self._load, self._load.channels[-1]
        number, body = channel.next_event(time.monotonic(), load.size)
        request = request_bytes(load.target, "POST", "events", body, key_headers(secrets.token_hex()))
        channel.answered(number, succeeded(await self._send(request)))
        await self._send(request)
        await self._flush()
        self._retry = None if load.take().failures or not channel.is_expected(number) else request
        return bool(self._retry)

    async def _flush(self) -> None:
        """Sends a last event on each channel. Once it has come, so has any repeat of an earlier one."""
        for channel in self._load.channels:
            self._load.publish(channel)
        await self._load.settle()

    async def _send(self, request: bytes) -> Answer:
        answers: asyncio.Queue[Answer] = asyncio.Queue()
        self._load.api.send_bytes(request, answers.put_nowait)
        return await answers.get()

    async def _run(self) -> None:
        async with asyncio.TaskGroup() as probes, in_background(publish(self._load, _INTERVAL)):
            while not self._stopping.is_set():
                probes.create_task(self._publish_in_two_parts())
                await self._ping_in_two_parts()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), _PROBE_INTERVAL)

    async def _publish_in_two_parts(self) -> None:
        """On a new connection, as a back end without keep-alive does."""
        load = self._load
        request = request_bytes(load.target, "POST", "events", _LARGE_EVENT)
        with closing(RawClient()) as client:
            try:
                async with asyncio.timeout(load.timeout):
                    await load.target.connect(client)
                    client.send(request[:-1000], HTTP)
                    await asyncio.sleep(_BETWEEN_PARTS)
                    if not client.transport.is_closing():
                        client.transport.write(request[-1000:])
                    await client.answered.wait()
                cause = "refused" if client.refused else "connection lost"
            except OSError as error:
                cause = cause_of(error)
            if not client.accepted:
                load.tally.fail("publish", cause, "a request of 54 KB on a new connection")

    async def _ping_in_two_parts(self) -> None:
        if subscriber := next(self._load.subscribers(), None):
            await subscriber.send_in_two_parts(_LARGE_PING, _BETWEEN_PARTS)


async def _receive(pipe: Connection) -> Any:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(pipe.fileno())
    return pipe.recv()


async def _serve(pipe: Connection, target: Target, timeout: float) -> None:
    async with Load(target, timeout=timeout) as load:
        tenant = _Tenant(load)
        while True:
            pipe.send(await getattr(tenant, await _receive(pipe))())


def _main(pipe: Connection, target: Target, timeout: float) -> None:
    with suppress(EOFError, ConnectionError):
        uvloop.run(_serve(pipe, target, timeout))
