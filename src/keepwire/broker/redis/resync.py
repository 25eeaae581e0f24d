"""After an outage: registers this node's entries with Redis again, and tells its clients what they missed.

Each reply is applied in its callback and not after an `await`, so that no later message comes before it.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any

from keepwire.broker.redis import replies
from keepwire.broker.redis.members import MemberLoader
from keepwire.broker.redis.names import history_bounds
from keepwire.broker.redis.quotas import ConnectionQuotas
from keepwire.broker.redis.registration import Registration, entry
from keepwire.broker.redis.replica import Replica
from keepwire.broker.redis.wire import Argument, Failed, ignore
from keepwire.hub.channel import Channel
from keepwire.hub.delivery import Delivery
from keepwire.hub.state import Apps, AppState
from keepwire.protocol.outbound import Position

_ITEMS_A_CALL, _BYTES_A_CALL = 100, 128 * 1024
_EVENTS_A_PAGE = 500


class Resync:
    def __init__(
        self,
        redis: Registration,
        apps: Apps,
        delivery: Delivery,
        replica: Replica,
        quotas: ConnectionQuotas,
        members: MemberLoader,
    ) -> None:
        self._redis, self._apps, self._delivery = redis, apps, delivery
        self._replica, self._quotas, self._members = replica, quotas, members

    async def subscribe(self) -> None:
        redis, filling = self._redis, self._replica.filling
        filling.clear()
        for app in tuple(self._apps.values()):
            redis.attach(app.id)
            async for channel in self._channels_of(app):
                if channel.position:
                    filling.add(channel)
                redis.subscribe(app.id, channel.name)

    async def register(self, *, restoring: bool) -> None:
        """Each entry is sent with its count of that moment. Nothing joins meanwhile, and leaves follow."""
        redis = self._redis
        redis.postponed = {}
        for app in tuple(self._apps.values()):
            redis.attach(app.id)
            call: list[Argument] = []
            size = 0
            for each in _entries(app):
                call += each
                size += len(each[2])
                if len(call) >= 3 * _ITEMS_A_CALL or size >= _BYTES_A_CALL:
                    await redis.ask(app.id, "register", int(restoring), *call)
                    call, size = [], 0
            if call:
                redis.run(redis.drop_on_failure, app.id, "register", int(restoring), *call)
        await redis.release_postponed()
        for app in self._apps.values():
            self._quotas.changed(app)

    async def fill_history(self) -> None:
        filling = self._replica.filling
        for app in tuple(self._apps.values()):
            behind = [each async for each in self._channels_of(app) if each in filling]
            for at in range(0, len(behind), _ITEMS_A_CALL):
                await asyncio.gather(*(self._fill(app, each) for each in behind[at : at + _ITEMS_A_CALL]))
        filling.clear()  # Of channels that have closed meanwhile.

    async def recount(self, *, restoring: bool) -> None:
        """Sends subscription counts again, to every node."""
        for app in [each for each in self._apps.values() if each.policy.settings.subscription_count]:
            async for channel in self._channels_of(app):
                if not channel.kind.presence:
                    self._redis.run(
                        self._redis.drop_on_failure, app.id, "recount", channel.name, int(restoring)
                    )

    async def refresh(self) -> None:
        """Reads members and watched users afresh. Clients are told only what differs."""
        for app in tuple(self._apps.values()):
            async for channel in self._channels_of(app):
                if channel.kind.presence:
                    self._members.load(app, channel, ignore)
            watched = list(app.users.watchers)
            for at in range(0, len(watched), _ITEMS_A_CALL):
                some = watched[at : at + _ITEMS_A_CALL]
                self._read(partial(self._set_online, app, some), app, "online", *some)
                await asyncio.sleep(0)
        while self._members.loading:
            await self._redis.lanes.settle()

    async def make_up_for_hold(self, since: int) -> None:
        """Nothing records events without history, so each such channel is told that it may lack some."""
        for app in tuple(self._apps.values()):
            for user_id in await self._redis.ask(app.id, "terminated", since):
                self._delivery.terminate(app, user_id.decode())
            async for channel in self._channels_of(app):
                if channel.position is None:
                    self._delivery.possible_gap(app, channel)

    async def _fill(self, app: AppState, channel: Channel) -> None:
        while channel in self._replica.filling and channel.position:
            bounds = history_bounds(channel.rule(app.policy))
            page = channel.name, channel.position.seq, _EVENTS_A_PAGE, *bounds, app.policy.history_size
            self._read(partial(self._send_missed, app, channel), app, "read", *page)
            await self._redis.lanes[app.id].ask("PING")

    def _send_missed(self, app: AppState, channel: Channel, answer: Any) -> None:
        window, events = replies.page(answer, channel.name)
        if events and channel.position == (window.epoch, events[0].seq - 1):
            for event in events:
                self._delivery.numbered(
                    app, channel, event.payload, Position(window.epoch, event.seq), event.sender
                )
        else:
            self._delivery.move_to(app, channel, window.position)
        if channel.position == window.position:
            self._replica.filling.discard(channel)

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

    async def _channels_of(self, app: AppState) -> AsyncIterator[Channel]:
        """Those that are still open. It keeps pace with Redis, and so lets the loop run."""
        for number, channel in enumerate(tuple(app.channels.values()), 1):
            if app.channels.get(channel.name) is channel:
                yield channel
            if number % _ITEMS_A_CALL == 0:
                await self._redis.lanes[app.id].ask("PING")


def _entries(app: AppState) -> Iterator[tuple[str, int, bytes]]:
    """The tables may change between any two."""
    for channel in tuple(app.channels.values()):
        if channel.size:
            yield entry(channel.name), channel.size, b""
        for user_id in tuple(channel.sockets):
            if user_id in channel.sockets:
                info = channel.members.info(user_id) if user_id in channel.members else b"null"
                yield entry(channel.name, user_id), 1, info
    for user_id in tuple(app.users.links):
        if user_id in app.users.links:
            yield f"u{user_id}", 1, b""
