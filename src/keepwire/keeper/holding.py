"""Gives the workers' connections to the holder at a stop, and takes them back at a start.

The workers move in step: all stop reading before any gives, and all are back before any reads. So none
accepts a publish that a sibling's clients would miss. worker/holding.py is their side.
"""

import signal
import zlib
from contextlib import suppress
from time import monotonic
from typing import Any

from keepwire.holder.client import Holder, NoHolder
from keepwire.keeper import listeners
from keepwire.keeper.processes import Process, ProcessTable
from keepwire.keeper.state import KeeperState, LaunchPlan
from keepwire.logs import log
from keepwire.system.errors import UpgradeError
from keepwire.system.packets import close_all

_REJOIN_SECONDS = 15.0
_READY_SECONDS = 2.0


def held_workers(holder: Holder) -> list[dict[str, Any]]:
    return [each for each in holder.parcels() if each["label"].get("kind") == "worker"]


def store_of(plan: LaunchPlan) -> str:
    """Tells one tenant store from another, without its password."""
    return str(zlib.crc32(repr(plan["fixed"]["database"]).encode()))


class Holding:
    def __init__(self, state: KeeperState, processes: ProcessTable) -> None:
        self._state, self._processes = state, processes
        self._settings = state.plan["settings"]
        self.holder = Holder(state.run_dir.parent)
        self.committed = False  # Whether this start has told its workers to take the state for good.

    def describe(self) -> dict[str, Any] | None:
        try:
            return {"hold_time": self.holder.status(0.5)["hold_time"]}
        except NoHolder:
            return None
        except UpgradeError as error:
            return {"error": str(error)}

    async def give(self, children: list[Process]) -> bool:
        """Whether any worker's connections are held. One that has not given them must then be drained."""
        if self.describe() is None:
            return False
        grace, workers = self._settings["stop_grace"], [each for each in children if each.is_worker]
        until = monotonic() + grace * 0.75
        await self._wait_until_ready(workers, min(_READY_SECONDS, grace / 4))
        if workers := [each for each in workers if each.ready]:
            await self._hand_over(workers, [each for each in children if not each.is_worker], until)
        with suppress(UpgradeError):
            # A start may have left them there, or a worker been killed between the commit and its report.
            if held_workers(self.holder):
                return True
            listeners.drop(self.holder)
        return False

    def drop_all(self) -> None:
        """At a real stop, which may come before this start has taken what was held."""
        if "hold_time" in (self.describe() or {}):
            with suppress(UpgradeError):
                for parcel in self.holder.parcels():
                    self.holder.drop(parcel)

    async def take_back(self, children: dict[str, Process]) -> None:
        """Starts the workers, if any state is held. Raises UpgradeError if they leave it with the holder."""
        if not (parcels := self._waiting_parcels()):
            return
        count, workers = self._settings["workers"], list[Process]()
        try:
            for index in range(count):
                own = [each for each in parcels if each["label"]["index"] % count == index]
                workers.append(self._start_worker(index, own))
            await self._all(workers, None, "loaded", self._settings["start_timeout"])
        except BaseException as error:
            await self._processes.end(workers, signal.SIGKILL, 1.0)
            if not isinstance(error, UpgradeError) or held_workers(self.holder):
                raise
            log.error("the held connections are lost: their time has run out, or the holder has gone")
            with suppress(UpgradeError):
                listeners.drop(self.holder)
            return
        self.committed = True
        children.update({each.name: each for each in workers})
        try:
            await self._all(workers, "commit", "rejoined", _REJOIN_SECONDS)
        except UpgradeError as error:
            log.error("a worker failed as it took the held connections", cause=str(error))
        for worker in workers:
            worker.order("serve")
        await self._wait_until_ready(workers, _READY_SECONDS)
        with suppress(UpgradeError):
            # The holder learns of a commit a moment after the worker that made it.
            if all("rejoined" in each.received for each in workers) or not held_workers(self.holder):
                listeners.drop(self.holder)
                for worker in [each for each in workers if each.exit_reason]:
                    del children[worker.name]  # Its connections are gone, so it may as well start afresh.

    async def _hand_over(self, workers: list[Process], programs: list[Process], until: float) -> None:
        try:
            if not self.committed:  # Then whatever it has is from before this server, and out of date.
                for parcel in held_workers(self.holder):
                    self.holder.drop(parcel)
            await self._prepare(workers, programs, until)
            listeners.deposit(self.holder, self._state)
            await self._all(workers, "pause", "paused", until - monotonic())
            await self._all(workers, "commit", "retired", until - monotonic())
        except UpgradeError as error:
            log.error("the holder did not take the connections, so they drain", cause=str(error))
        held = [each for each in workers if "retired" in each.received]
        if held:
            log.info("held", connections=sum(each.received["retired"]["connections"] for each in held))

    def _waiting_parcels(self) -> list[dict[str, Any]]:
        try:
            if not (parcels := held_workers(self.holder)):
                listeners.drop(self.holder)  # Its copies would keep the ports open after a stop.
            return parcels
        except UpgradeError as error:
            if self._state.store_is_due:  # It had connections a moment ago, so another start may get them.
                raise
            log.warning("starting without the holder", cause=str(error))
            return []

    async def _wait_until_ready(self, workers: list[Process], timeout: float) -> None:
        """A worker has the connections a moment before it says so."""
        await self._processes.until(lambda: all(each.ready or each.exit_reason for each in workers), timeout)

    async def _prepare(self, workers: list[Process], programs: list[Process], until: float) -> None:
        for worker in workers:
            index = int(worker.name.partition("-")[2])
            end = self.holder.deposit({"kind": "worker", "index": index, "store": store_of(self._state.plan)})
            worker.received = {"ready": {}}
            worker.order("hold", end)
            close_all(end)
        # They end first, or the next server would have to wait for them while the clients are paused.
        for program in programs:
            program.signal(signal.SIGTERM)
        await self._all(workers, None, "prepared", until - monotonic())
        await self._processes.until(
            lambda: all(each.exit_reason for each in programs), (until - monotonic()) / 2
        )

    def _start_worker(self, index: int, parcels: list[dict[str, Any]]) -> Process:
        held = []
        try:
            for parcel in parcels:
                held.append((parcel["label"]["index"], self.holder.collect(parcel)))
            return self._processes.start(f"worker-{index}", self._state.plan, held=held)
        finally:
            close_all(fd for _, end in held for fd in end)

    async def _all(self, workers: list[Process], order: str | None, report: str, timeout: float) -> None:
        """Gives every worker the order, and waits for each one's report."""

        def failure(worker: Process) -> str | None:
            """Not that of an upgrade which the stop has cut short."""
            failed = worker.received.get("failed", {})
            return failed["error"] if failed.get("holding") else None

        for worker in workers if order else ():
            worker.order(order or "")
        await self._processes.until(
            lambda: all(report in each.received or each.exit_reason or failure(each) for each in workers),
            timeout,
        )
        for worker in workers:
            if error := failure(worker):
                raise UpgradeError(error)
            if report not in worker.received:
                what = worker.exit_reason or f"did not answer within {timeout:.0f} s"
                raise UpgradeError(f"{worker.name} {what}:\n{worker.crash_output}".rstrip(":\n"))
