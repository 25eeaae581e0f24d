"""Watches a local process and its descendants: memory, descriptors and restarts."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple, Self

import psutil  # type: ignore[import-untyped]

from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.usage import Usage, usage_of

MB = 1 << 20
_MAX_SAMPLES = 20_000
_RETIRING_SECONDS = 30


class Sample(NamedTuple):
    time: float
    usage: Usage


class Watch:
    """Without a pid it sees nothing, and says so."""

    def __init__(self, pid: int | None, seconds: float) -> None:
        self.pid = pid
        self.samples: list[Sample] = []
        self.restarts = 0
        self._interval = max(0.1, min(seconds / 200, 5), seconds / _MAX_SAMPLES)
        self._seen: set[Any] = set()
        self._lasting: set[Any] = set()  # Seen twice, so not a helper that comes and goes.
        self._retiring: set[Any] = set()
        self._retired_by = 0.0
        self._upgrading = False

    async def __aenter__(self) -> Self:
        self.look()
        self._lasting = self._seen
        self._task = asyncio.create_task(self._keep_looking())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()

    @property
    def memory(self) -> int:
        return self.samples[-1].usage.memory if self.samples else 0

    @contextmanager
    def upgrade(self) -> Iterator[None]:
        """The processes of this moment may end without that being a restart."""
        self.look()
        self._upgrading = True
        try:
            yield
        finally:
            self._upgrading = False
            self._retiring, self._retired_by = self._seen, time.monotonic() + _RETIRING_SECONDS

    def look(self) -> None:
        if self.pid is None or self._upgrading:
            return
        now, family = time.monotonic(), _family(self.pid)
        if now > self._retired_by:
            self._retiring = set()
        self.restarts += len(self._lasting - family - self._retiring)
        self._lasting, self._seen = family & self._seen, family
        two_generations = self._retiring and len(family) > len(self._retiring)
        if family and not two_generations and (usage := usage_of(self.pid)):
            self.samples.append(Sample(now, usage))

    def judge_restarts(self, verdict: Verdict) -> None:
        self.look()
        if self.pid is None:
            verdict.note("Memory and restarts were not watched: give --pid")
            return
        verdict.check(not self.restarts, f"{self.restarts} processes ended or were restarted")
        if memory := [each.usage.memory / MB for each in self.samples]:
            verdict.note(
                f"Memory: {memory[0]:,.0f} MB at first, {max(memory):,.0f} at most, {memory[-1]:,.0f} at last"
            )
        if not self._seen:
            verdict.note(f"Process {self.pid} is gone, and what followed it was not watched")

    def judge_trends(self, verdict: Verdict) -> None:
        if self.pid is None:
            return
        settled = self.samples[len(self.samples) // 5 :]  # Caches and pools fill at first.
        if len(settled) < 8:
            verdict.note("The run was too short to show a trend")
            return
        hours = (settled[-1].time - settled[0].time) * 3 / 4 / 3600  # From the first median to the last.
        for name, values, slack in (
            ("Memory in MB", [each.usage.memory / MB for each in settled], 16),
            ("Descriptors", [each.usage.descriptors for each in settled], 16),
        ):
            steps = quarters(values)
            if not any(steps):
                verdict.note(f"{name} could not be read: run as the server's user")
                continue
            listing, slope = ", ".join(f"{step:,.0f}" for step in steps), (steps[-1] - steps[0]) / hours
            verdict.check(
                not keeps_rising(steps, slack), f"{name}, by quarter: {listing} ({slope:+,.0f} an hour)"
            )

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            self.look()


def quarters(values: Sequence[float]) -> list[float]:
    return [median(values[len(values) * n // 4 : len(values) * (n + 1) // 4]) for n in range(4)]


def keeps_rising(steps: Sequence[float], slack: float) -> bool:
    """A leak rises in every quarter. One step up, or a curve that levels off, is not one."""
    growth = steps[-1] - steps[0]
    return growth > max(slack, steps[0] / 20) and all(b - a > growth / 10 for a, b in pairwise(steps))


def _family(pid: int) -> set[Any]:
    family = set()
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    family.add(process)
    return family
