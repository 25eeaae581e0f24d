"""Series and their churn rise while the request rate stays the same. How many does the back end bear?"""

import asyncio
import time

from keepwire.tools.bench.drills.agent import WRITES_A_SECOND, Agent, left_out
from keepwire.tools.bench.drills.calls import Calls
from keepwire.tools.bench.drills.scene import CannotRun, Drill, Scene
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.drills.watch import MB, Watch
from keepwire.tools.bench.load import sleep_until

_STEPS = 6  # Each has twice the series of the one before,
_CHURN = 0.05  # and replaces this much more of them.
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


async def run(scene: Scene, verdict: Verdict) -> None:
    writes = max(1, round(scene.seconds / _STEPS / 2 * WRITES_A_SECOND))
    if scene.load > writes * _MAX_BATCH:
        raise CannotRun(f"in that --duration it can send {writes * _MAX_BATCH:,} series; give it longer")
    async with Agent(scene) as agent, Watch(scene.pid, scene.seconds) as watch:
        await agent.introduce()
        borne, ending = None, "all that was tried; raise --load to find the limit"
        for number in range(_STEPS):
            first = borne.scrapes[-1].start if borne else 0
            step = _Step(first, max(1, scene.load >> (_STEPS - 1 - number)), _CHURN * number)
            await step.run(agent, writes)
            if not _judge(step, scene, watch, verdict):
                ending = f"and the step of {step.series:,} failed"
                break
            if step.left_out:
                ending = f"and then the server began to leave series out ({step.left_out})"
                break
            borne = step
        watch.judge_restarts(verdict)
        if borne and scene.read_token:
            missing = await agent.look_for(borne.scrapes[-1][-1], 3 * scene.timeout)
            outcome = f"cannot be read back: {missing}" if missing else "can be read back"
            verdict.check(not missing, f"The newest series that was accepted {outcome}")
        active, in_all = (borne.series, borne.scrapes[-1].stop) if borne else (0, 0)
        verdict.note(f"Capacity: {active:,} series at once ({in_all:,} with their churn), {ending}")


def _judge(step: _Step, scene: Scene, watch: Watch, verdict: Verdict) -> bool:
    watch.look()
    evidence = f"{step.series:,} series, {step.replaced:,} replaced: {step.calls}"
    if watch.samples:
        evidence += f"; {watch.memory / MB:,.0f} MB, {watch.restarts} restarts"
    return verdict.check(step.calls.went_well(scene.timeout) and not watch.restarts, evidence)


DRILL = Drill(run, seconds=60, load=200_000, needs=("token",), subject="backend")
