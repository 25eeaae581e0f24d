"""The API's reads."""

import math
import time
from functools import partial

from msgspec import Raw, json

from keepwire.hub.broker import MEMBERS_A_PAGE, Cached
from keepwire.protocol import names
from keepwire.protocol.names import Invalid
from keepwire.pusher.call import Call, Json
from keepwire.pusher.publishing import attributes
from keepwire.pusher.steps import result_of


async def channels(call: Call) -> list[bytes]:
    prefix, info = call.param("filter_by_prefix"), call.param("info")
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
    (found,) = await result_of(partial(broker.occupancy, call.app, [name]))
    result = {"occupied": found.subscriptions > 0, **attributes(name, call.param("info"), found)}
    if "cache" in call.param("info").replace(" ", "").split(",") and names.kind_of(name).cache:
        result |= _cache(await result_of(partial(broker.cached, call.app, name)))
    return result


async def users(call: Call) -> Json | list[bytes]:
    broker, name = call.gateway.hub.broker, call.subject
    names.check_channel(name)
    if not names.kind_of(name).presence:
        raise Invalid("only a presence channel has users")
    ids = await result_of(partial(broker.member_ids, call.app, name))
    if call.param("with_user_info") not in ("1", "true"):
        return {"users": [{"id": user_id} for user_id in ids]}
    pieces = list[bytes]()
    async with call.gateway.turns.listing(call.app):
        for at in range(0, len(ids), MEMBERS_A_PAGE):
            if page := await result_of(
                partial(broker.members, call.app, name, ids[at : at + MEMBERS_A_PAGE])
            ):
                entries = [{"id": each.id, "user_info": Raw(each.info)} for each in page]
                pieces.append((b"," if pieces else b"") + json.encode(entries)[1:-1])
            await call.pause()
    return [b'{"users":[', *pieces, b"]}"]


async def stats(call: Call) -> Json:
    own = call.gateway.figures(call.app)
    total: Json = await result_of(partial(call.gateway.hub.broker.figures, call.app, own))
    return total


async def connections(call: Call) -> Json:
    return {"connections": (await stats(call))["connections"]}


def _cache(cached: Cached | None) -> Json:
    return {"cache": cached and {"data": cached.data, "ttl": math.ceil(cached.expires - time.time())}}
