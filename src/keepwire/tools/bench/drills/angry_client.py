"""A refused agent retries flat out, on many connections. Do its neighbours notice?"""

import secrets
from contextlib import AsyncExitStack
from dataclasses import replace

from keepwire.tools.bench.drills import traffic
from keepwire.tools.bench.drills.agent import Agent
from keepwire.tools.bench.drills.base import CannotRun, Drill, Setup
from keepwire.tools.bench.drills.calls import Calls, excerpt, succeeded
from keepwire.tools.bench.drills.monitor import ProcessMonitor
from keepwire.tools.bench.drills.verdict import Verdict

_LISTENERS = 20


async def run(setup: Setup, verdict: Verdict) -> None:
    quiet, loud, retries = Calls(), Calls(), Calls()
    async with (
        Agent(setup) as neighbour,
        Agent(replace(setup, token=setup.refused_token or secrets.token_hex())) as angry,
        ProcessMonitor(setup.pid, setup.seconds) as monitor,
        AsyncExitStack() as stack,
    ):
        await neighbour.check_access()
        body = angry.batch(range(100), samples=200)
        if succeeded(answer := await angry.write(body)):
            raise CannotRun("the angry client's write was accepted; give a --refused-token that is refused")
        verdict.note(f"The angry client is told {answer.cause} ({excerpt(answer)})")

        async def retry() -> None:
            while True:
                await retries.time(angry.write(body))

        await neighbour.write_steadily(quiet, setup.seconds / 3)
        work = [retry() for _ in range(setup.load)]
        if setup.realtime:
            realtime = replace(setup, target=setup.realtime)
            listeners = await stack.enter_async_context(traffic.subscribed(realtime, _LISTENERS))
            work.append(traffic.publish(listeners, min(1, setup.seconds / 10)))
        async with traffic.in_background(*work):
            await neighbour.write_steadily(loud, setup.seconds * 2 / 3)

        verdict.note(f"Its retries of {len(body) // 1000} KB, on {setup.load:,} connections: {retries}")
        verdict.check(quiet.went_well(setup.max_p99), f"A neighbour's writes before: {quiet}")
        verdict.check(loud.went_well(setup.max_p99), f"A neighbour's writes meanwhile: {loud}")
        if setup.realtime:
            await listeners.settle()
            verdict.note("WebSocket clients meanwhile:")
            verdict.check_clients(listeners.take(), setup.max_p99)
        monitor.judge_restarts(verdict)


DRILL = Drill(run, seconds=30, load=64, needs=("token",), subject="intake")
