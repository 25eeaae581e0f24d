"""How a node's place in Redis's messages passes through an upgrade.

The new worker has a wire of its own, subscribed to the same topics. Once the old one has frozen it
publishes a marker. Both see it at the same point: the old worker handles what comes before it, the new
one what comes after, and since the node keeps its name, nobody else notices.

With the holder there is no new worker yet. All of a server's workers stop at one marker, so that they agree
on every channel, and come back as after an outage. Meanwhile the other nodes renew their leases.
"""

import secrets
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from keepwire.broker.records import ClusterRecord
from keepwire.broker.redis import messages
from keepwire.broker.redis.membership import Membership
from keepwire.broker.redis.registration import Registration
from keepwire.broker.redis.replica import Replica
from keepwire.broker.redis.wire import Argument, Dialer, Failed
from keepwire.hub.state import Apps
from keepwire.net.scheduler import Scheduler
from keepwire.system.errors import UpgradeError


class RedisHandover:
    def __init__(
        self,
        redis: Registration,
        dialer: Dialer,
        scheduler: Scheduler,
        apps: Apps,
        replica: Replica,
        membership: Membership,
    ) -> None:
        self._redis, self._dialer, self._scheduler = redis, dialer, scheduler
        self._apps, self._replica, self._membership = apps, replica, membership
        self._attempt = ""  # The registration's name, and a word that no other upgrade has.
        self._after_marker: list[tuple[bytes, bytes]] | None = None  # Kept until it is clear who serves.
        self._siblings_topic = f"{redis.own_topic.rpartition('/')[0]}/hold"
        self._held_at = 0

    def begin(self) -> None:
        if not self._redis.available:
            raise UpgradeError("Redis is away")
        if self._membership.restoring:
            raise UpgradeError("Redis has only just come back; try again in a few seconds")
        self._attempt = f"{self._redis.name} {secrets.token_hex(4)}"

    async def freeze(self) -> None:
        self._redis.wire.on_message = partial(self._watch_for_marker, True)
        await self._mark(self._redis.own_topic)

    def capture(self, sent: Mapping[Hashable, Any]) -> Iterator[tuple[Hashable, ClusterRecord]]:
        redis = self._redis
        identity = redis.name, *(self._membership.data or ("", b""))
        attached, due, leaves = sorted(redis.attached), dict(redis.due), redis.leaves.capture()
        yield "cluster", ClusterRecord(identity, self._attempt, attached, due, leaves, self._held_at)

    def cancel(self) -> None:
        if not self._attempt.startswith(self._redis.name):  # A new wire has made up for those messages.
            self._after_marker = None
        self._resume_messages()

    async def prepare(self) -> None:
        try:
            self._membership.adopt(await self._dialer.dial())
        except Failed as error:
            raise UpgradeError(f"Redis: {error}") from None
        self._redis.wire.on_message = partial(self._watch_for_marker, False)

    def restore(self, record: ClusterRecord) -> None:
        redis = self._redis
        redis.name, redis.era, born = record.identity
        self._membership.data, self._attempt = (redis.era, born), record.attempt
        redis.attached, redis.due = set(record.attached), record.due
        redis.leaves.restore(record.leaves)

    async def catch_up(self, opened: Iterable[tuple[str, str]], *, final: bool) -> None:
        """The old worker joins no channel once it is about to freeze, so the last batch adds no topic."""
        redis = self._redis
        if not redis.wire.open:
            raise UpgradeError(f"Redis: {redis.wire.cause}")
        if final:
            return
        for app_id in self._apps:
            redis.subscribe(app_id)
        for app_id, name in opened:
            redis.subscribe(app_id, name)
        await redis.lanes.settle()

    def take_over(self) -> None:
        redis = self._redis
        redis.registered = redis.synced = True
        for app_id in redis.attached:  # Reaping attaches apps that have had no client here.
            redis.subscribe(app_id)
        self._membership.start()
        if self._after_marker is not None:
            self._scheduler.soon(self._resume_messages)
        self._scheduler.loop.call_later(1, self._unsubscribe_unused)

    async def prepare_to_hold(self) -> None:
        self._redis.wire.on_message = partial(self._watch_for_marker, True)
        await self._ask("SUBSCRIBE", self._siblings_topic)

    async def freeze_to_hold(self, seconds: float) -> None:
        self._held_at = await self._ask(*self._redis.nodes_command("hold", round(seconds * 1000)))
        await self._mark(self._siblings_topic)

    def held(self) -> None:
        """Redis has all that must last."""

    def prepare_to_return(self) -> None:
        """It dials once it has committed, since entering the cluster ends its earlier names."""

    def restore_held(self, record: ClusterRecord) -> None:
        name, era, born = record.identity
        self._membership.data = era, born
        self._membership.held[name] = record.held_at
        self._redis.due |= record.due
        for app_id, entries in record.leaves.items():
            self._redis.leaves.add(app_id, [(each.encode(), due) for each, due in entries.items()])

    async def rejoin(self) -> None:
        await self._membership.open()

    async def _mark(self, topic: str) -> None:
        await self._ask("PUBLISH", topic, messages.encode(messages.Marker(self._attempt)))
        await self._ask("PING")

    async def _ask(self, *command: Argument) -> Any:
        if not (self._redis.available and self._attempt.startswith(self._redis.name)):
            raise UpgradeError("Redis went away during the upgrade")
        try:
            return await self._redis.wire.ask(*command)
        except Failed as error:
            raise UpgradeError(f"Redis went away during the upgrade: {error}") from None

    def _watch_for_marker(self, is_old_worker: bool, topic: bytes, data: bytes) -> None:
        is_own = topic.decode() == self._redis.own_topic and messages.is_marker(data, self._attempt)
        if is_own or topic.decode() == self._siblings_topic:
            kept = self._after_marker = []
            self._redis.wire.on_message = lambda topic, data: kept.append((topic, data))
            if self._scheduler.running:  # The new worker, which is already serving.
                self._resume_messages()
        elif is_old_worker:
            self._replica.on_message(topic, data)

    def _resume_messages(self) -> None:
        kept, self._after_marker, self._attempt = self._after_marker, None, ""
        self._redis.wire.on_message = self._replica.on_message
        for message in kept or ():
            self._replica.on_message(*message)

    def _unsubscribe_unused(self) -> None:
        for app_id, name in tuple(self._redis.topics.values()):
            if name and not self._apps.channel(app_id, name):
                self._redis.unsubscribe(app_id, name)
