"""Runs the command that upgrades or restarts the server, under load, and counts the damage."""

import asyncio
import time

from keepwire.tools.bench.drills import traffic
from keepwire.tools.bench.drills.base import Drill, Setup
from keepwire.tools.bench.drills.monitor import ProcessMonitor
from keepwire.tools.bench.drills.verdict import Verdict

_INTERVAL = 0.25


async def run(setup: Setup, verdict: Verdict) -> None:
    assert setup.command
    async with (
        traffic.subscribed(setup, setup.load) as load,
        ProcessMonitor(setup.pid, setup.seconds) as monitor,
    ):
        everyone = list(load.subscribers())
        async with traffic.in_background(traffic.publish(load, _INTERVAL), traffic.churn(load, rate=20)):
            await asyncio.sleep(setup.seconds / 3)
            start = time.monotonic()
            with monitor.upgrade():
                failure = await traffic.run_command(setup.command)
            outcome = f"failed with {failure}" if failure else "succeeded"
            verdict.check(not failure, f"After {time.monotonic() - start:.1f} s the command {outcome}")
            await asyncio.sleep(setup.seconds * 2 / 3)
        for channel in load.channels:
            load.publish(channel)
        await load.settle()
        stayed = sum(not subscriber.ended for subscriber in everyone)
        verdict.note(f"{stayed:,} of {len(everyone):,} clients kept their connection")
        verdict.check_clients(load.take())
        monitor.judge_restarts(verdict)


DRILL = Drill(run, seconds=20, load=2000, needs=("command",))
