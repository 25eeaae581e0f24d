"""Runs the command that upgrades or restarts the server, under load, and counts the damage."""

import asyncio
import time

from keepwire.tools.bench.drills import traffic
from keepwire.tools.bench.drills.scene import Drill, Scene
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.drills.watch import Watch

_INTERVAL = 0.25


async def run(scene: Scene, verdict: Verdict) -> None:
    assert scene.command
    async with traffic.audience(scene, scene.load) as load, Watch(scene.pid, scene.seconds) as watch:
        everyone = list(load.subscribers())
        async with traffic.meanwhile(traffic.publish(load, _INTERVAL), traffic.churn(load, rate=20)):
            await asyncio.sleep(scene.seconds / 3)
            start = time.monotonic()
            with watch.upgrade():
                failure = await traffic.run_command(scene.command)
            outcome = f"failed with {failure}" if failure else "succeeded"
            verdict.check(not failure, f"After {time.monotonic() - start:.1f} s the command {outcome}")
            await asyncio.sleep(scene.seconds * 2 / 3)
        for channel in load.channels:
            load.publish(channel)
        await load.settle()
        stayed = sum(not subscriber.ended for subscriber in everyone)
        verdict.note(f"{stayed:,} of {len(everyone):,} clients kept their connection")
        verdict.no_damage(load.take())
        watch.judge_restarts(verdict)


DRILL = Drill(run, seconds=20, load=2000, needs=("command",))
