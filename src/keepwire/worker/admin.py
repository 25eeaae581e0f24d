"""Answers the console's questions, over a Unix socket that only the server's own user can reach."""

import asyncio
import heapq
import json
import os
import time
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from keepwire import __version__
from keepwire.hub.broker import Done, Occupancy
from keepwire.hub.space import Space
from keepwire.logs import log
from keepwire.net.backlog import FILL_BOUNDS
from keepwire.net.http import HttpError
from keepwire.protocol.inbound import Member, Publish
from keepwire.protocol.names import Invalid, kind_of
from keepwire.pusher.publishing import checked
from keepwire.pusher.session import Session
from keepwire.tenants.policy import Action, Refusal

if TYPE_CHECKING:
    from keepwire.worker.node import Node

T = TypeVar("T")
Json = dict[str, Any]
_COUNTERS = ("internal_errors", "accept_errors", "descriptor_refusals", "held_publishes", "history_failures")
_SLOWEST = 20


class Admin:
    def __init__(self, node: "Node") -> None:
        self._node = node

    async def answer(self, request: Json) -> Json:
        node, command = self._node, request.get("command")
        if command == "stats":
            return await self._stats(request.get("apps"))
        if (policy := node.directory.by_id.get(request.get("app", ""))) is None:
            return {"error": "there is no such app"}
        space, limit = node.hub.space(policy), request.get("limit", 200)
        try:
            match command:
                case "channels":
                    return await self._channels(space, request.get("prefix", ""), limit)
                case "members":
                    return await self._members(space, request["channel"], limit)
                case "slowest":
                    return self._slowest(space)
                case "tap":
                    return node.hub.tap(space).read(request.get("after", 0))
                case "publish":
                    return await self._publish(
                        space, Publish(request["event"], request["data"], request["channel"])
                    )
                case "deliveries":
                    return {"deliveries": node.webhooks.deliveries(space.id)}
                case "retry":
                    retried = node.webhooks.retry(space.id, request["delivery"])
                    return {} if retried else {"error": "that delivery is not waiting to be sent again"}
        except (Invalid, HttpError) as error:
            return {"error": str(error)}
        return {"error": f"unknown command {command!r}"}

    async def _stats(self, apps: list[str] | None) -> Json:
        node, reactor, backlog = self._node, self._node.reactor, self._node.reactor.backlog
        spaces = [
            node.hub.spaces[app]
            for app in (node.hub.spaces if apps is None else apps)
            if app in node.hub.spaces
        ]
        figures = []
        for space in spaces:
            figures.append(node.figures(space))
            if len(figures) % 50 == 0:
                await asyncio.sleep(0)
        counters = dict.fromkeys(_COUNTERS, 0) | reactor.counters | node.backend.counters()
        return {
            "node": node.name,
            "pid": os.getpid(),
            "version": __version__,
            "send_path": reactor.send_path,
            "ready": node.gateway.ready,
            "loop_lag": max(0.0, *node.lags),
            "shedding": node.gateway.overload.level.name.lower(),
            "sockets": len(reactor.connections),
            "timers": len(reactor.wheel),
            "channels": sum(len(space.channels) for space in node.hub.spaces.values()),
            "outbox": {
                "count": len(backlog.outboxes),
                "bytes": backlog.size,
                "budget": backlog.budget,
                "fill": {"bounds": FILL_BOUNDS, "counts": backlog.fill_counts, "sum": backlog.fill_sum},
                "p99": backlog.recent_p99(),
            },
            "counters": counters | {"dropped_log_lines": log.dropped},
            "refusals": node.gateway.refusals,
            "apps": figures,
        }

    async def _channels(self, space: Space, prefix: str, limit: int) -> Json:
        found: dict[str, Occupancy] = await self._ask(
            lambda done: self._node.backend.occupied(space, prefix, done)
        )
        channels = [
            {
                "name": name,
                "subscription_count": count,
                "user_count": users if kind_of(name).presence else None,
            }
            for name, (count, users) in heapq.nlargest(limit, found.items(), key=lambda item: item[1])
        ]
        return {"channels": channels, "total": len(found)}

    async def _members(self, space: Space, channel: str, limit: int) -> Json:
        found: list[Member] = await self._ask(lambda done: self._node.backend.members(space, channel, done))
        # Numbers that are not finite as floats would not be JSON any more.
        members = [
            {"id": each.id, "info": json.loads(each.info, parse_float=_finite)} for each in found[:limit]
        ]
        return {"members": members, "total": len(found)}

    def _slowest(self, space: Space) -> Json:
        backlog = self._node.reactor.backlog
        behind = [
            (c, box) for c, box in backlog.outboxes.items() if isinstance(c, Session) and c.space is space
        ]
        return {
            "connections": [
                {
                    "socket_id": session.socket_id,
                    "address": session.address,
                    "user_id": session.user and session.user.id,
                    "queued_bytes": len(outbox),
                    "fill": backlog.fill(outbox),
                    "stalled_seconds": monotonic() - outbox.progress_at,
                }
                for session, outbox in heapq.nlargest(_SLOWEST, behind, key=lambda item: len(item[1]))
            ]
        }

    async def _publish(self, space: Space, request: Publish) -> Json:
        if refusal := space.policy.refusal(Action.PUBLISH, time.time()):
            raise Invalid(refusal.message)
        events = checked(space.policy.settings, request)
        await self._ask(partial(self._node.backend.publish, space, events, None))
        return {}

    @staticmethod
    async def _ask(call: Callable[[Done[T]], None]) -> T:
        future: asyncio.Future[T | Refusal] = asyncio.get_running_loop().create_future()
        call(lambda result: None if future.done() else future.set_result(result))
        if isinstance(result := await future, Refusal):
            raise Invalid(result.message)
        return result


def _finite(number: str) -> float | str:
    return float(number) if abs(float(number)) != float("inf") else number
