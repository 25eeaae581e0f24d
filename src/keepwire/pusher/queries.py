"""The API's reads."""

import math
import time
from typing import TYPE_CHECKING, Any

from msgspec import json

from keepwire.hub.broker import Cached, Occupancy, Page, Stored
from keepwire.net.frames import payload_of
from keepwire.protocol import names
from keepwire.protocol.inbound import Member
from keepwire.protocol.names import Invalid
from keepwire.pusher.publishing import attributes

if TYPE_CHECKING:
    from keepwire.pusher.api import Call

MAX_PAGE = 100
_MAX_PAGE_SIZE = 1024 * 1024


def channels(call: "Call") -> None:
    prefix, info = call.param("filter_by_prefix"), call.param("info")
    if "user_count" in _wanted(call, "user_count", "subscription_count") and not prefix.startswith(
        "presence-"
    ):
        raise Invalid("user_count needs filter_by_prefix=presence-")

    def answer(found: dict[str, Occupancy]) -> None:
        call.answer({"channels": {name: attributes(name, info, each) for name, each in found.items()}})

    call.gateway.hub.broker.occupied(call.space, prefix, call.then(answer))


def channel(call: "Call") -> None:
    name, broker = call.subject, call.gateway.hub.broker
    names.check_channel(name)
    kind, wanted = names.kind_of(name), _wanted(call, "user_count", "subscription_count", "cache")
    if "user_count" in wanted and not kind.presence:
        raise Invalid("only a presence channel has a user_count")
    if "cache" in wanted and not kind.cache:
        raise Invalid("only a cache channel has a cache")

    def answer(found: list[Occupancy]) -> None:
        result = {"occupied": found[0].subscriptions > 0, **attributes(name, call.param("info"), found[0])}
        if "cache" in wanted:
            broker.cached(call.space, name, call.then(lambda cached: call.answer(result | _cache(cached))))
        else:
            call.answer(result)

    broker.occupancy(call.space, [name], call.then(answer))


def users(call: "Call") -> None:
    names.check_channel(call.subject)
    if not names.kind_of(call.subject).presence:
        raise Invalid("only a presence channel has users")

    def answer(members: list[Member]) -> None:
        call.answer({"users": [{"id": member.id} for member in members]})

    call.gateway.hub.broker.members(call.space, call.subject, call.then(answer))


def history(call: "Call") -> None:
    names.check_channel(call.subject)
    if not call.space.policy.rule(call.subject).history:
        raise Invalid("this channel keeps no history")
    after, limit = _number(call, "after", 0, 0, 2**53), _number(call, "limit", MAX_PAGE, 1, MAX_PAGE)
    events: list[Stored] = []

    def read(place: int) -> None:
        call.gateway.hub.broker.history(
            call.space, call.subject, place, limit - len(events), call.then(gather)
        )

    def gather(page: Page) -> None:
        if page.events and page.events[0].seq < page.first and not events:  # Held, but past its bounds.
            read(page.first - 1)
            return
        events.extend(page.events)
        more = bool(page.events) and events[-1].seq < page.head
        if more and len(events) < limit and sum(len(event.frame) for event in events) < _MAX_PAGE_SIZE:
            read(events[-1].seq)
            return
        result = {"epoch": page.epoch, "first": page.first, "head": page.head}
        call.answer(result | {"events": list(map(_stored, events)), "next": events[-1].seq if more else None})

    read(after)


def stats(call: "Call") -> None:
    call.gateway.hub.broker.figures(call.space, call.gateway.figures(call.space), call.then(call.answer))


def connections(call: "Call") -> None:
    def answer(total: dict[str, Any]) -> None:
        call.answer({"connections": total["connections"]})

    call.gateway.hub.broker.figures(call.space, call.gateway.figures(call.space), call.then(answer))


def _wanted(call: "Call", *known: str) -> list[str]:
    wanted = [name for name in call.param("info").replace(" ", "").split(",") if name]
    if unknown := [name for name in wanted if name not in known]:
        raise Invalid(f"info has {unknown[0][:50]!r}; expected any of {', '.join(known)}")
    return wanted


def _number(call: "Call", name: str, default: int, least: int, most: int) -> int:
    text = call.param(name) or str(default)
    if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
        raise Invalid(f"{name} must be a whole number from {least} to {most}")
    return int(text)


def _cache(cached: Cached | None) -> dict[str, Any]:
    return {"cache": cached and {"data": cached.data, "ttl": math.ceil(cached.expires - time.time())}}


def _stored(event: Stored) -> dict[str, Any]:
    frame = json.decode(payload_of(event.frame))
    return {
        "seq": event.seq,
        "name": frame["event"],
        "data": frame["data"],
        "time_ms": int(event.time * 1000),
    }
