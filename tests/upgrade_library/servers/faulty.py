"""The echo example, with one process signalled at one step of an upgrade, as settings.json says."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import echo

from keepwire.system import giver, handover
from keepwire.upgrade import AsyncUpgrader, _supervision

folder = Path(sys.argv[1])


def settings():
    return json.loads((folder / "settings.json").read_text())


def reach(step):
    fault = settings()
    if fault.get("step") != step:
        return
    if "signal" not in fault:
        raise ValueError(f"bad {step}")
    victim = os.getppid() if fault.get("parent") else os.getpid()
    (folder / "victim").write_text(str(victim))
    os.kill(victim, signal.Signals[fault["signal"]])
    if fault.get("then_raise"):
        raise ValueError(f"bad {step}")


def instrument(owner, name, before=None, after=None):
    original = getattr(owner, name)

    def instrumented(*arguments):
        reach(before or "nothing")
        result = original(*arguments)
        reach(after or "nothing")
        return result

    setattr(owner, name, instrumented)


def report(link, kind, text="", original=handover._report):
    if kind == handover.Kind.COMMITTED:
        reach("token taken")
    original(link, kind, text)


reach("start")
instrument(handover.Taker, "greet", after="greeted")
instrument(AsyncUpgrader, "ready", before="inherited")
instrument(echo.Echo, "restore", before="snapshot received", after="restored")
instrument(echo.Echo, "prepare", before="prepare")
instrument(echo.Echo, "save", after="save")
instrument(giver.Giver, "finish", after="finish")
instrument(_supervision.Supervision, "trying", after="spawn")
handover._report = report

if settings().get("uvloop"):
    from uvloop import run
else:
    run = asyncio.run
try:
    run(echo.serve(0, str(folder / "control"), echo.Echo(), **settings().get("options", {})))
finally:
    print("cleaning up", flush=True)
