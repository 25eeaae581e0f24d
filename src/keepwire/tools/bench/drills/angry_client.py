"""A refused agent retries flat out, on many connections. Do its neighbours notice?"""

import secrets
from contextlib import AsyncExitStack
from dataclasses import replace

from keepwire.tools.bench.drills import traffic
from keepwire.tools.bench.drills.agent import Agent
from keepwire.tools.bench.drills.calls import Calls, excerpt, succeeded
from keepwire.tools.bench.drills.scene import CannotRun, Drill, Scene
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.drills.watch import Watch

_LISTENERS = 20


async def run(scene: Scene, verdict: Verdict) -> None:
    quiet, loud, retries = Calls(), Calls(), Calls()
    async with (
        Agent(scene) as neighbour,
        Agent(replace(scene, token=scene.refused_token or secrets.token_hex())) as angry,
        Watch(scene.pid, scene.seconds) as watch,
        AsyncExitStack() as stack,
    ):
        await neighbour.introduce()
        body = angry.batch(range(100), samples=200)
        if succeeded(answer := await angry.write(body)):
            raise CannotRun("the angry client's write was accepted; give a --refused-token that is refused")
        verdict.note(f"The angry client is told {answer.cause} ({excerpt(answer)})")

        async def retry() -> None:
            while True:
                await retries.time(angry.write(body))

        await neighbour.write_steadily(quiet, scene.seconds / 3)
        work = [retry() for _ in range(scene.load)]
        if scene.realtime:
            realtime = replace(scene, target=scene.realtime)
            listeners = await stack.enter_async_context(traffic.audience(realtime, _LISTENERS))
            work.append(traffic.publish(listeners, min(1, scene.seconds / 10)))
        async with traffic.meanwhile(*work):
            await neighbour.write_steadily(loud, scene.seconds * 2 / 3)

        verdict.note(f"Its retries of {len(body) // 1000} KB, on {scene.load:,} connections: {retries}")
        verdict.check(quiet.went_well(scene.bearable), f"A neighbour's writes before: {quiet}")
        verdict.check(loud.went_well(scene.bearable), f"A neighbour's writes meanwhile: {loud}")
        if scene.realtime:
            await listeners.settle()
            verdict.note("WebSocket clients meanwhile:")
            verdict.no_damage(listeners.take(), scene.bearable)
        watch.judge_restarts(verdict)


DRILL = Drill(run, seconds=30, load=64, needs=("token",), subject="intake")
