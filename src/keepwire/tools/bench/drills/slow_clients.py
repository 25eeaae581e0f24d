"""Some clients stop reading a busy channel. Do the others wait, does memory grow, is the loss silent?"""

from keepwire.tools.bench.drills import traffic
from keepwire.tools.bench.drills.base import Drill, Setup
from keepwire.tools.bench.drills.monitor import MB, ProcessMonitor
from keepwire.tools.bench.drills.verdict import Verdict, causes

_FLOOD = 24 * MB  # Several times what the kernels at both ends will hold for one connection.
_HEALTHY = 2


async def run(setup: Setup, verdict: Verdict) -> None:
    async with traffic.subscribed(setup, 1) as load, ProcessMonitor(setup.pid, setup.seconds) as monitor:
        (channel,) = load.channels
        await load.grow(1, setup.load + _HEALTHY)
        stalled = list(channel.subscribers)[_HEALTHY:]
        for subscriber in stalled:
            traffic.stall(subscriber)
        channel.subscribers.difference_update(stalled)  # So that `run` does not wait for their deliveries.
        load.size = traffic.BIG_EVENT
        await load.run(setup.seconds, setup.seconds * load.size / _FLOOD)
        flood = load.take()
        verdict.check_clients(flood, setup.max_p99)

        channel.subscribers.update(subscriber for subscriber in stalled if not subscriber.ended)
        for subscriber in stalled:
            traffic.wake(subscriber)
        await load.settle()
        after, cut_off = load.take(), sum(bool(subscriber.ended) for subscriber in stalled)
        verdict.note(
            f"{cut_off:,} of {len(stalled):,} stalled clients were cut off{causes(after, 'dropped')}"
        )
        verdict.none_failed(after, "delivery", "deliveries to stalled clients went wrong without a close")
        kept, sent = after.received * load.size / max(1, len(stalled)), flood.published * load.size
        verdict.check(
            kept < _FLOOD * 2 / 3,
            f"{kept / MB:.1f} MB were kept for each stalled client, of {sent / MB:.1f} MB sent",
        )
        monitor.judge_restarts(verdict)


DRILL = Drill(run, seconds=30, load=100)
