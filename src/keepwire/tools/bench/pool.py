"""A Load in each of several processes. A channel and all its subscribers stay in one of them."""

import asyncio
import gc
import multiprocessing
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self

import uvloop

from keepwire.tools.bench.load import Load
from keepwire.tools.bench.tally import Tally
from keepwire.tools.bench.target import Target

_POLL = 0.25


class LoadProcessError(Exception):
    pass


class LoadPool:
    """`grow` and `run` are those of Load. Several times a second they yield what was newly counted."""

    def __init__(self, target: Target, processes: int = 1, **options: Any) -> None:
        self.active = 0
        self._pipes: list[Connection] = []
        self._processes = []
        context = multiprocessing.get_context("spawn")
        for _ in range(processes):
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs, target, options), daemon=True)
            start_without_sigint(process)
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()

    def grow(self, channels: int, fanout: int = 1, rate: float = 2000) -> Iterator[Tally]:
        count = len(self._pipes)
        shares = [len(range(index, channels, count)) for index in range(count)]
        return self._follow([("grow", share, fanout, rate / min(count, channels)) for share in shares])

    def run(self, seconds: float, interval: float) -> Iterator[Tally]:
        return self._follow([("run", seconds, interval)] * len(self._pipes))

    def _follow(self, commands: list[Any]) -> Iterator[Tally]:
        while True:
            try:
                for pipe, command in zip(self._pipes, commands, strict=True):
                    pipe.send(command)
                tallies, active, busy = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
            except (EOFError, OSError):
                raise LoadProcessError("a load process ended unexpectedly") from None
            self.active = sum(active)
            yield total(tallies)
            if not any(busy):
                return
            commands = [None] * len(commands)
            time.sleep(_POLL)


def total(tallies: Iterable[Tally]) -> Tally:
    result = Tally()
    for tally in tallies:
        result.add(tally)
    return result


def start_without_sigint(process: BaseProcess) -> None:
    """Starts it with SIGINT blocked, so that the parent alone handles Ctrl-C and reports partial results."""
    resource_tracker.ensure_running()  # Start it first: starting it unblocks SIGINT.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _work(pipe: Connection, target: Target, options: dict[str, Any]) -> None:
    with suppress(EOFError, ConnectionError):
        uvloop.run(_run_commands(pipe, target, options))


async def _run_commands(pipe: Connection, target: Target, options: dict[str, Any]) -> None:
    asked = asyncio.Event()
    asyncio.get_running_loop().add_reader(pipe.fileno(), asked.set)
    async with Load(target, **options) as load:
        while await asked.wait():
            asked.clear()
            if not pipe.poll():
                continue
            if command := pipe.recv():
                gc.freeze()  # A collection that walked every connection would show as the server's latency.
                task = asyncio.create_task(getattr(load, command[0])(*command[1:]))
            if task.done():
                task.result()
            pipe.send((load.take(), load.active, not task.done()))
