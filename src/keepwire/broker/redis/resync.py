"""After an outage: tells Redis all that this node holds, and this node's clients all that they missed.

Each reply is applied in its callback and not after an `await`, so that no later message comes before it.
"""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from keepwire.broker.redis.broker import RedisBroker, entry
from keepwire.broker.redis.replica import history_bounds, page_of
from keepwire.broker.redis.wire import Argument, Failed
from keepwire.hub.space import Channel, Client, Space
from keepwire.net.frames import encode
from keepwire.protocol import outbound

_ITEMS_A_CALL = 500
_ITEMS_A_RENEWAL = 5000  # When all nodes state at once, Redis may need longer than a lease for each.


class Resync:
    def __init__(self, broker: RedisBroker) -> None:
        self._broker = broker
        self._member = broker.member
        self._hub = broker.member.hub

    def state(self, *, restoring: bool) -> None:
        """In one step of the loop, so that every later change follows what is stated."""
        member = self._member
        member.stated = True
        self._broker.replica.filling = {channel for _, channel in self._channels() if channel.position}
        for space in self._hub.spaces.values():
            member.attach(space.id)
            self._broker.seats.changed(space)
            for name in space.channels:
                member.subscribe(space.id, name)
        items = 0
        for space in self._hub.spaces.values():
            held = _held(space)
            while some := list(islice(held, _ITEMS_A_CALL)):
                member.run(member.insist, space.id, "state", int(restoring), *chain.from_iterable(some))
                if (items := items + len(some)) >= _ITEMS_A_RENEWAL:
                    member.wire.call(member.insist, *member.renewal(burying=False))
                    items = 0

    async def fill_history(self) -> None:
        filling = self._broker.replica.filling
        await asyncio.gather(*(self._fill(*each) for each in self._channels() if each[1] in filling))

    def recount(self, *, restoring: bool) -> None:
        """Sends subscription counts again, to every node."""
        for space, channel in self._channels():
            if space.policy.settings.subscription_count and not channel.kind.presence:
                self._member.run(self._member.insist, space.id, "recount", channel.name, int(restoring))

    def refresh(self) -> None:
        """Members and watchlists."""
        for space, channel in self._channels():
            if channel.kind.presence:
                self._read(partial(self._set_members, channel), space, "look", channel.name, 1, 0, 0)
        for space in self._hub.spaces.values():
            for client in space.clients.values():
                if client.watchlist and client not in self._broker.parked:
                    self._read(partial(_send_watchlist, client), space, "online", *client.watchlist)

    async def _fill(self, space: Space, channel: Channel) -> None:
        replica = self._broker.replica
        while channel in replica.filling and channel.position:
            self._read(
                lambda answer: replica.fill(space, channel, page_of(answer)),
                space,
                "read",
                *(channel.name, channel.position.seq, _ITEMS_A_CALL, *history_bounds(channel.rule)),
            )
            await self._member.wire.ask("PING")

    def _set_members(self, channel: Channel, state: Any) -> None:
        self._broker.replica.set_members(channel, state[0])

    def _read(self, apply: Callable[[Any], None], space: Space, operation: str, *arguments: Argument) -> None:
        def answered(answer: Any) -> None:
            self._member.insist(answer) if isinstance(answer, Failed) else apply(answer)

        self._member.run(answered, space.id, operation, *arguments)

    def _channels(self) -> Iterator[tuple[Space, Channel]]:
        return ((space, each) for space in self._hub.spaces.values() for each in space.channels.values())


def _send_watchlist(client: Client, found: list[bytes]) -> None:
    online = [user_id.decode() for user_id in found]
    offline = [user_id for user_id in client.watchlist if user_id not in online]
    if not client.closing:
        client.send(encode(outbound.watchlist(online, offline)))


def _held(space: Space) -> Iterator[tuple[Argument, ...]]:
    for name, channel in space.channels.items():
        yield entry(name), len(channel.subscribers), ""
        for user_id in channel.sockets:
            yield entry(name, user_id), 1, bytes(channel.members.get(user_id) or b"null")
    for user_id in space.users:
        yield f"u{user_id}", 1, ""
