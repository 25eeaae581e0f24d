"""The console's looks inside one app. Each takes the app's own turns, a small piece at a time."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from msgspec import json

from keepwire.hub.broker import MEMBERS_A_PAGE, Broker, Done, Occupancy, Stored
from keepwire.hub.state import AppState, Client
from keepwire.protocol.names import Invalid, check_channel, kind_of
from keepwire.tenants.policy import Refusal

T = TypeVar("T")
Json = dict[str, Any]

_NAMES_A_ROUND = 1000
_CHANNELS_SHOWN = 50  # Of one socket.
_DATA_SHOWN = 10_000  # Characters of one event.


class Unavailable(Invalid):
    """The broker refused, though the question was good."""


async def channels(broker: Broker, app: AppState, prefix: str, search: str, limit: int) -> Json:
    busiest: dict[str, Occupancy] = {}
    seen, cursor, search = set[str](), None, search.lower()
    while True:
        page, cursor = await ask(partial(broker.occupied, app, prefix, cursor))
        page = {name: occupancy for name, occupancy in page.items() if search in name.lower()}
        busiest = dict(heapq.nlargest(limit, (busiest | page).items(), key=lambda item: item[1]))
        seen.update(page)
        if cursor is None:
            break
        await next_round(app)
    found = []
    async for names in pieces(app, list(busiest), 20):  # Rules can be costly to match.
        found += [
            {
                "name": name,
                "subscription_count": busiest[name].subscriptions,
                "user_count": busiest[name].users if kind_of(name).presence else None,
                "has_history": app.policy.rule(name).history > 0,
            }
            for name in names
        ]
    return {"channels": found, "total": len(seen)}


async def members(broker: Broker, app: AppState, channel: str, search: str, after: str, limit: int) -> Json:
    """By id. `user_info` stays text, since it may hold numbers that no parser on the way would keep."""
    first, total, search = list[str](), 0, search.lower()
    async for ids in pieces(app, await ask(partial(broker.member_ids, app, channel)), _NAMES_A_ROUND):
        wanted = [each for each in ids if search in each.lower()]
        first = sorted(first + [each for each in wanted if not after or each > after])[: limit + 1]
        total += len(wanted)
    found = []
    async for ids in pieces(app, first[:limit], MEMBERS_A_PAGE):
        page = await ask(partial(broker.members, app, channel, ids))
        found += [{"id": each.id, "info_text": each.info.decode()} for each in page]
    return {"members": found, "total": total, "next": first[limit - 1] if len(first) > limit else None}


async def history(broker: Broker, app: AppState, channel: str, before: int | None, limit: int) -> Json:
    """Newest first."""
    check_channel(channel)
    if not app.policy.rule(channel).history:
        raise Invalid("this channel keeps no history")
    read = partial(broker.history, app, channel, fresh=True)
    window, _ = await ask(partial(read, 0, 1))
    last = window.head if before is None else min(window.head, before - 1)
    start = after = max(window.first - 1, last - limit)
    events: list[Json] = []
    while after < last and (page := (await ask(partial(read, after, last - after))).events):
        events += [_shown(each) for each in page if each.seq <= last]
        after = page[-1].seq
        await next_round(app)
    return {**window._asdict(), "events": events[::-1], "next": start + 1 if start >= window.first else None}


async def sockets(app: AppState, user_id: str, limit: int) -> Json:
    """This worker's that have signed in as the user, or are that member of a presence channel."""
    found, total, looked = [], 0, 0
    for client in list(app.clients.values()):
        signed_in = client.user is not None and client.user.id == user_id
        if signed_in or user_id in client.channels.values():
            total += 1
            if total <= limit:
                found.append(_socket(client) | {"signed_in": signed_in})
        if (looked := looked + 1 + len(client.channels)) >= _NAMES_A_ROUND:
            looked = 0
            await next_round(app)
    return {"sockets": found, "total": total}


async def ask(operation: Callable[[Done[T]], None]) -> T:
    future: asyncio.Future[T | Refusal] = asyncio.get_running_loop().create_future()
    operation(lambda result: None if future.done() else future.set_result(result))
    if isinstance(result := await future, Refusal):
        raise Unavailable(result.message)
    return result


async def next_round(app: AppState) -> None:
    reached = asyncio.Event()
    app.share.soon(reached.set)
    await reached.wait()


async def pieces(app: AppState, items: Sequence[T], size: int) -> AsyncIterator[Sequence[T]]:
    for start in range(0, len(items), size):
        yield items[start : start + size]
        await next_round(app)


def _shown(event: Stored) -> Json:
    message = json.decode(event.payload)
    data = message["data"] if isinstance(message["data"], str) else json.encode(message["data"]).decode()
    return {
        "seq": event.seq,
        "time": event.time,
        "name": message["event"],
        "data": data[:_DATA_SHOWN],
        "length": len(data),
    }


def _socket(client: Client) -> Json:
    return {
        "socket_id": client.socket_id,
        "address": client.link.address,
        "channels": list(islice(client.channels, _CHANNELS_SHOWN)),
        "subscriptions": len(client.channels),
    }
