"""Answers the console's questions, over a Unix socket that only the server's own user can reach."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice
from typing import Any

from keepwire import __version__
from keepwire.hub.state import AppState
from keepwire.logs import log
from keepwire.net.backlog import FILL_BOUNDS
from keepwire.net.http import HttpError
from keepwire.net.reactor import Reactor
from keepwire.net.stream_link import StreamLink
from keepwire.protocol.inbound import Publish
from keepwire.protocol.names import Invalid
from keepwire.pusher.gateway import Gateway
from keepwire.pusher.publishing import checked
from keepwire.pusher.router import PublicRouter
from keepwire.pusher.session import Session
from keepwire.tenants.policy import Action
from keepwire.webhooks.service import Webhooks
from keepwire.worker import lookups, trace_search
from keepwire.worker.ports import Ports
from keepwire.worker.shares import Shares

Json = dict[str, Any]
_COUNTERS = (
    "internal_errors",
    "accept_errors",
    "descriptor_refusals",
    "descriptor_evictions",
    "inbox_disconnects",
    "held_publishes",
    "paced_joins",
    "passed_requests",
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
        read_roster: Callable[[], Awaitable[None]],
    ) -> None:
        self._ports, self._read_roster = ports, read_roster
        self._name, self._gateway, self._hub, self._router = name, gateway, gateway.hub, router
        self._streams, self._webhooks, self._shares = reactor.streams, webhooks, shares

    async def answer(self, request: Json) -> Json:
        """Requests name apps by identity."""
        command = request.get("command")
        if command == "stats":
            return await self._stats(
                request.get("apps"), request.get("limit"), request.get("only_apps", False)
            )
        if command == "read_roster":
            await self._read_roster()
            return {}
        if (policy := self._gateway.directory.by_identity.get(request.get("app", ""))) is None:
            return {"error": "there is no such app"}
        app, limit = self._hub.apps.of(policy), request.get("limit", 200)
        broker, search = self._hub.broker, request.get("search", "")
        try:
            match command:
                case "channels":
                    return await lookups.channels(broker, app, request.get("prefix", ""), search, limit)
                case "members":
                    after = request.get("after", "")
                    return await lookups.members(broker, app, request["channel"], search, after, limit)
                case "history":
                    return await lookups.history(
                        broker, app, request["channel"], request.get("before"), limit
                    )
                case "sockets":
                    return await lookups.sockets(app, request["user"], limit)
                case "trace":
                    return await trace_search.search(
                        app, request["channel"], request["user"], request["socket"], limit
                    )
                case "nearest":
                    return await trace_search.nearest(broker, app, request["channels"])
                case "slowest":
                    return self._slowest(app)
                case "tap":
                    return app.monitor.open_tap().read(request.get("after", 0))
                case "publish":
                    return await self._publish(
                        app,
                        Publish(request["event"], request["data"], request["channel"]),
                        request.get("key"),
                    )
                case "deliveries":
                    return {"deliveries": self._webhooks.deliveries(app.id)}
                case "retry":
                    retried = self._webhooks.retry(app.id, request["delivery"])
                    return {} if retried else {"error": "that delivery is not waiting to be sent again"}
                case "retry_all":
                    return await self._retry_all(app)
        except (Invalid, HttpError) as error:
            return {"error": str(error), "invalid": not isinstance(error, lookups.Unavailable)}
        return {"error": f"unknown command {command!r}"}

    async def _stats(self, app_ids: list[str] | None, limit: int | None, only_apps: bool) -> Json:
        """Beyond `limit`, apps are only named, under "more_apps"."""
        hub, gateway, backlog = self._hub, self._gateway, self._streams.backlog
        figures, wanted = [], list(hub.apps) if app_ids is None else app_ids
        for identity in wanted[:limit]:
            # A deleted app's id may be another's.
            if (app := hub.apps.get(identity)) and identity in gateway.directory.by_identity:
                figures.append(
                    gateway.figures(app) | ({"identity": identity} if app.policy.settings.incarnation else {})
                )
                if len(figures) % 50 == 0:
                    await asyncio.sleep(0)
        if only_apps:
            return {"apps": figures}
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
            **({"more_apps": wanted[limit:]} if limit else {}),
        }

    def _slowest(self, app: AppState) -> Json:
        sizes = self._streams.backlog.budget.sizes
        streams = sorted(
            (each for each in sizes if each.owner is app.share), key=sizes.__getitem__, reverse=True
        )
        links = (stream.handler for stream in streams if not stream.closing)
        receivers = (link.receiver for link in links if isinstance(link, StreamLink))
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

    async def _retry_all(self, app: AppState) -> Json:
        count = 0
        for retried in self._webhooks.retry_all(app.id):
            count += retried
            await lookups.next_round(app)
        return {"retried": count}

    async def _publish(self, app: AppState, request: Publish, key: str | None) -> Json:
        if refusal := app.policy.refusal(Action.PUBLISH, time.time()):
            raise Invalid(refusal.message)
        await lookups.ask(partial(self._hub.publish, app, checked(app.policy.settings, request), key))
        return {}
