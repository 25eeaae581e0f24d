"""The API's reads."""

import math
import time
from functools import partial

from msgspec import json

from keepwire.hub.broker import Cached
from keepwire.protocol import names
from keepwire.protocol.names import Invalid
from keepwire.pusher.call import Call, Json
from keepwire.pusher.publishing import attributes
from keepwire.pusher.steps import result_of


async def channels(call: Call) -> list[bytes]:
    prefix, info = call.param("filter_by_prefix"), call.param("info")
    wanted = _wanted(call, "user_count", "subscription_count")
    if "user_count" in wanted and not prefix.startswith("presence-"):
        raise Invalid("user_count needs filter_by_prefix=presence-")
    pieces, seen, cursor = [b'{"channels":{'], set[str](), None
    async with call.gateway.turns.listing(call.app):
        while True:
            found, cursor = await result_of(
                partial(call.gateway.hub.broker.occupied, call.app, prefix, cursor)
            )
            if page := {
                name: attributes(name, info, each) for name, each in found.items() if name not in seen
            }:
                pieces.append((b"," if seen else b"") + json.encode(page)[1:-1])
                seen.update(page)
            if cursor is None:
                return [*pieces, b"}}"]
            await call.gateway.turns.next_round(call.app)


async def channel(call: Call) -> Json:
    name, broker = call.subject, call.gateway.hub.broker
    names.check_channel(name)
    kind, wanted = names.kind_of(name), _wanted(call, "user_count", "subscription_count", "cache")
    if "user_count" in wanted and not kind.presence:
        raise Invalid("only a presence channel has a user_count")
    if "cache" in wanted and not kind.cache:
        raise Invalid("only a cache channel has a cache")
    (found,) = await result_of(partial(broker.occupancy, call.app, [name]))
    result = {"occupied": found.subscriptions > 0, **attributes(name, call.param("info"), found)}
    if "cache" in wanted:
        result |= _cache(await result_of(partial(broker.cached, call.app, name)))
    return result


async def users(call: Call) -> Json:
    names.check_channel(call.subject)
    if not names.kind_of(call.subject).presence:
        raise Invalid("only a presence channel has users")
    ids = await result_of(partial(call.gateway.hub.broker.member_ids, call.app, call.subject))
    return {"users": [{"id": user_id} for user_id in ids]}


async def stats(call: Call) -> Json:
    own = call.gateway.figures(call.app)
    total: Json = await result_of(partial(call.gateway.hub.broker.figures, call.app, own))
    return total


async def connections(call: Call) -> Json:
    return {"connections": (await stats(call))["connections"]}


def _wanted(call: Call, *known: str) -> list[str]:
    wanted = [name for name in call.param("info").replace(" ", "").split(",") if name]
    if unknown := [name for name in wanted if name not in known]:
        raise Invalid(f"info has {unknown[0][:50]!r}; expected any of {', '.join(known)}")
    return wanted


def _cache(cached: Cached | None) -> Json:
    return {"cache": cached and {"data": cached.data, "ttl": math.ceil(cached.expires - time.time())}}
