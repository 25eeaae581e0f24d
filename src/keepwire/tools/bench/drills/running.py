"""Runs one drill, on the server that is given or on one of its own."""

import asyncio
import signal
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from keepwire.tools.bench.drills.own import own_scene
from keepwire.tools.bench.drills.scene import Drill, Scene
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.target import Target


def find(name: str) -> Drill:
    drill: Drill = import_module(f"{__package__}.{name.replace('-', '_')}").DRILL
    return drill


async def perform(drill: Drill, target: Target | None, given: Mapping[str, Any], verdict: Verdict) -> None:
    """`given` holds fields of a Scene. Raises CannotRun."""
    given = {"seconds": drill.seconds, "load": drill.load, **given}
    if target:
        await drill.run(Scene(target, **given), verdict)
        return
    async with own_scene(drill, given) as scene:
        verdict.note(f"Started a server of its own on {scene.target.authority}")
        await drill.run(scene, verdict)


async def until_stopped(
    drill: Drill, target: Target | None, given: Mapping[str, Any], verdict: Verdict
) -> bool:
    """False if a signal cut it short. Either way, nothing that it started is left."""
    task = asyncio.create_task(perform(drill, target, given, verdict))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        await task
    except asyncio.CancelledError:
        return False
    return True
