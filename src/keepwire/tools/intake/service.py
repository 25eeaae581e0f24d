"""The intake's parts put together, with its chores and its control socket.

The control socket, run/intake.sock, belongs to one intake at a time. In an upgrade the new one first asks
the old one there for its counts and rates, and takes the socket over when the old one has left.
"""

import asyncio
import base64
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from keepwire.limits.window import SlidingWindows
from keepwire.logs import log
from keepwire.settings.intake import Intake
from keepwire.settings.server import Settings
from keepwire.system.control import ask, serve_control
from keepwire.system.sockets import bind_unix
from keepwire.tenants.meter import Meter
from keepwire.tools.intake import reports
from keepwire.tools.intake.access import Access
from keepwire.tools.intake.archive import Archive, as_counts
from keepwire.tools.intake.backends import Backends
from keepwire.tools.intake.bodies import Memory
from keepwire.tools.intake.connections import Connections
from keepwire.tools.intake.front import Front
from keepwire.tools.intake.gate import Gate
from keepwire.tools.intake.health import Monitor
from keepwire.tools.intake.ledger import NOBODY, Ledger, Ledgers
from keepwire.tools.intake.reads import Reader
from keepwire.tools.intake.reports import Json
from keepwire.tools.intake.series import PERIOD
from keepwire.tools.intake.writes import Writer

if TYPE_CHECKING:
    from keepwire.tools.intake.shared import Shared

_HANDOVER_TIMEOUT = 10.0
_SHARE_FOR_DRAINING = 0.7  # Of stop_grace. The rest is for saving.


class Service:
    def __init__(self, settings: Settings, intake: Intake, shared: "Shared | None") -> None:
        run_dir = settings.data_dir / "run"
        self._settings, self._intake, self._shared = settings, intake, shared
        self._control_path = run_dir / "intake.sock"
        self._windows = shared.limiter.alone if shared else SlidingWindows()
        self._access = Access(settings, shared.limiter if shared else self._windows)
        self._meter = Meter(settings, self._access.directory)
        self._ledgers = Ledgers()
        self._archive = Archive(run_dir / "series", self._ledgers)
        self._backends = Backends(intake)
        self._monitor = Monitor(self._backends)
        self._writer = Writer(intake, self._backends, self._meter, shared)
        self._memory = Memory(intake.max_body_size)
        self._connections = Connections(intake.max_connections, run_dir, self._ledgers[NOBODY].counts)
        self._previewing = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, listeners: list[socket.socket]) -> None:
        with suppress(OSError):  # Unless this is an upgrade, nobody is there.
            request = {"command": "handover"}
            self._take_over(await asyncio.to_thread(ask, self._control_path, request, _HANDOVER_TIMEOUT))
        await self._archive.merge(first=True)
        jobs = [self._monitor.run(), self._control(), _every(1, self._tick), _every(PERIOD, self._tidy)]
        if self._shared:
            await self._shared.connect()
            jobs.append(self._shared.stay_connected())
        self._tasks = [asyncio.create_task(job) for job in jobs]
        front = Front(
            self._intake,
            self._access,
            self._ledgers,
            self._backends,
            self._writer,
            Reader(self._backends, self._monitor),
            self._memory,
            self._connections,
        )
        await self._connections.start(listeners, front.handle, self._settings)

    async def stop(self) -> None:
        await self._connections.drain(self._settings.stop_grace * _SHARE_FOR_DRAINING)
        self._meter.flush()
        await self._archive.save(last=True)
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._backends.session.close()

    async def _tick(self) -> None:
        self._access.refresh()
        self._meter.tick()
        self._windows.free_idle_keys()
        for _, ledger in self._ledgers:
            ledger.tick()
        await self._archive.merge()

    async def _tidy(self) -> None:
        self._writer.turns.forget_idle()
        for identity, ledger in self._ledgers:
            await ledger.series.sweep()
            ledger.waiting.clear()
            if (
                identity != NOBODY
                and identity not in self._access.directory.by_identity
                and not ledger.series.active
            ):
                del self._ledgers.by_app[identity]
        await self._archive.save()

    async def _control(self) -> None:
        while True:
            try:
                listener = bind_unix(self._control_path, 0o600)
                break
            except OSError:
                await asyncio.sleep(0.05)
        with listener:
            await serve_control(listener, self._answer)

    async def _answer(self, request: Json) -> Json:
        await self._archive.merge()  # So that counts never seem to fall just after an upgrade.
        match request.get("command"):
            case "stats":
                return self._stats()
            case "handover":
                return await self._hand_over()
            case "app" | "preview" as command:
                self._access.refresh()
                if not (policy := self._access.directory.by_identity.get(request["app"])):
                    return {"error": "the intake does not know that app yet"}
                ledger = self._ledgers.by_app.get(policy.identity) or Ledger(self._ledgers.seed)
                if not ledger.decoding.locked() and (policy.settings.intake_tokens or ledger.series.active):
                    async with ledger.decoding:
                        await Gate(self._intake, policy, ledger, self._shared).catch_up()
                if command == "preview":
                    async with self._previewing:  # One at a time, to leave threads for decoding.
                        return await reports.preview(ledger, request["rule"])
                return reports.detail(policy, ledger)
        return {"error": "unknown command; expected stats, app or preview"}

    def _stats(self) -> Json:
        policies, shared = self._access.directory.by_identity, self._shared
        for _, ledger in self._ledgers:
            # The cluster's counts go stale once an app's agents stop, or move to another node.
            if time.monotonic() > ledger.shared_at + PERIOD:
                ledger.shared = None
        return {
            "connections": len(self._connections),
            "held_bytes": self._memory.held,
            "save_failures": self._archive.failures,
            "redis": shared and {"up": shared.connected, "failures": shared.failures},
            "backends": msgspec.to_builtins(list(self._monitor.health.values())),
            "without_token": reports.counts(self._ledgers[NOBODY]),
            "apps": [
                reports.summary(policies[name], each) for name, each in self._ledgers if name in policies
            ],
        }

    async def _hand_over(self) -> Json:
        """Another release reads this answer, so fields may only be added."""
        await self._archive.save()
        windows = self._windows.capture()
        return {
            "counts": self._archive.agree_on_counts(),
            "windows": [
                (key, seconds, base64.b64encode(stamps).decode()) for key, seconds, stamps, _ in windows
            ],
            "restarts": {
                f"{name} {each.address}": (each.restarts, each.started_at)
                for name, each in self._monitor.health.items()
            },
        }

    def _take_over(self, handed: Json) -> None:
        for identity, rows in handed.get("counts", {}).items():
            self._ledgers[identity].counts.update(as_counts(rows))
        self._archive.agree_on_counts()
        for key, seconds, stamps in handed.get("windows", ()):
            self._windows.restore(key, seconds, base64.b64decode(stamps))
        for name, each in self._monitor.health.items():
            each.restarts, each.started_at = handed.get("restarts", {}).get(
                f"{name} {each.address}", (0, None)
            )


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await chore()
        except Exception:  # noqa: BLE001 - the next round may well succeed.
            log.exception("a chore failed")
