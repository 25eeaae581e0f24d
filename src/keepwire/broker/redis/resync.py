"""After an outage: registers this node's entries with Redis again, and tells its clients what they missed.

Each reply is applied in its callback and not after an `await`, so that no later message comes before it.
"""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from keepwire.broker.redis import replies
from keepwire.broker.redis.names import history_bounds
from keepwire.broker.redis.quotas import ConnectionQuotas
from keepwire.broker.redis.registration import Registration, entry
from keepwire.broker.redis.replica import Replica
from keepwire.broker.redis.wire import Argument, Failed
from keepwire.hub.channel import Channel
from keepwire.hub.delivery import Delivery
from keepwire.hub.state import Apps, AppState
from keepwire.protocol.outbound import Position

_ITEMS_A_CALL = 500
_ITEMS_A_RENEWAL = 5000  # When all nodes register at once, Redis may need longer than a lease for each.


class Resync:
    def __init__(
        self, redis: Registration, apps: Apps, delivery: Delivery, replica: Replica, quotas: ConnectionQuotas
    ) -> None:
        self._redis, self._apps, self._delivery = redis, apps, delivery
        self._replica, self._quotas = replica, quotas

    def register(self, *, restoring: bool) -> None:
        """In one step of the loop, so that every later change reaches Redis after it."""
        redis = self._redis
        redis.registered = True
        self._replica.filling = {channel for _, channel in self._channels() if channel.position}
        for app in self._apps.values():
            redis.attach(app.id)
            self._quotas.changed(app)
            for name in app.channels:
                redis.subscribe(app.id, name)
        items = 0
        for app in self._apps.values():
            entries = _entries(app)
            while some := list(islice(entries, _ITEMS_A_CALL)):
                redis.run(
                    redis.drop_on_failure, app.id, "register", int(restoring), *chain.from_iterable(some)
                )
                if (items := items + len(some)) >= _ITEMS_A_RENEWAL:
                    redis.wire.call(redis.drop_on_failure, *redis.renewal(reaping=False))
                    items = 0

    async def fill_history(self) -> None:
        filling = self._replica.filling
        await asyncio.gather(*(self._fill(*each) for each in self._channels() if each[1] in filling))

    def recount(self, *, restoring: bool) -> None:
        """Sends subscription counts again, to every node."""
        for app, channel in self._channels():
            if app.policy.settings.subscription_count and not channel.kind.presence:
                self._redis.run(self._redis.drop_on_failure, app.id, "recount", channel.name, int(restoring))

    def refresh(self) -> None:
        """Reads members and watched users afresh. Clients are told only what differs."""
        for app, channel in self._channels():
            if channel.kind.presence:
                self._read(partial(self._set_members, channel), app, "look", channel.name, 1, 0, 0)
        for app in self._apps.values():
            watched = iter(app.users.watchers)
            while some := list(islice(watched, _ITEMS_A_CALL)):
                self._read(partial(self._set_online, app, some), app, "online", *some)

    async def _fill(self, app: AppState, channel: Channel) -> None:
        while channel in self._replica.filling and channel.position:
            page = (
                channel.name,
                channel.position.seq,
                _ITEMS_A_CALL,
                *history_bounds(channel.rule(app.policy)),
            )
            self._read(partial(self._send_missed, app, channel), app, "read", *page)
            await self._redis.wire.ask("PING")

    def _send_missed(self, app: AppState, channel: Channel, answer: Any) -> None:
        window, events = replies.page(answer)
        if events and channel.position == (window.epoch, events[0].seq - 1):
            for event in events:
                self._delivery.numbered(
                    app, channel, event.payload, Position(window.epoch, event.seq), event.sender
                )
        else:
            self._delivery.move_to(channel, window.position)
        if channel.position == window.position:
            self._replica.filling.discard(channel)

    def _set_members(self, channel: Channel, state: Any) -> None:
        self._delivery.set_members(channel, replies.members(state[0]))

    def _set_online(self, app: AppState, asked: list[str], found: list[bytes]) -> None:
        online = set(map(bytes.decode, found))
        for user_id in asked:
            self._delivery.user_status(app, user_id, user_id in online)

    def _read(
        self, apply: Callable[[Any], None], app: AppState, operation: str, *arguments: Argument
    ) -> None:
        def answered(answer: Any) -> None:
            self._redis.drop_on_failure(answer) if isinstance(answer, Failed) else apply(answer)

        self._redis.run(answered, app.id, operation, *arguments)

    def _channels(self) -> Iterator[tuple[AppState, Channel]]:
        return ((app, channel) for app in self._apps.values() for channel in app.channels.values())


def _entries(app: AppState) -> Iterator[tuple[Argument, ...]]:
    for name, channel in app.channels.items():
        yield entry(name), channel.size, ""
        for user_id in channel.sockets:
            yield entry(name, user_id), 1, bytes(channel.members.get(user_id) or b"null")
    for user_id in app.users.links:
        yield f"u{user_id}", 1, ""
