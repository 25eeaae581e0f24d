"""Builds one worker out of its parts, and gives them their ticks."""

import asyncio
import random
import socket
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

from keepwire.hub.backend import Backend
from keepwire.hub.hub import Hub
from keepwire.hub.space import Space
from keepwire.hub.standalone import Standalone
from keepwire.logs import log
from keepwire.net.listener import Listener
from keepwire.net.reactor import Reactor
from keepwire.pusher.gateway import Gateway, Phase
from keepwire.pusher.visitor import Visitor
from keepwire.settings.addresses import machine_name
from keepwire.settings.server import Settings
from keepwire.tenants.directory import Directory
from keepwire.tenants.meter import Meter
from keepwire.tenants.policy import Action
from keepwire.tenants.roster import Roster
from keepwire.webhooks.service import Webhooks
from keepwire.worker.admin import Admin
from keepwire.worker.balance import Balance

_TICK = 0.1
_TICKS_A_SECOND = 10


class Node:
    def __init__(self, settings: Settings, index: int, listeners: Sequence[socket.socket]) -> None:
        self.settings = settings
        self.name = f"{machine_name(settings.data_dir)}/worker-{index}"
        self.directory = Directory(settings)
        self.roster = Roster(settings, self.directory)
        self.roster.refresh()
        self.meter = Meter(settings, self.directory)
        self.reactor = Reactor(settings)
        self.webhooks = Webhooks(settings, self.directory, index)
        self.hub = Hub(self.reactor, self.webhooks)
        self.admin = Admin(self)
        self.backend = self._choose_backend(index)
        self.hub.broker = self.backend
        self.gateway = Gateway(self.hub, self.directory, self.backend.limiter, self.figures)
        self.listeners = [Listener(self.reactor, sock, partial(Visitor, self.gateway)) for sock in listeners]
        self._balance = None
        if settings.workers > 1:
            self._balance = Balance(settings.data_dir / "run" / "balance", index, settings.workers)
            for listener in self.listeners:
                listener.defer = self._should_leave_accepting
        self.lags: deque[float] = deque([0.0], maxlen=10 * _TICKS_A_SECOND)
        self._ticks = 0
        self._tick_due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def start(self, paused_for: float = 0.0) -> None:
        self.reactor.start(paused_for)
        self._should_leave_accepting()  # The others need not wait for a tick to learn that we are here.
        self._schedule_tick()

    def pause(self) -> None:
        self.reactor.pause()
        if self._timer:
            self._timer.cancel()

    @property
    def idle(self) -> bool:
        """Nothing is half done, so everything that matters is plain data."""
        return self.reactor.idle and not self.gateway.holds and self.backend.idle

    def figures(self, space: Space) -> dict[str, Any]:
        extra = {
            "history_bytes": self.backend.history_size(space.id),
            "webhooks": self.webhooks.counters(space.id),
        }
        return space.figures() | extra

    def refresh_tenants(self) -> None:
        for policy in self.roster.refresh():
            if (space := self.hub.spaces.get(policy.settings.id)) and self.reactor.running:
                self._enforce_standing(space)

    async def drain(self) -> None:
        """A real stop. Clients get events until their turn, and back ends are served to the last."""
        settings, deadline = self.settings, monotonic() + self.settings.stop_grace * 0.85
        self.gateway.phase = Phase.UNREADY
        await asyncio.sleep(settings.drain_delay)
        self.gateway.phase = Phase.CLOSING
        clients = [client for space in self.hub.spaces.values() for client in space.clients.values()]
        random.shuffle(clients)
        began = monotonic()
        for place, client in enumerate(clients):
            await asyncio.sleep(max(0.0, began + settings.drain_window * place / len(clients) - monotonic()))
            self.reactor.soon(partial(client.dismiss, 4200, "the server is stopping; connect again"))
        patience = min(deadline, monotonic() + 1)
        while monotonic() < patience and not (self.idle and self._all_said()):
            await asyncio.sleep(0.01)
        self.pause()
        await self.backend.close()
        await self.webhooks.close(max(0.1, min(2.0, deadline - monotonic())))
        self.meter.flush()

    def _choose_backend(self, index: int) -> Backend:
        if not self.settings.redis:
            return Standalone(self.hub, self.directory, index)
        from keepwire.broker.redis.backend import Clustered  # Its libraries are an extra.

        return Clustered(self.hub, self.directory, self.name, self.figures, self.admin.answer)

    def _should_leave_accepting(self) -> bool:
        return self._balance is not None and self._balance.should_wait(
            len(self.reactor.connections), self.listeners[0].full
        )

    def _all_said(self) -> bool:
        connections = self.reactor.connections.values()
        return not any(each.closing or each.inbox or each.outbox is not None for each in connections)

    def _schedule_tick(self) -> None:
        self._tick_due = monotonic() + _TICK
        self._timer = self.reactor.loop.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        now = monotonic()
        self.lags.append(max(now - self._tick_due, self.reactor.lag))
        self._schedule_tick()
        overload, level = self.gateway.overload, self.gateway.overload.level
        overload.observe(self.lags[-1], now)
        if overload.level != level:
            log.warning(
                "overload has changed", shedding=overload.level.name.lower(), lag=round(self.lags[-1], 3)
            )
        self._should_leave_accepting()  # Which also tells the other workers that we are here.
        self.reactor.tick()
        self.webhooks.tick(now)
        self.backend.tick(now)
        self.refresh_tenants()
        self._ticks += 1
        if self._ticks % _TICKS_A_SECOND == 0:
            self.meter.tick()
            self.backend.sweep()
            self.hub.close_unused_taps()
            for space in tuple(self.hub.spaces.values()):
                self._enforce_standing(space)

    def _enforce_standing(self, space: Space) -> None:
        if not space.clients:
            if space.id not in self.directory.by_id:
                del self.hub.spaces[space.id]
        elif refusal := space.policy.refusal(Action.STAY, time.time()):
            # After 4100 they keep trying, so a renewal brings them back.
            code = 4003 if refusal.retry_after is None else 4100
            for client in space.clients.values():
                self.reactor.soon(partial(client.expel, refusal.cause, code, refusal.message))
