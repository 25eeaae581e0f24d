"""The kinds of traffic that several realtime drills share."""

import asyncio
import os
import random
import signal
import socket
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from tempfile import TemporaryFile
from typing import Any

from keepwire.system.sockets import raise_descriptor_limit
from keepwire.tools.bench.drills.base import CannotRun, Setup
from keepwire.tools.bench.drills.calls import excerpt
from keepwire.tools.bench.drills.verdict import causes
from keepwire.tools.bench.load import Load, sleep_until
from keepwire.tools.bench.subscriber import Subscriber

BIG_EVENT = 9000  # Pusher allows 10 KB.
SMALL_EVENT = b'{"name":"drill","channels":["drill"],"data":"{}"}'
_CHANNELS = 20
_COMMAND_SECONDS = 300


@asynccontextmanager
async def subscribed(setup: Setup, connections: int) -> AsyncIterator[Load]:
    """A Load with that many subscribers, spread over a few channels."""
    if (limit := raise_descriptor_limit()) < setup.load * 1.5 + 100:
        raise CannotRun(f"this process may open {limit:,} files; raise `ulimit -Hn` or lower --load")
    async with Load(setup.target, timeout=setup.timeout) as load:
        await fill(load, connections)
        if not load.active:
            raise CannotRun(f"no client could subscribe{causes(load.tally, 'connect')}")
        # Report a mistyped id or secret now, and not as the server's fault at the end of a long run.
        if (answer := await load.api.request("POST", "events", SMALL_EVENT)).status in (401, 403, 404):
            raise CannotRun(f"a single publish failed: {answer.cause} ({excerpt(answer)})")
        yield load


async def fill(load: Load, connections: int) -> None:
    channels = min(connections, _CHANNELS)
    fanout, rest = divmod(connections, channels)
    await load.grow(channels, fanout, rate=1000)
    await asyncio.gather(*(load.subscribe(c) for c in load.channels[:rest] if len(c.subscribers) <= fanout))


@asynccontextmanager
async def in_background(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs the coroutines as tasks while the block runs, and cancels them when it ends."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome


async def publish(load: Load, interval: float) -> None:
    await load.schedule(float("inf"), interval)


async def churn(load: Load, rate: float, stay: float = 1) -> None:
    """Visitors join the load's channels, and leave again without a close frame."""

    async def visit() -> None:
        visitor = await load.subscribe(random.choice(load.channels))
        try:
            await asyncio.sleep(random.uniform(0, 2 * stay))
        finally:
            visitor.close()

    due = time.monotonic()
    async with asyncio.TaskGroup() as visits:
        while True:
            visits.create_task(visit())
            due = max(due + 1 / rate, time.monotonic() - 1)  # When behind, catch up by a second at most.
            await sleep_until(due)


def stall(subscriber: Subscriber) -> None:
    """Stops reading. The receive buffer is made small, so that unread events pile up in the server."""
    if not subscriber.ended:
        subscriber.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        subscriber.transport.pause_reading()


def wake(subscriber: Subscriber) -> None:
    if not subscriber.ended:
        subscriber.transport.resume_reading()


async def run_command(command: str) -> str | None:
    """Runs the user's shell command. Returns how it failed, if it did."""
    # A file, because a server that the command starts would inherit a pipe and keep it open.
    with TemporaryFile() as output:
        process = await asyncio.create_subprocess_shell(
            command, stdin=asyncio.subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = await asyncio.wait_for(process.wait(), _COMMAND_SECONDS)
        except TimeoutError:
            return f"it was still running after {_COMMAND_SECONDS} s"
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        output.seek(max(0, output.seek(0, os.SEEK_END) - 300))
        return f"exit status {status}: {output.read().decode(errors='replace').strip()}" if status else None
