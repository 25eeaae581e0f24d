"""Runs one drill, on the server that is given or on one of its own."""

import asyncio
import signal
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from keepwire.tools.bench.drills.base import Drill, Setup
from keepwire.tools.bench.drills.local_server import start_for
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.target import Target


def find(name: str) -> Drill:
    drill: Drill = import_module(f"{__package__}.{name.replace('-', '_')}").DRILL
    return drill


async def perform(
    drill: Drill, target: Target | None, given: Mapping[str, Any], verdict: Verdict, tls: bool = False
) -> None:
    """`given` holds fields of a Setup, and `tls` is for a server of its own. Raises CannotRun."""
    given = {"seconds": drill.seconds, "load": drill.load, **given}
    if target:
        await drill.run(Setup(target, **given), verdict)
        return
    async with drill.start(given, tls) if drill.start else start_for(drill, given, tls) as setup:
        verdict.note(f"Started a server of its own on {setup.target.authority}{', with TLS' if tls else ''}")
        await drill.run(setup, verdict)


async def until_stopped(
    drill: Drill, target: Target | None, given: Mapping[str, Any], verdict: Verdict, tls: bool = False
) -> bool:
    """False if a signal cut it short. Either way, nothing that it started is left."""
    task = asyncio.create_task(perform(drill, target, given, verdict, tls))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        await task
    except asyncio.CancelledError:
        return False
    return True
