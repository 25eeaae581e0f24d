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

from keepwire.keeper.processes import Process, ProcessTable
from keepwire.keeper.state import KeeperState, LaunchPlan
from keepwire.system.errors import UpgradeError
from keepwire.system.handover import claim, open_ends

_COMMIT_SECONDS = 15.0  # The old worker gives up much sooner, unless it is the one that hangs.


@dataclass
class _Handover:
    old: Process
    new: Process
    token: int


class Upgrade:
    def __init__(self, state: KeeperState, processes: ProcessTable, children: dict[str, Process]) -> None:
        self._state = state
        self._processes = processes
        self._children = children
        self._handovers: list[_Handover] = []
        self._standbys: list[Process] = []  # The new console and intake, running beside the old ones.
        self._step = ""
        self.frozen: Process | None = None

    def is_handing_over(self, name: str) -> bool:
        """Whether a new worker may be about to replace this child, which must then not be restarted."""
        return any(handover.old.name == name for handover in self._handovers)

    async def run(self) -> dict[str, Any]:
        """Returns the report, with the state now under the new plan, or raises UpgradeError."""
        old_plan, limit = self._state.plan, self._state.plan["settings"]["start_timeout"]
        try:
            try:
                async with asyncio.timeout(limit):
                    plan = await self._prepare()
            except TimeoutError:
                raise UpgradeError(f"timed out after {limit:g} s while {self._step}") from None
            reports = [await self._commit(handover) for handover in tuple(self._handovers)]
            self._state.plan = plan
            replaced = [self._children[process.name] for process in self._standbys]
            self._children.update({process.name: process for process in self._standbys})
            self._standbys = replaced
            self._drop_unplanned(old_plan, plan)
        finally:
            for handover in tuple(self._handovers):
                self._decide(handover)
            await self._processes.end(self._standbys, signal.SIGTERM, old_plan["settings"]["stop_grace"])
        return {
            "from_version": old_plan["version"],
            "to_version": plan["version"],
            "python": plan["python"],
            "connections": sum(report.get("connections", 0) for report in reports),
            "pause_ms": max(report.get("pause_ms", 0) for report in reports),
        }

    def _drop_unplanned(self, old_plan: LaunchPlan, plan: LaunchPlan) -> None:
        """An earlier release may know neither a port nor a program of ours."""
        for name in old_plan["listeners"].keys() - plan["listeners"].keys():
            for fd in self._state.listeners.pop(name):
                os.close(fd)
        self._standbys += [self._children.pop(name) for name in {*old_plan["programs"]} - {*plan["programs"]}]

    async def _prepare(self) -> LaunchPlan:
        state, processes = self._state, self._processes
        self._step = "the new version read its configuration"
        # Afresh, since it may be a symlink that now leads to the new release.
        os.chdir(state.plan["directory"] if Path(state.plan["directory"]).is_dir() else "/")
        output = await processes.run("the new version", [*state.plan["launch"], "--print-plan"])
        try:
            plan: LaunchPlan = json.loads(output.splitlines()[-1])
        except (ValueError, IndexError):
            raise UpgradeError("the new version did not answer with a plan") from None
        if changed := [
            name for name, value in state.plan["fixed"].items() if plan["fixed"].get(name, value) != value
        ]:
            raise UpgradeError(
                f"{' and '.join(changed)} cannot change in an upgrade; restart the server for that"
            )

        self._step = "the new keeper was tried"
        command, fd = replace(state, plan=plan).keeper_command()
        try:
            await processes.run("the new keeper", [*command, "--dry-run"], [fd])
        finally:
            os.close(fd)

        # One at a time: they may share a core with a worker that is serving.
        for name in plan["programs"]:
            await self._start_standby(name, plan)
        for old in [process for process in self._children.values() if process.is_worker]:
            await self._prepare_worker(old, plan)
        for process in (*self._standbys, *(handover.new for handover in self._handovers)):
            _check_alive(process)
        return plan

    async def _start_standby(self, name: str, plan: LaunchPlan) -> None:
        self._step = f"the new {name} started"
        process = self._processes.start(name, plan)
        self._standbys.append(process)
        await self._processes.until(lambda: process.ready or process.exit_reason)
        _check_alive(process)

    async def _prepare_worker(self, old: Process, plan: LaunchPlan) -> None:
        self._step = f"the new {old.name} started and copied the connections"
        if not old.ready:
            raise UpgradeError(f"{old.name} is being restarted; try again")
        old_end, new_end = open_ends()
        try:
            new = self._processes.start(old.name, plan, new_end)
            self._handovers.append(_Handover(old, new, os.dup(old_end.token)))
            old.received = {"ready": {}}
            old.order("prepare", old_end)
        finally:
            for fd in (*old_end, *new_end):
                os.close(fd)
        await self._processes.until(
            lambda: old.received.keys() & {"prepared", "failed"} or old.exit_reason or new.exit_reason
        )
        if "prepared" not in old.received:
            raise await self._failure(old, new)

    async def _commit(self, handover: _Handover) -> dict[str, Any]:
        old, new = handover.old, handover.new
        self.frozen = old
        old.order("commit")
        await self._processes.until(
            lambda: new.ready or new.exit_reason or "failed" in old.received, _COMMIT_SECONDS
        )
        self.frozen = None
        if not self._decide(handover):
            raise await self._failure(old, new)
        await self._processes.end([old], None, 2.0)
        if not new.ready:
            await self._processes.until(lambda: new.ready or new.exit_reason, 2.0)
        if not new.ready:
            new.signal(signal.SIGKILL)
            raise UpgradeError(f"the new {new.name} failed after the commit, and its connections are lost")
        return old.received.get("retired", {})

    def _decide(self, handover: _Handover) -> bool:
        """End a handover: abort it unless the new worker has committed. Returns whether it had."""
        committed = not claim(handover.token)
        os.close(handover.token)
        self._handovers.remove(handover)
        if committed:
            self._children[handover.new.name] = handover.new
        else:
            handover.new.signal(signal.SIGKILL)  # Not TERM: a drain would close the old worker's clients.
            handover.old.order("abort")
        return committed

    async def _failure(self, old: Process, new: Process) -> UpgradeError:
        await self._processes.until(lambda: new.exit_reason, 1.0)
        if old.exit_reason:
            return UpgradeError(f"the old {old.name} {old.exit_reason} during the upgrade")
        if old.received.get("failed", {}).get("refused"):
            return UpgradeError(old.received["failed"]["error"])
        if new.crash_output or (new.exit_reason and "failed" not in old.received):
            return _exit_error(new)
        return UpgradeError(old.received.get("failed", {}).get("error", f"{old.name} stopped answering"))


def _check_alive(process: Process) -> None:
    if process.exit_reason:
        raise _exit_error(process)


def _exit_error(process: Process) -> UpgradeError:
    return UpgradeError(
        f"the new {process.name} {process.exit_reason}:\n{process.crash_output}".rstrip(":\n")
    )
