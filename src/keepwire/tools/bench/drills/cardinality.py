"""Series and their churn rise while the request rate stays the same. Finds the back end's capacity."""

import asyncio
import time

from keepwire.tools.bench.drills.agent import WRITES_A_SECOND, Agent, left_out
from keepwire.tools.bench.drills.base import CannotRun, Drill, Setup
from keepwire.tools.bench.drills.calls import Calls
from keepwire.tools.bench.drills.monitor import MB, ProcessMonitor
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.load import sleep_until

_STEPS = 6  # Each has twice the series of the one before.
_CHURN = 0.05  # The share of series that a step replaces grows by this much with each step.
_MAX_BATCH = 50_000


class _Step:
    """Two scrapes. The second has lost the oldest series, and gained as many new ones."""

    def __init__(self, first: int, series: int, churn: float) -> None:
        self.series, self.replaced = series, round(series * churn)
        self.scrapes = [range(start, start + series) for start in (first, first + self.replaced)]
        self.calls = Calls()
        self.left_out = ""

    async def run(self, agent: Agent, writes: int) -> None:
        start = time.monotonic()
        shares = [scrape[part::writes] for scrape in self.scrapes for part in range(writes)]
        async with asyncio.TaskGroup() as group:
            for turn, share in enumerate(shares):
                body = agent.batch(share)
                await sleep_until(start + turn / WRITES_A_SECOND)
                group.create_task(self._write(agent, body))
                await asyncio.sleep(0)

    async def _write(self, agent: Agent, body: bytes) -> None:
        answer = await self.calls.time(agent.write(body))
        self.left_out = self.left_out or left_out(answer)


async def run(setup: Setup, verdict: Verdict) -> None:
    writes = max(1, round(setup.seconds / _STEPS / 2 * WRITES_A_SECOND))
    if setup.load > writes * _MAX_BATCH:
        raise CannotRun(f"in that --duration it can send {writes * _MAX_BATCH:,} series; give it longer")
    async with Agent(setup) as agent, ProcessMonitor(setup.pid, setup.seconds) as monitor:
        await agent.check_access()
        last_passed, ending = None, "all that was tried; raise --load to find the limit"
        for number in range(_STEPS):
            first = last_passed.scrapes[-1].start if last_passed else 0
            step = _Step(first, max(1, setup.load >> (_STEPS - 1 - number)), _CHURN * number)
            await step.run(agent, writes)
            if not _judge(step, setup, monitor, verdict):
                ending = f"and the step of {step.series:,} failed"
                break
            if step.left_out:
                ending = f"and then the server began to leave series out ({step.left_out})"
                break
            last_passed = step
        monitor.judge_restarts(verdict)
        if last_passed and setup.read_token:
            missing = await agent.look_for(last_passed.scrapes[-1][-1], 3 * setup.timeout)
            outcome = f"cannot be read back: {missing}" if missing else "can be read back"
            verdict.check(not missing, f"The newest series that was accepted {outcome}")
        active, in_all = (last_passed.series, last_passed.scrapes[-1].stop) if last_passed else (0, 0)
        verdict.note(f"Capacity: {active:,} series at once ({in_all:,} with their churn), {ending}")


def _judge(step: _Step, setup: Setup, monitor: ProcessMonitor, verdict: Verdict) -> bool:
    monitor.sample()
    evidence = f"{step.series:,} series, {step.replaced:,} replaced: {step.calls}"
    if monitor.samples:
        evidence += f"; {monitor.memory / MB:,.0f} MB, {monitor.restarts} restarts"
    return verdict.check(step.calls.went_well(setup.timeout) and not monitor.restarts, evidence)


DRILL = Drill(run, seconds=60, load=200_000, needs=("token",), subject="backend")
