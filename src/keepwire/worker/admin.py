"""Answers the console's questions, over a Unix socket that only the server's own user can reach."""

import asyncio
import heapq
import json
import os
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from keepwire import __version__
from keepwire.hub.broker import MEMBERS_A_PAGE, Done, Occupancy
from keepwire.hub.state import AppState
from keepwire.logs import log
from keepwire.net.backlog import FILL_BOUNDS
from keepwire.net.http import HttpError
from keepwire.net.reactor import Reactor
from keepwire.net.websocket import WebSocket
from keepwire.protocol.inbound import Publish
from keepwire.protocol.names import Invalid, kind_of
from keepwire.pusher.gateway import Gateway
from keepwire.pusher.publishing import checked
from keepwire.pusher.router import PublicRouter
from keepwire.pusher.session import Session
from keepwire.tenants.policy import Action, Refusal
from keepwire.webhooks.service import Webhooks
from keepwire.worker.ports import Ports
from keepwire.worker.shares import Shares

T = TypeVar("T")
Json = dict[str, Any]
_COUNTERS = (
    "internal_errors",
    "accept_errors",
    "descriptor_refusals",
    "descriptor_evictions",
    "inbox_disconnects",
    "held_publishes",
    "paced_joins",
    "history_failures",
    "history_squeezes",
    "bad_proxy_headers",
    "tls_handshakes",
    "tls_handshake_failures",
    "tls_handshakes_cut",
    "tls_plain_requests",
    "tls_record_errors",
)
_SLOWEST = 20


class Admin:
    def __init__(
        self,
        name: str,
        gateway: Gateway,
        router: PublicRouter,
        reactor: Reactor,
        webhooks: Webhooks,
        shares: Shares,
        ports: Ports,
    ) -> None:
        self._ports = ports
        self._name, self._gateway, self._hub, self._router = name, gateway, gateway.hub, router
        self._streams, self._webhooks, self._shares = reactor.streams, webhooks, shares

    async def answer(self, request: Json) -> Json:
        """Requests name apps by identity."""
        command = request.get("command")
        if command == "stats":
            return await self._stats(request.get("apps"))
        if (policy := self._gateway.directory.by_identity.get(request.get("app", ""))) is None:
            return {"error": "there is no such app"}
        app, limit = self._hub.apps.of(policy), request.get("limit", 200)
        try:
            match command:
                case "channels":
                    return await self._channels(app, request.get("prefix", ""), limit)
                case "members":
                    return await self._members(app, request["channel"], limit)
                case "slowest":
                    return self._slowest(app)
                case "tap":
                    return app.monitor.open_tap().read(request.get("after", 0))
                case "publish":
                    return await self._publish(
                        app, Publish(request["event"], request["data"], request["channel"])
                    )
                case "deliveries":
                    return {"deliveries": self._webhooks.deliveries(app.id)}
                case "retry":
                    retried = self._webhooks.retry(app.id, request["delivery"])
                    return {} if retried else {"error": "that delivery is not waiting to be sent again"}
        except (Invalid, HttpError) as error:
            return {"error": str(error)}
        return {"error": f"unknown command {command!r}"}

    async def _stats(self, app_ids: list[str] | None) -> Json:
        hub, gateway, backlog = self._hub, self._gateway, self._streams.backlog
        figures = []
        known = hub.apps.keys() & gateway.directory.by_identity.keys()  # A deleted app's id may be another's.
        for app in [hub.apps[each] for each in (hub.apps if app_ids is None else app_ids) if each in known]:
            identity = {"identity": app.id} if app.policy.settings.incarnation else {}
            figures.append(gateway.figures(app) | identity)
            if len(figures) % 50 == 0:
                await asyncio.sleep(0)
        counters = dict.fromkeys(_COUNTERS, 0) | hub.scheduler.counters | hub.broker.counters()
        return {
            "node": self._name,
            "pid": os.getpid(),
            "version": __version__,
            "send_path": hub.scheduler.send_path,
            "ready": gateway.ready,
            "loop_lag": self._shares.loop_lag,
            "shedding": gateway.shedding.worst.name.lower(),
            "sockets": len(self._streams),
            "timers": len(self._streams.wheel),
            "channels": sum(len(app.channels) for app in hub.apps.values()),
            "outbox": {
                "count": len(backlog.outboxes),
                "bytes": backlog.budget.used,
                "budget": backlog.budget.limit,
                "fill": {"bounds": FILL_BOUNDS, "counts": backlog.fill_counts, "sum": backlog.fill_sum},
                "p99": backlog.recent_p99(),
            },
            "counters": counters | {"dropped_log_lines": log.dropped},
            "refusals": self._router.refusals,
            **self._shares.report(),
            **self._ports.report(),
            "apps": figures,
        }

    async def _channels(self, app: AppState, prefix: str, limit: int) -> Json:
        busiest: dict[str, Occupancy] = {}
        seen, cursor = set[str](), None
        while True:
            page, cursor = await _ask(partial(self._hub.broker.occupied, app, prefix, cursor))
            busiest = dict(heapq.nlargest(limit, (busiest | page).items(), key=lambda item: item[1]))
            seen.update(page)
            if cursor is None:
                break
            await _next_round(app)
        channels = [
            {
                "name": name,
                "subscription_count": count,
                "user_count": users if kind_of(name).presence else None,
            }
            for name, (count, users) in busiest.items()
        ]
        return {"channels": channels, "total": len(seen)}

    async def _members(self, app: AppState, channel: str, limit: int) -> Json:
        ids, members = await _ask(partial(self._hub.broker.member_ids, app, channel)), []
        for at in range(0, min(limit, len(ids)), MEMBERS_A_PAGE):
            page = await _ask(
                partial(self._hub.broker.members, app, channel, ids[at : min(limit, at + MEMBERS_A_PAGE)])
            )
            members += [{"id": each.id, "info": json.loads(each.info, parse_float=_finite)} for each in page]
            await _next_round(app)
        return {"members": members, "total": len(ids)}

    def _slowest(self, app: AppState) -> Json:
        sizes = self._streams.backlog.budget.sizes
        streams = sorted(
            (each for each in sizes if each.owner is app.share), key=sizes.__getitem__, reverse=True
        )
        links = (stream.handler for stream in streams if not stream.closing)
        receivers = (link.receiver for link in links if isinstance(link, WebSocket))
        sessions = (each for each in receivers if isinstance(each, Session) and each.app is app)
        behind = [
            {
                "socket_id": session.socket_id,
                "address": session.link.address,
                "user_id": session.user and session.user.id,
                **lag._asdict(),
            }
            for session in islice(sessions, _SLOWEST)
            if (lag := session.link.lag)
        ]
        return {"connections": behind}

    async def _publish(self, app: AppState, request: Publish) -> Json:
        if refusal := app.policy.refusal(Action.PUBLISH, time.time()):
            raise Invalid(refusal.message)
        await _ask(partial(self._hub.publish, app, checked(app.policy.settings, request), None))
        return {}


async def _ask(operation: Callable[[Done[T]], None]) -> T:
    future: asyncio.Future[T | Refusal] = asyncio.get_running_loop().create_future()
    operation(lambda result: None if future.done() else future.set_result(result))
    if isinstance(result := await future, Refusal):
        raise Invalid(result.message)
    return result


async def _next_round(app: AppState) -> None:
    reached = asyncio.Event()
    app.share.soon(reached.set)
    await reached.wait()


def _finite(number: str) -> float | str:
    """A number too large for a float stays text, since Infinity is not JSON."""
    return float(number) if abs(float(number)) != float("inf") else number
