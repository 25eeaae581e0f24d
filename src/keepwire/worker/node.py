"""Builds one worker out of its parts, and gives them their ticks."""

import asyncio
import random
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import monotonic
from typing import Any

from keepwire.broker.memory.broker import MemoryBroker
from keepwire.broker.memory.history.witness import void_all
from keepwire.hub.broker import Broker
from keepwire.hub.delivery import Delivery
from keepwire.hub.holds import Holds
from keepwire.hub.hub import Hub
from keepwire.hub.pacing import JoinPacer
from keepwire.hub.state import Apps, AppState, dismiss
from keepwire.net.passage import Passage
from keepwire.net.reactor import Reactor
from keepwire.net.scheduler import Scheduler
from keepwire.pusher.gateway import Gateway, Phase
from keepwire.pusher.router import PublicRouter
from keepwire.settings.addresses import machine_name
from keepwire.settings.server import Settings
from keepwire.tenants.directory import Directory
from keepwire.tenants.meter import Meter
from keepwire.tenants.policy import Action, Refusal
from keepwire.tenants.roster import Roster
from keepwire.webhooks.service import Webhooks
from keepwire.worker.admin import Admin
from keepwire.worker.balance import Balance
from keepwire.worker.heap import Heap
from keepwire.worker.ports import Ports, send_path
from keepwire.worker.shares import Shares

_TICK = 0.1
_TICKS_A_SECOND = 10


class Node:
    def __init__(
        self,
        settings: Settings,
        index: int,
        listeners: Sequence[socket.socket],
        tls_listeners: Sequence[socket.socket] = (),
    ) -> None:
        self.settings = settings
        self.name = f"{machine_name(settings.data_dir)}/worker-{index}"
        self.directory = Directory(settings)
        self.roster = Roster(settings, self.directory)
        self.roster.refresh()
        self.meter = Meter(settings, self.directory)
        self.webhooks = Webhooks(settings, self.directory, index)
        self.scheduler = scheduler = Scheduler(send_path(settings))
        self.reactor = Reactor(settings, scheduler)
        apps, delivery = Apps(scheduler, settings.memory, settings.verbose), Delivery(scheduler)
        self.broker = self._choose_broker(apps, delivery, index)
        streams = self.reactor.streams
        holds, pacer = (
            Holds(scheduler, streams.backlog.outboxes.keys()),
            JoinPacer(scheduler, streams.backlog.budget),
        )
        self.hub = Hub(scheduler, apps, delivery, self.broker, self.webhooks, holds, pacer)
        self.gateway = Gateway(settings, self.hub, self.directory, self.figures, streams.unfinished_requests)
        self.shares = Shares(self.gateway, streams, self.webhooks)
        self.heap: Heap | None = None  # Only for the process's own node.
        self.passage = Passage(self.reactor, index)
        self.router = PublicRouter(self.gateway, streams, self.passage)
        self.ports = Ports(self.reactor, self.router, self.gateway.proxies, listeners, tls_listeners)
        self.admin: Admin = Admin(
            self.name,
            self.gateway,
            self.router,
            self.reactor,
            self.webhooks,
            self.shares,
            self.ports,
            self._read_roster,
        )
        self._balance = None
        if settings.workers > 1:
            self._balance = Balance(settings.data_dir / "run" / "balance", index, settings.workers)
            for listener in self.ports.listeners:
                listener.defer = self._should_leave_accepting
        self._ticks = 0
        self._expelling: set[AppState] = set()
        self._dismissing: asyncio.Task[None] | None = None
        self._tick_due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        """Starts afresh, where there is no worker to take over from."""
        await self.broker.open()
        self.webhooks.start(resumed=False)
        self.start()

    def start(self, paused_for: float = 0.0) -> None:
        self.passage.open(self.router, self.ports.tls.stream_kind if self.ports.tls else None)
        self.reactor.start(paused_for)
        self._should_leave_accepting()  # The others need not wait for a tick to learn that we are here.
        self._schedule_tick()

    def pause(self) -> None:
        self.reactor.pause()
        if self._timer:
            self._timer.cancel()

    async def close(self) -> None:
        """Ends at once, with no goodbye to anyone."""
        self.pause()
        self.reactor.close()
        await self.broker.close()
        await self.webhooks.close(0)

    @property
    def idle(self) -> bool:
        """Nothing is half done, so everything that matters is plain data."""
        return self.scheduler.idle and self.hub.idle and (not self._dismissing or self._dismissing.done())

    def figures(self, app: AppState) -> dict[str, Any]:
        extra = {
            "history_bytes": self.broker.history_size(app.id),
            "webhooks": self.webhooks.counters(app.id),
        }
        return app.figures() | extra

    async def drain(self) -> None:
        """A real stop. Clients get events until their turn, and back ends are served to the last."""
        settings, deadline = self.settings, monotonic() + self.settings.stop_grace * 0.85
        self.gateway.phase = Phase.UNREADY
        await asyncio.sleep(settings.drain_delay)
        self.gateway.phase = Phase.CLOSING
        await self._dismiss_clients("the server is stopping; connect again")
        patience = min(deadline, monotonic() + 1)
        while monotonic() < patience and not (self.idle and self.reactor.streams.at_rest):
            await asyncio.sleep(0.01)
        self.pause()
        await self.broker.close()
        await self.webhooks.close(max(0.1, min(2.0, deadline - monotonic())))
        self.meter.flush()

    def start_dismissing(self, reason: str) -> None:
        """Sends away the clients that it has now, and goes on serving."""
        self._dismissing = asyncio.create_task(self._dismiss_clients(reason))

    async def _dismiss_clients(self, reason: str) -> None:
        links = [
            (client.link, app.share) for app in self.hub.apps.values() for client in app.clients.values()
        ]
        random.shuffle(links)
        began, window = monotonic(), self.settings.drain_window
        for place, (link, share) in enumerate(links):
            await asyncio.sleep(max(0.0, began + window * place / len(links) - monotonic()))
            share.soon(partial(dismiss, link, 4200, reason))

    def _choose_broker(self, apps: Apps, delivery: Delivery, index: int) -> Broker:
        parts = self.settings, self.scheduler, self.directory, apps, delivery, self.webhooks
        if not self.settings.redis:
            return MemoryBroker(*parts, self.settings.data_dir / f"history-{index}.db")
        void_all(self.settings.data_dir)
        from keepwire.broker.redis.broker import RedisBroker  # Its libraries are an extra.

        return RedisBroker(*parts, self.name, self.figures, lambda request: self.admin.answer(request))

    def _should_leave_accepting(self) -> bool:
        return self._balance is not None and self._balance.should_wait(
            len(self.reactor.streams), self.ports.listeners[0].full
        )

    def _schedule_tick(self) -> None:
        self._tick_due = monotonic() + _TICK
        self._timer = self.scheduler.loop.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        now = monotonic()
        lag = now - self._tick_due
        self._schedule_tick()
        self._ticks += 1
        steps: list[Callable[[], object]] = [
            partial(self.shares.observe_load, lag, now),
            self._should_leave_accepting,  # Which also tells the other workers that we are here.
            self.reactor.tick,
            partial(self.webhooks.tick, now),
            partial(self.scheduler.in_steps, self.scheduler.own, self._refresh_tenants()),
        ]
        if not self.hub.deferring:  # An upgrade is waiting for the broker to fall idle.
            steps += partial(self.broker.tick, now), self.hub.retry_parked
        if tls := self.ports.tls:
            steps.append(tls.tick)
        if self.heap:  # First, while the only work that waits is tenants'.
            steps.insert(0, partial(self.heap.tick, self.shares.memory_in_use))
        if self._ticks % _TICKS_A_SECOND == 0:
            steps += (
                self.meter.tick,
                self.broker.sweep,
                self.webhooks.sweep,
                partial(self.scheduler.in_background, self._sweep_apps()),
            )
            if tls:
                steps.append(tls.reload_if_changed)
            if self._balance:
                steps.append(self._balance.share)
        for step in steps:
            self.scheduler.guarded(step)

    async def _read_roster(self) -> None:
        await self._roster_at_rest()  # A reading that is under way may be of an older file.
        if self.scheduler.running:
            self.scheduler.in_steps(self.scheduler.own, self._refresh_tenants())
            await self._roster_at_rest()

    async def _roster_at_rest(self) -> None:
        while self.roster.refreshing:
            await asyncio.sleep(0.001)

    def _refresh_tenants(self) -> Iterator[None]:
        for policy in self.roster.refresh_in_steps():
            if policy and (app := self.hub.apps.get(policy.identity)) and self.scheduler.running:
                self._enforce_policy(app)
            yield

    def _sweep_apps(self) -> Iterator[None]:
        for app in tuple(self.hub.apps.values()):
            self.scheduler.guarded(partial(self._sweep_app, app))
            yield
        self.hub.apps.traces.set_quota()
        self.shares.forget_unused()

    def _sweep_app(self, app: AppState) -> None:
        app.monitor.close_unused_tap()
        app.monitor.trace.sweep(time.time())
        app.shrink_tables()
        self.shares.follow_account(app)
        self._enforce_policy(app)

    def _enforce_policy(self, app: AppState) -> None:
        if not app.clients:
            if app.id not in self.directory.by_identity and not app.channels:
                app.monitor.trace.clear()
                self.hub.apps.pop(app.id, None)
        elif app not in self._expelling and (refusal := app.policy.refusal(Action.STAY, time.time())):
            self._expelling.add(app)
            app.share.soon(partial(self.scheduler.in_steps, app.share, self._expel_all(app, refusal)))

    def _expel_all(self, app: AppState, refusal: Refusal) -> Iterator[None]:
        code = 4003 if refusal.retry_after is None else 4100  # After 4100 they keep trying, until a renewal.
        try:
            for client in tuple(app.clients.values()):
                client.expel(refusal.cause, code, refusal.message)
                yield
        finally:
            self._expelling.discard(app)
