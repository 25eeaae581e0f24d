"""The intake's parts put together, with its chores and its control socket.

The control socket, run/intake.sock, belongs to one intake at a time. In an upgrade the new one first asks
the old one there for its counts and rates, and takes the socket over when the old one has left.
"""

import asyncio
import base64
import socket
import time
from collections import Counter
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
from keepwire.tools.intake.admission import Admission
from keepwire.tools.intake.archive import Archive, as_counts
from keepwire.tools.intake.backends import Backends
from keepwire.tools.intake.bodies import Memory
from keepwire.tools.intake.budgets import DailyBudgets
from keepwire.tools.intake.connections import Connections
from keepwire.tools.intake.front import Front
from keepwire.tools.intake.gate import Gate
from keepwire.tools.intake.health import Monitor
from keepwire.tools.intake.ledger import NOBODY, Ledger, Ledgers
from keepwire.tools.intake.left_out import LeftOut
from keepwire.tools.intake.purge import purge
from keepwire.tools.intake.reads import Reader
from keepwire.tools.intake.reports import Json
from keepwire.tools.intake.series import PERIOD
from keepwire.tools.intake.stream_gate import active_streams_of_account
from keepwire.tools.intake.writes import Writer

if TYPE_CHECKING:
    from keepwire.tools.intake.shared import Shared

_HANDOVER_TIMEOUT = 10.0
_SHARE_AGENTS_EVERY = 5.0
_SHARE_FOR_DRAINING = 0.7  # Of stop_grace. The rest is for saving.


class Service:
    def __init__(self, settings: Settings, intake: Intake, shared: "Shared | None") -> None:
        run_dir = settings.data_dir / "run"
        self._settings, self._intake, self._shared = settings, intake, shared
        self._control_path = run_dir / "intake.sock"
        self._windows = shared.limiter.alone if shared else SlidingWindows()
        self._access = Access(settings, shared.limiter if shared else self._windows)
        self._meter = Meter(settings, self._access.directory)
        self._ledgers = Ledgers(intake.memory.tables)
        self._archive = Archive(run_dir / "series", self._ledgers)
        self._backends = Backends(intake)
        self._monitor = Monitor(self._backends)
        self._writer = Writer(intake, self._backends, self._ledgers, DailyBudgets(self._meter), shared)
        self._memory = Memory(intake)
        self._connections = Connections(intake, run_dir, self._ledgers[NOBODY].counts)
        self._agents_shared_at = 0.0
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
            jobs += [self._shared.stay_connected(), _every(_SHARE_AGENTS_EVERY, self._share_agents)]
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
            for tracker in ledger.trackers:
                await tracker.known.sweep()
                tracker.forget_verdicts()
            self._ledgers.weigh(ledger)
            if policy := self._access.directory.by_identity.get(identity):
                for token in ledger.agents.keys() - reports.tokens_of(policy.settings):
                    del ledger.agents[token]
            elif identity != NOBODY and not any(tracker.known.active for tracker in ledger.trackers):
                self._ledgers.remove(identity)
        await self._archive.save()

    async def _share_agents(self) -> None:
        """Tells the other nodes of those that are at work here."""
        assert self._shared
        since, self._agents_shared_at = self._agents_shared_at, time.time()
        for identity, ledger in self._ledgers:
            is_at_work = any(agent.last_used >= since - 1 for agent in ledger.agents.values())
            if is_at_work and (policy := self._access.directory.by_identity.get(identity)):
                await self._shared.exchange_agents(identity, ledger, list(reports.tokens_of(policy.settings)))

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
            case "app" | "preview":
                return await self._about_app(request)
            case "quotas":
                return {"quotas": await self._quotas()}
            case "purge":
                self._access.refresh()
                if request["app"] in self._access.directory.by_identity:
                    return {"error": "the intake still serves that app; try again"}
                return {"backends": await purge(self._backends, request["app"])}
        return {"error": "unknown command; expected stats, quotas, app, preview or purge"}

    async def _about_app(self, request: Json) -> Json:
        self._access.refresh()
        if not (policy := self._access.directory.by_identity.get(request["app"])):
            return {"error": "the intake does not know that app yet"}
        tokens = reports.tokens_of(policy.settings)
        is_in_use = tokens or policy.identity in self._ledgers.by_app
        ledger = self._ledgers.of(policy) if is_in_use else Ledger(self._ledgers.seed)
        series, streams = (
            Admission(policy, self._ledgers, ledger, each, self._shared) for each in ledger.trackers
        )
        if is_in_use and not ledger.decoding.locked():
            async with ledger.decoding:
                await Gate(self._intake, series, LeftOut(), asyncio.to_thread).catch_up()
                await streams.catch_up()
        if request["command"] == "preview":
            async with self._previewing:  # One at a time, to leave threads for decoding.
                return await reports.preview(ledger, request["rule"])
        if is_in_use and self._shared:
            await self._shared.exchange_agents(policy.identity, ledger, list(tokens))
        of_account = await active_streams_of_account(streams) if policy.quota.account else 0
        return await reports.detail(policy, ledger, self._writer.daily, of_account)

    async def _quotas(self) -> list[tuple[str, str, int, int]]:
        """An app's identity or an account's name as an owner, the setting, what is used, and the limit."""
        quotas, accounts, streams = [], {}, Counter[str]()
        for identity, ledger in self._ledgers:
            streams[ledger.owner] += ledger.streams.known.active
            if policy := self._access.directory.by_identity.get(identity):
                quotas += [(identity, *quota) for quota in reports.quotas(policy, ledger)]
                if ledger.streams.known.active and (limit := policy.quota.plan.max_streams):
                    accounts[policy.owner] = policy, ledger.streams, limit
        for owner, (policy, tracker, limit) in accounts.items():
            in_cluster = await self._shared.streams_of_account(policy, tracker) if self._shared else None
            quotas.append((owner, "max_streams", in_cluster or streams[owner], limit))
        return quotas

    def _stats(self) -> Json:
        policies, shared = self._access.directory.by_identity, self._shared
        return {
            "connections": len(self._connections),
            "held_bytes": self._memory.held,
            "tables": {"used": self._ledgers.memory.used, "limit": self._ledgers.memory.limit},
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
