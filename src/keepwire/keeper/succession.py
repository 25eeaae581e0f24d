"""One attempt to replace every child with the code now installed. docs/upgrades.md tells the whole story.

Everything that can fail is tried before the first worker commits, and until then nothing has changed.
"""

import asyncio
import json
import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keepwire.keeper.estate import Estate, Plan
from keepwire.keeper.processes import Family, Process
from keepwire.system.errors import UpgradeError
from keepwire.system.handover import claim, open_ends

_COMMIT_SECONDS = 15.0  # The old worker gives up much sooner, unless it is the one that hangs.


@dataclass
class _Handover:
    old: Process
    new: Process
    token: int


class Succession:
    def __init__(self, estate: Estate, family: Family, posts: dict[str, Process]) -> None:
        self._estate = estate
        self._family = family
        self._posts = posts
        self._handovers: list[_Handover] = []
        self._understudies: list[Process] = []
        self._step = ""
        self.frozen: Process | None = None

    def contests(self, name: str) -> bool:
        """Whether the post may be about to pass to a new worker, so that nobody else must be started."""
        return any(handover.old.name == name for handover in self._handovers)

    async def run(self) -> dict[str, Any]:
        """Returns the report, with the estate now under the new plan, or raises UpgradeError."""
        old_plan, limit = self._estate.plan, self._estate.plan["settings"]["start_timeout"]
        try:
            try:
                async with asyncio.timeout(limit):
                    plan = await self._prepare()
            except TimeoutError:
                raise UpgradeError(f"timed out after {limit:g} s while {self._step}") from None
            reports = [await self._commit(handover) for handover in tuple(self._handovers)]
            self._estate.plan = plan
            replaced = [self._posts[process.name] for process in self._understudies]
            self._posts.update({process.name: process for process in self._understudies})
            self._understudies = replaced
        finally:
            for handover in tuple(self._handovers):
                self._decide(handover)
            await self._family.end(self._understudies, signal.SIGTERM, old_plan["settings"]["stop_grace"])
        return {
            "from_version": old_plan["version"],
            "to_version": plan["version"],
            "python": plan["python"],
            "connections": sum(report.get("connections", 0) for report in reports),
            "pause_ms": max(report.get("pause_ms", 0) for report in reports),
        }

    async def _prepare(self) -> Plan:
        estate, family = self._estate, self._family
        self._step = "the new version read its configuration"
        # Afresh, since it may be a link that now leads to the new release.
        os.chdir(estate.plan["directory"] if Path(estate.plan["directory"]).is_dir() else "/")
        output = await family.run("the new version", [*estate.plan["launch"], "--print-plan"])
        try:
            plan: Plan = json.loads(output.splitlines()[-1])
        except (ValueError, IndexError):
            raise UpgradeError("the new version did not answer with a plan") from None
        if changed := [
            name for name, value in estate.plan["fixed"].items() if plan["fixed"].get(name, value) != value
        ]:
            raise UpgradeError(
                f"{' and '.join(changed)} cannot change in an upgrade; restart the server for that"
            )

        self._step = "the new keeper was tried"
        command, fd = replace(estate, plan=plan).bequeath()
        try:
            await family.run("the new keeper", [*command, "--dry-run"], [fd])
        finally:
            os.close(fd)

        # One at a time: they may share a core with a worker that is serving.
        for name in plan["programs"]:
            await self._start_understudy(name, plan)
        for old in [process for process in self._posts.values() if process.is_worker]:
            await self._prepare_worker(old, plan)
        for process in (*self._understudies, *(handover.new for handover in self._handovers)):
            _check_alive(process)
        return plan

    async def _start_understudy(self, name: str, plan: Plan) -> None:
        self._step = f"the new {name} started"
        process = self._family.start(name, plan)
        self._understudies.append(process)
        await self._family.until(lambda: process.ready or process.ending)
        _check_alive(process)

    async def _prepare_worker(self, old: Process, plan: Plan) -> None:
        self._step = f"the new {old.name} started and copied the connections"
        if not old.ready:
            raise UpgradeError(f"{old.name} is being restarted; try again")
        old_end, new_end = open_ends()
        try:
            new = self._family.start(old.name, plan, new_end)
            self._handovers.append(_Handover(old, new, os.dup(old_end.token)))
            old.heard = {"ready": {}}
            old.order("prepare", old_end)
        finally:
            for fd in (*old_end, *new_end):
                os.close(fd)
        await self._family.until(
            lambda: old.heard.keys() & {"prepared", "failed"} or old.ending or new.ending
        )
        if "prepared" not in old.heard:
            raise await self._failure(old, new)

    async def _commit(self, handover: _Handover) -> dict[str, Any]:
        old, new = handover.old, handover.new
        self.frozen = old
        old.order("commit")
        await self._family.until(lambda: new.ready or new.ending or "failed" in old.heard, _COMMIT_SECONDS)
        self.frozen = None
        if not self._decide(handover):
            raise await self._failure(old, new)
        await self._family.end([old], None, 2.0)
        if not new.ready:
            await self._family.until(lambda: new.ready or new.ending, 2.0)
        if not new.ready:
            new.signal(signal.SIGKILL)
            raise UpgradeError(f"the new {new.name} failed after the commit, and its connections are lost")
        return old.heard.get("retired", {})

    def _decide(self, handover: _Handover) -> bool:
        """Asks the token who owns the connections, and sees that the other one is out of the way."""
        committed = not claim(handover.token)
        os.close(handover.token)
        self._handovers.remove(handover)
        if committed:
            self._posts[handover.new.name] = handover.new
        else:
            handover.new.signal(signal.SIGKILL)  # Not TERM: it must not say goodbye to anyone.
            handover.old.order("abort")
        return committed

    async def _failure(self, old: Process, new: Process) -> UpgradeError:
        await self._family.until(lambda: new.ending, 1.0)
        if old.ending:
            return UpgradeError(f"the old {old.name} {old.ending} during the upgrade")
        if new.last_words or (new.ending and "failed" not in old.heard):
            return _death_of(new)
        return UpgradeError(old.heard.get("failed", {}).get("error", f"{old.name} stopped answering"))


def _check_alive(process: Process) -> None:
    if process.ending:
        raise _death_of(process)


def _death_of(process: Process) -> UpgradeError:
    return UpgradeError(f"the new {process.name} {process.ending}:\n{process.last_words}".rstrip(":\n"))
