"""A light load for a long time, with churn, slow clients and upgrades. Looks for leaks."""

import asyncio
import time

from keepwire.tools.bench.drills import traffic
from keepwire.tools.bench.drills.base import Drill, Setup
from keepwire.tools.bench.drills.monitor import MB, ProcessMonitor
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.load import Load, sleep_until

_ROUND_SECONDS = 60


async def run(setup: Setup, verdict: Verdict) -> None:
    async with (
        traffic.subscribed(setup, setup.load) as load,
        Load(setup.target, size=traffic.BIG_EVENT, timeout=setup.timeout) as slow,
        ProcessMonitor(setup.pid, setup.seconds) as monitor,
    ):
        soak = _Soak(setup, verdict, load, slow, monitor)
        try:
            async with traffic.in_background(
                traffic.publish(load, min(1, soak.round_seconds / 4)),
                traffic.churn(load, rate=max(5, setup.load / 100)),
                soak.keep_one_stalled(),
            ):
                await soak.run_rounds()
            await load.settle()
        finally:  # Ctrl-C after some hours still deserves a verdict.
            soak.judge()


class _Soak:
    def __init__(
        self, setup: Setup, verdict: Verdict, load: Load, slow: Load, monitor: ProcessMonitor
    ) -> None:
        self.setup, self.verdict, self.load, self.slow, self.monitor = setup, verdict, load, slow, monitor
        self.round_seconds = min(_ROUND_SECONDS, setup.seconds / 2)
        self.upgrades = self.failed_upgrades = 0

    async def run_rounds(self) -> None:
        start = time.monotonic()
        end = start + self.setup.seconds
        while (now := time.monotonic()) < end - self.round_seconds / 2:
            await asyncio.sleep(self.round_seconds / 2)
            if self.setup.command:
                await self._upgrade(self.setup.command)
            await sleep_until(min(end, now + self.round_seconds))
            await self.load.settle()
            await traffic.fill(self.load, self.setup.load)
            self._report(time.monotonic() - start)
        await sleep_until(end)

    async def keep_one_stalled(self) -> None:
        """Each client stalls long enough to be disconnected. The period differs from that of the upgrades."""
        channel = self.slow.add_channel()
        while True:
            subscriber = await self.slow.subscribe(channel)
            traffic.stall(subscriber)
            await self.slow.schedule(self.round_seconds * 0.7, 0.05)
            traffic.wake(subscriber)
            await self.slow.settle()
            subscriber.close()

    def judge(self) -> None:
        verdict, slow = self.verdict, self.slow.take()
        verdict.check_clients(self.load.take())
        verdict.note(f"{slow.connected:,} clients stalled, and the server cut off {slow.failed('dropped'):,}")
        verdict.none_failed(slow, "delivery", "deliveries to stalled clients went wrong")
        verdict.none_failed(slow, "publish", "publishes to stalled clients failed")
        if self.setup.command:
            verdict.check(
                not self.failed_upgrades, f"{self.failed_upgrades} of {self.upgrades} upgrades failed"
            )
        self.monitor.judge_restarts(verdict)
        self.monitor.judge_trends(verdict)

    async def _upgrade(self, command: str) -> None:
        with self.monitor.upgrade():
            failure = await traffic.run_command(command)
        self.upgrades += 1
        if failure:
            self.failed_upgrades += 1
            self.verdict.note(f"Upgrade {self.upgrades} failed: {failure}")

    def _report(self, elapsed: float) -> None:
        tally, monitor = self.load.tally, self.monitor
        line = (
            f"{elapsed:6.0f} s: {self.load.active:,} connections, {tally.received:,} deliveries, "
            f"{tally.failures.total():,} failures, {self.upgrades} upgrades"
        )
        if monitor.samples:
            usage = monitor.samples[-1].usage
            line += f", {usage.memory / MB:,.0f} MB, {usage.descriptors:,} descriptors"
            line += f", {monitor.restarts} restarts"
        self.verdict.note(line)


DRILL = Drill(run, seconds=24 * 3600, load=500)
