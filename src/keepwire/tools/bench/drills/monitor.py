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


class ProcessMonitor:
    """Samples in the background. Without a pid it takes no samples, and notes that in the verdict."""

    def __init__(self, pid: int | None, seconds: float) -> None:
        self.pid = pid
        self.samples: list[Sample] = []
        self.restarts = 0
        self._interval = max(0.1, min(seconds / 200, 5), seconds / _MAX_SAMPLES)
        self._seen: set[Any] = set()
        self._long_lived: set[Any] = set()  # Seen in two samples. A short-lived child is no restart.
        self._retiring: set[Any] = set()
        self._retired_by = 0.0
        self._upgrading = False

    async def __aenter__(self) -> Self:
        self.sample()
        self._long_lived = self._seen
        self._task = asyncio.create_task(self._keep_sampling())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()

    @property
    def memory(self) -> int:
        return self.samples[-1].usage.memory if self.samples else 0

    @contextmanager
    def upgrade(self) -> Iterator[None]:
        """Wraps an upgrade: the processes that it replaces may exit without counting as restarts."""
        self.sample()
        self._upgrading = True
        try:
            yield
        finally:
            self._upgrading = False
            self._retiring, self._retired_by = self._seen, time.monotonic() + _RETIRING_SECONDS

    def sample(self) -> None:
        if self.pid is None or self._upgrading:
            return
        now, tree = time.monotonic(), _process_tree(self.pid)
        if now > self._retired_by:
            self._retiring = set()
        self.restarts += len(self._long_lived - tree - self._retiring)
        self._long_lived, self._seen = tree & self._seen, tree
        two_generations = self._retiring and len(tree) > len(self._retiring)
        if tree and not two_generations and (usage := usage_of(self.pid)):
            self.samples.append(Sample(now, usage))

    def judge_restarts(self, verdict: Verdict) -> None:
        self.sample()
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

    async def _keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            self.sample()


def quarters(values: Sequence[float]) -> list[float]:
    return [median(values[len(values) * n // 4 : len(values) * (n + 1) // 4]) for n in range(4)]


def keeps_rising(steps: Sequence[float], slack: float) -> bool:
    """A leak rises in every quarter. One step up, or a curve that levels off, is not one."""
    growth = steps[-1] - steps[0]
    return growth > max(slack, steps[0] / 20) and all(b - a > growth / 10 for a, b in pairwise(steps))


def _process_tree(pid: int) -> set[Any]:
    tree = set()
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    tree.add(process)
    return tree
