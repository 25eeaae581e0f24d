"""Drops and reconnects all clients at once, three times. All must get back in, and others see no fault."""

import asyncio
import random
import time
from contextlib import suppress

from keepwire.tools.bench.drills import traffic
from keepwire.tools.bench.drills.base import Drill, Setup
from keepwire.tools.bench.drills.monitor import ProcessMonitor
from keepwire.tools.bench.drills.verdict import Verdict, causes
from keepwire.tools.bench.load import Load
from keepwire.tools.bench.subscriber import Channel

_WAVES = 3
_BYSTANDERS = 10


async def run(setup: Setup, verdict: Verdict) -> None:
    async with (
        traffic.subscribed(setup, _BYSTANDERS) as bystanders,
        traffic.subscribed(setup, setup.load) as crowd,
        ProcessMonitor(setup.pid, setup.seconds) as monitor,
    ):
        verdict.none_failed(crowd.take(), "connect", "connects failed before the first wave")
        for channel in bystanders.channels:
            bystanders.publish(channel)
        async with traffic.in_background(traffic.publish(bystanders, 0.2)):
            for wave in range(1, _WAVES + 1):
                await _wave(wave, crowd, setup.seconds / _WAVES, verdict)
        await bystanders.settle()
        verdict.note("The clients that stayed connected:")
        # Their latency is not judged, because the reconnects keep this process as busy as the server.
        verdict.check_clients(bystanders.take())
        monitor.judge_restarts(verdict)


async def _wave(number: int, crowd: Load, seconds: float, verdict: Verdict) -> None:
    everyone = list(crowd.subscribers())
    for subscriber in everyone:
        subscriber.close()
    start = time.monotonic()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as returns:
            for subscriber in everyone:
                returns.create_task(_come_back(crowd, subscriber.channel))
    back, took = crowd.active, time.monotonic() - start
    for channel in crowd.channels:
        crowd.publish(channel)
    await crowd.settle()
    tally = crowd.take()
    verdict.check(
        back == len(everyone),
        f"Wave {number}: {back:,} of {len(everyone):,} were back after {took:.1f} s, "
        f"with {tally.failed('connect'):,} failed attempts{causes(tally, 'connect')}",
    )
    verdict.check(
        tally.received == back and not tally.failed("dropped") and not tally.failed("delivery"),
        f"Wave {number}: {tally.received:,} of them got the next event"
        + "".join(causes(tally, stage) for stage in ("publish", "dropped", "delivery")),
    )


async def _come_back(crowd: Load, channel: Channel) -> None:
    """As Pusher's clients do: a code from 4000 to 4099 means never to try again."""
    while (cause := (await crowd.subscribe(channel)).ended) and not cause.startswith("code 40"):
        await asyncio.sleep(random.uniform(0.5, 1.5))


DRILL = Drill(run, seconds=90, load=5000)
