"""Keeps each child running, answers the control socket, and stops everything in time."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from keepwire import __version__
from keepwire.keeper.holding import Holding
from keepwire.keeper.processes import Process, ProcessTable
from keepwire.keeper.startup import address_of, publish_settings
from keepwire.keeper.state import SIGNALS, KeeperState
from keepwire.keeper.upgrade import Upgrade
from keepwire.logs import log
from keepwire.system import systemd
from keepwire.system.control import serve_control
from keepwire.system.errors import UpgradeError

_TICK = 0.25
_STEADY_AGE = 10.0  # A child that dies younger than this is restarted more and more slowly.
_MAX_BACKOFF = 5.0
_FREEZE_ALLOWANCE = 3.0  # A worker that is handing over sends no heartbeat for up to two seconds.


class Keeper:
    def __init__(self, state: KeeperState) -> None:
        self._state = state
        self._settings = state.plan["settings"]
        self._processes = ProcessTable(state.listeners)
        self._children = {record["name"]: self._processes.adopt(record) for record in state.children}
        self._backoff: dict[str, float] = {}
        self._restart_at: dict[str, float] = {}
        self._was_ready = False
        self._upgrade: Upgrade | None = None
        self._upgrade_task: asyncio.Task[dict[str, Any]] | None = None
        self._upgraded = False
        self._settings_published = False
        self._exit_status: int | None = None
        self._holding = Holding(state, self._processes)
        self._may_hold = True
        self._started = False  # Whether every child has been started once.
        self._watchdog = systemd.watchdog_interval()

    async def run(self) -> int:
        loop, state = asyncio.get_running_loop(), self._state
        loop.add_signal_handler(signal.SIGCHLD, self._processes.reap)
        loop.add_signal_handler(signal.SIGHUP, self._on_hangup)
        loop.add_signal_handler(signal.SIGTERM, self._ask_to_stop)
        loop.add_signal_handler(signal.SIGINT, self._on_interrupt)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        self._processes.reap()
        self._publish_settings()
        listener = socket.socket(fileno=state.listeners["control"][0])
        control = asyncio.create_task(serve_control(listener, self._answer))
        if not state.upgrades:
            await self._return_from_holder()
        self._start_missing()

        while self._exit_status is None and not self._upgraded:
            before = time.monotonic()
            await self._processes.until(self._needs_attention, min(_TICK, self._watchdog or _TICK))
            # Capped, so that a machine that was suspended does not look like a child that hangs.
            self._supervise(min(time.monotonic() - before, 2 * _TICK))
        if self._exit_status is None:
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            control.cancel()
            await asyncio.wait([control, asyncio.create_task(asyncio.sleep(0.005))])  # Run pending handlers.
        if self._exit_status is None:
            state.children = [
                process.record() for process in self._children.values() if not process.exit_reason
            ]
            log.flush(0.1)
            state.exec_keeper()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        await self._stop()
        return self._exit_status

    async def _return_from_holder(self) -> None:
        """Clients are waiting, so the workers have the machine to themselves until they serve."""
        try:
            taking = await self._until_stopped(self._holding.take_back(self._children))
            if not self._holding.committed and taking.cancel():
                await asyncio.wait([taking])
                return
            await taking
            if self._state.store_is_due and self._exit_status is None:
                await self._ready_the_store()
        except (UpgradeError, TimeoutError) as error:
            log.error("cannot start", cause=str(error) or "the tenant store did not answer in time")
            self._exit_status = 1

    async def _ready_the_store(self) -> None:
        run = self._processes.run("readying the store", [*self._state.plan["launch"], "--print-plan"])
        readying = await self._until_stopped(asyncio.wait_for(run, self._settings["start_timeout"]))
        if readying.cancel():
            await asyncio.wait([readying])
        else:
            await readying

    async def _until_stopped(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        """Returns its task once that is done, or a stop is asked for."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._processes.changed())
        await self._processes.until(lambda: task.done() or self._exit_status is not None)
        return task

    def _start_missing(self) -> None:
        plan = self._state.plan
        for name in (*(f"worker-{index}" for index in range(self._settings["workers"])), *plan["programs"]):
            if name not in self._children and self._exit_status is None:
                self._children[name] = self._processes.start(name, plan)
        self._started = True

    @property
    def _ready(self) -> bool:
        return self._started and self._exit_status is None and all(p.ready for p in self._children.values())

    def _needs_attention(self) -> bool:
        return (
            self._exit_status is not None
            or self._upgraded
            or (self._ready and not self._was_ready)
            or any(
                process.exit_reason and name not in self._restart_at and not self._is_handing_over(name)
                for name, process in self._children.items()
            )
        )

    def _is_handing_over(self, name: str) -> bool:
        return self._upgrade is not None and self._upgrade.is_handing_over(name)

    def _publish_settings(self) -> None:
        """Until this succeeds, as on a full disk, commands without --config read the earlier settings."""
        try:
            publish_settings(self._state)
            self._settings_published = True
        except OSError as error:
            log.occasionally("the settings could not be saved for commands; trying again", error=str(error))

    def _supervise(self, elapsed: float) -> None:
        if not self._settings_published:
            self._publish_settings()
        if self._watchdog:
            systemd.notify("WATCHDOG=1")
        if self._ready and not self._was_ready:
            self._was_ready = True
            self._processes.changed()
            systemd.notify("READY=1", f"STATUS=serving keepwire {__version__}")
        for name, process in self._children.items():
            if not process.exit_reason:
                self._restart_at.pop(name, None)
                self._watch(process, elapsed)
            elif self._exit_status is None and not self._is_handing_over(name):
                self._replace(process)

    def _watch(self, process: Process, elapsed: float) -> None:
        allowed = self._settings["hang_timeout" if process.ready else "start_timeout"]
        if self._upgrade and self._upgrade.frozen is process:
            allowed += _FREEZE_ALLOWANCE
        process.watch(elapsed, allowed)

    def _replace(self, process: Process) -> None:
        name, now = process.name, time.monotonic()
        if name not in self._restart_at:
            cause = f"hung for {process.silent_for:.0f} s" if process.hung else process.exit_reason
            words = {"traceback": process.crash_output} if process.crash_output else {}
            if not self._was_ready and not self._state.upgrades:
                log.error("cannot start", child=name, cause=cause, **words)
                self._exit_status = 1
                self._processes.changed()
                return
            log.error("restarting a child", child=name, pid=process.pid, cause=cause, **words)
            self._state.restarts[name] = self._state.restarts.get(name, 0) + 1
            backoff = self._backoff.get(name, 0.0) if process.age < _STEADY_AGE else 0.0
            self._restart_at[name] = now + backoff
            self._backoff[name] = min(2 * backoff or _TICK, _MAX_BACKOFF)
        if now >= self._restart_at[name]:
            try:
                self._children[name] = self._processes.start(name, self._state.plan)
                del self._restart_at[name]
            except (UpgradeError, OSError) as error:
                log.error("cannot restart a child", child=name, cause=str(error))
                self._restart_at[name] = now + _MAX_BACKOFF

    async def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        match request.get("command"):
            case "status":
                return self._status()
            case "stop" | "stop-and-hold" as command:
                self._ask_to_stop(hold=command != "stop")
                return {"stop_grace": self._settings["stop_grace"]}
            case "upgrade":
                # The workers may be serving already, and `/ready` says so, while the console still starts.
                await self._processes.until(lambda: self._may_upgrade or self._exit_status is not None)
                return await self._begin_upgrade()
        return {"error": "unknown command; expected status, upgrade or stop"}

    def _status(self) -> dict[str, Any]:
        state = self._state
        return {
            "pid": os.getpid(),
            "version": __version__,
            "ready": self._ready,
            "stopping": self._exit_status is not None,
            "upgrading": self._upgrade is not None,
            "started_at": state.started_at,
            "addresses": {
                name: list(map(address_of, state.listeners[name])) for name in state.plan["listeners"]
            },
            "children": [
                {"name": name, "pid": each.pid, "ready": each.ready, "restarts": state.restarts.get(name, 0)}
                for name, each in self._children.items()
            ],
            "restarts": sum(state.restarts.values()),
            "upgrades": state.upgrades,
            "last_upgrade": state.last_upgrade,
            "holder": self._holding.describe(),
        }

    @property
    def _may_upgrade(self) -> bool:
        return self._was_ready or self._state.upgrades > 0

    def _on_hangup(self) -> None:
        self._begin_upgrade()

    def _begin_upgrade(self) -> "asyncio.Future[dict[str, Any]]":
        systemd.reloading()
        if self._upgrade:
            refusal = "another upgrade is under way"  # That one will send systemd its READY=1.
        elif self._exit_status is not None or not self._may_upgrade:
            refusal = "the server is starting or stopping"
        else:
            self._upgrade = Upgrade(self._state, self._processes, self._children)
            self._upgrade_task = asyncio.create_task(self._run_upgrade(self._upgrade))
            return self._upgrade_task
        log.warning("upgrade refused", cause=refusal)
        refused = asyncio.get_running_loop().create_future()
        refused.set_result({"error": refusal})
        return refused

    async def _run_upgrade(self, upgrade: Upgrade) -> dict[str, Any]:
        log.info("upgrading", version=__version__)
        try:
            report = await upgrade.run()
        except asyncio.CancelledError:
            return {"error": "the server is stopping"}
        except (UpgradeError, OSError, KeyError) as error:
            report, self._upgrade = {"error": str(error)}, None
            log.error("upgrade failed", cause=str(error))
            systemd.notify("READY=1", f"STATUS=upgrade failed: {error}")
        else:
            log.info("upgraded", **report)
            self._state.upgrades += 1
            self._upgraded = True
            self._processes.changed()
        self._state.last_upgrade = {"time": time.time(), "ok": "error" not in report, **report}
        return report

    def _on_interrupt(self) -> None:
        if self._exit_status is not None:  # A second Ctrl-C means now.
            for process in self._processes.running.values():
                process.signal(signal.SIGKILL)
        self._ask_to_stop(hold=False)

    def _ask_to_stop(self, hold: bool = True) -> None:
        if self._exit_status is None:
            self._exit_status, self._may_hold = 0, hold
            self._processes.changed()

    async def _stop(self) -> None:
        grace, processes = self._settings["stop_grace"], self._processes
        deadline = time.monotonic() + grace - min(0.5, grace / 10)
        log.info("stopping")
        systemd.notify("STOPPING=1")
        if self._upgrade_task and self._upgrade_task.cancel():
            await asyncio.wait([self._upgrade_task], timeout=0.1)
        if not self._may_hold:
            self._holding.drop_all()
        held = self._may_hold and await self._holding.give(list(self._children.values()))
        # The console goes last, to store the workers' final usage.
        first = [process for process in processes.running.values() if process.name != "console"]
        if not await processes.end(first, signal.SIGTERM, deadline - time.monotonic() - grace / 20):
            log.warning("killed a child that did not stop within stop_grace")
        await processes.end(list(processes.running.values()), signal.SIGTERM, deadline - time.monotonic())
        for path in self._state.socket_files:
            if not held or Path(path).parent == self._state.run_dir.absolute():
                Path(path).unlink(missing_ok=True)
