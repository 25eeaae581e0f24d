"""A light load for a long time, with churn, slow clients and upgrades. What creeps up?"""

import asyncio
import time

from keepwire.tools.bench.drills import traffic
from keepwire.tools.bench.drills.scene import Drill, Scene
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.drills.watch import MB, Watch
from keepwire.tools.bench.load import Load, sleep_until

_ROUND_SECONDS = 60


async def run(scene: Scene, verdict: Verdict) -> None:
    async with (
        traffic.audience(scene, scene.load) as load,
        Load(scene.target, size=traffic.BIG_EVENT, timeout=scene.timeout) as slow,
        Watch(scene.pid, scene.seconds) as watch,
    ):
        soak = _Soak(scene, verdict, load, slow, watch)
        try:
            async with traffic.meanwhile(
                traffic.publish(load, min(1, soak.round_seconds / 4)),
                traffic.churn(load, rate=max(5, scene.load / 100)),
                soak.keep_one_stalled(),
            ):
                await soak.run_rounds()
            await load.settle()
        finally:  # Ctrl-C after some hours still deserves a verdict.
            soak.judge()


class _Soak:
    def __init__(self, scene: Scene, verdict: Verdict, load: Load, slow: Load, watch: Watch) -> None:
        self.scene, self.verdict, self.load, self.slow, self.watch = scene, verdict, load, slow, watch
        self.round_seconds = min(_ROUND_SECONDS, scene.seconds / 2)
        self.upgrades = self.failed_upgrades = 0

    async def run_rounds(self) -> None:
        start = time.monotonic()
        end = start + self.scene.seconds
        while (now := time.monotonic()) < end - self.round_seconds / 2:
            await asyncio.sleep(self.round_seconds / 2)
            if self.scene.command:
                await self._upgrade(self.scene.command)
            await sleep_until(min(end, now + self.round_seconds))
            await self.load.settle()
            await traffic.fill(self.load, self.scene.load)
            self._report(time.monotonic() - start)
        await sleep_until(end)

    async def keep_one_stalled(self) -> None:
        """Long enough to fill the kernel's buffers and be cut off, and out of step with the upgrades."""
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
        verdict.no_damage(self.load.take())
        verdict.note(f"{slow.connected:,} clients stalled, and the server cut off {slow.failed('dropped'):,}")
        verdict.none_failed(slow, "delivery", "deliveries to stalled clients went wrong")
        verdict.none_failed(slow, "publish", "publishes to stalled clients failed")
        if self.scene.command:
            verdict.check(
                not self.failed_upgrades, f"{self.failed_upgrades} of {self.upgrades} upgrades failed"
            )
        self.watch.judge_restarts(verdict)
        self.watch.judge_trends(verdict)

    async def _upgrade(self, command: str) -> None:
        with self.watch.upgrade():
            failure = await traffic.run_command(command)
        self.upgrades += 1
        if failure:
            self.failed_upgrades += 1
            self.verdict.note(f"Upgrade {self.upgrades} failed: {failure}")

    def _report(self, elapsed: float) -> None:
        tally, watch = self.load.tally, self.watch
        line = (
            f"{elapsed:6.0f} s: {self.load.active:,} connections, {tally.received:,} deliveries, "
            f"{tally.failures.total():,} failures, {self.upgrades} upgrades"
        )
        if watch.samples:
            usage = watch.samples[-1].usage
            line += (
                f", {usage.memory / MB:,.0f} MB, {usage.descriptors:,} descriptors, {watch.restarts} restarts"
            )
        self.verdict.note(line)


DRILL = Drill(run, seconds=24 * 3600, load=500)
