"""The broker of a node on its own: its own tables are the truth, and only history makes anyone wait."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from keepwire.hub import idempotency
from keepwire.hub.broker import Cached, Done, Event, Join, Occupancy, Page, too_many_members
from keepwire.hub.cache import Cache
from keepwire.hub.counts import CountThrottle
from keepwire.hub.history import History, Numbered
from keepwire.hub.hub import Hub
from keepwire.hub.space import Channel, Client, Space
from keepwire.limits.window import SlidingWindows
from keepwire.protocol import outbound
from keepwire.protocol.inbound import Member
from keepwire.protocol.names import CACHE_PREFIXES
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import Refusal


class LocalBroker:
    available = True

    def __init__(self, hub: Hub, directory: Directory, index: int) -> None:
        self._hub = hub
        self.log = History(hub, directory, hub.reactor.settings.data_dir / f"history-{index}.db")
        self.limiter = SlidingWindows()
        self.cache = Cache(hub.reactor.settings.cache_budget)
        self.counts = CountThrottle(self._send_count)

    def claim_seat(self, space: Space, done: Callable[[], None]) -> None:
        done()

    def release_seat(self, space: Space) -> None:
        """The tenant's own count is all there is."""

    seats_changed = release_seat

    def publish(self, space: Space, events: Sequence[Event], key: str | None, done: Done[None]) -> None:
        policy = space.policy
        digest = idempotency.digest(space.id, key) if key else None
        if policy.settings.channels and (
            kept := [event for event in events if policy.rule(event.channel).history]
        ):
            self.log.append(policy, kept, digest, partial(self._committed, space, events, done))
            return
        if digest and digest in self.log.keys:
            space.counters.duplicate_publishes += 1
        else:
            if digest:
                self.log.keys.add(digest, time.time())
            for event in events:
                self._accept(space, event)
                self._hub.deliver(space, event)
        done(None)

    def relay(self, client: Client, channel: Channel, name: str, frame: bytes, done: Done[None]) -> None:
        self._hub.broadcast_event(client.space, channel, frame, name, client.socket_id)
        done(None)

    def join(self, join: Join, done: Done[None]) -> None:
        hub, space, member = self._hub, join.client.space, join.member
        policy, channel = space.policy, space.open(join.channel)
        is_new_member = member is not None and member.id not in channel.members
        if is_new_member and len(channel.members) >= policy.settings.max_presence_members:
            done(too_many_members(space))
            return
        if not channel.subscribers:
            self._hook_presence(space, channel, None, True)
        if member and is_new_member:
            hub.add_member(channel, *member)
            self._hook_presence(space, channel, member.id, True)
        channel.position = self.log.position(space.id, channel.name) if channel.rule.history else None
        recovered = self.log.can_resume(policy, channel.name, join.resume) if join.resume else None
        hub.admit(join, channel, recovered)
        if channel.kind.cache and not recovered:
            cached = self.cache.get(space.id, channel.name)
            hub.serve_cache(join.client, channel, cached)
            if cached is None and policy.settings.webhooks:
                hub.hooks.emit(policy, {"name": "cache_miss", "channel": channel.name})
        self._count_changed(space, channel)
        done(None)

    def left(self, client: Client, channel: Channel, user_id: str | None) -> None:
        space = client.space
        if user_id is not None and user_id not in channel.sockets:
            self._hub.remove_member(channel, user_id)
            self._hook_presence(space, channel, user_id, False)
        if not channel.subscribers:
            self._hook_presence(space, channel, None, False)
        self._count_changed(space, channel)

    def signed_in(self, client: Client, user_id: str, done: Done[Iterable[str]]) -> None:
        users = client.space.users
        if len(users[user_id]) == 1:
            self._hub.tell_watchers(client.space, user_id, True, but=client)
        done([watched for watched in client.watchlist if watched in users])

    def signed_out(self, client: Client, user_id: str) -> None:
        if user_id not in client.space.users:
            self._hub.tell_watchers(client.space, user_id, False)

    def terminate(self, space: Space, user_id: str, done: Done[None]) -> None:
        self._hub.terminate(space, user_id)
        done(None)

    def occupied(self, space: Space, prefix: str, done: Done[dict[str, Occupancy]]) -> None:
        done(
            {name: _occupancy(channel) for name, channel in space.channels.items() if name.startswith(prefix)}
        )

    def occupancy(self, space: Space, channels: Sequence[str], done: Done[list[Occupancy]]) -> None:
        done([_occupancy(space.channels.get(name)) for name in channels])

    def members(self, space: Space, channel: str, done: Done[list[Member]]) -> None:
        members = space.channels[channel].members if channel in space.channels else {}
        done([Member(user_id, bytes(info)) for user_id, info in members.items()])

    def cached(self, space: Space, channel: str, done: Done[Cached | None]) -> None:
        done(self.cache.get(space.id, channel))

    def history(self, space: Space, channel: str, after: int, limit: int, done: Done[Page]) -> None:
        self.log.read(space.policy, channel, after, limit, done)

    def figures(self, space: Space, own: dict[str, Any], done: Done[dict[str, Any]]) -> None:
        done(own)

    def _committed(
        self, space: Space, events: Sequence[Event], done: Done[None], numbered: list[Numbered] | Refusal
    ) -> None:
        if isinstance(numbered, Refusal):
            done(numbered)
            return
        if not numbered:
            space.counters.duplicate_publishes += 1
            events = ()
        by_event = {id(each.event): each for each in numbered}
        for event in events:
            self._accept(space, event)
            if (each := by_event.get(id(event))) is None:
                self._hub.deliver(space, event)
            elif channel := space.channels.get(event.channel):
                self._hub.deliver_numbered(space, channel, each.frame, each.position, event.sender)
        done(None)

    def _accept(self, space: Space, event: Event) -> None:
        space.count_event(event.channel, event.name, event.data)
        if event.channel.startswith(CACHE_PREFIXES):
            expires = time.time() + space.policy.settings.cache_ttl
            self.cache.put(Cached(space.id, event.channel, event.name, event.data, expires))

    def _hook_presence(self, space: Space, channel: Channel, user_id: str | None, present: bool) -> None:
        if space.policy.settings.webhooks:
            self._hub.hooks.presence(space.policy, channel.name, user_id, present)

    def _count_changed(self, space: Space, channel: Channel) -> None:
        if space.policy.settings.subscription_count and not channel.kind.presence:
            self.counts.changed(space.id, channel.name, len(channel.subscribers))

    def _send_count(self, app: str, name: str) -> None:
        if (space := self._hub.spaces.get(app)) is None:
            return
        channel = space.channels.get(name)
        count = _occupancy(channel).subscriptions
        if channel:
            self._hub.announce(channel, outbound.subscription_count(name, count))
        if space.policy.settings.webhooks:
            event = {"name": "subscription_count", "channel": name, "subscription_count": count}
            self._hub.hooks.emit(space.policy, event)


def _occupancy(channel: Channel | None) -> Occupancy:
    return Occupancy(len(channel.subscribers), len(channel.members)) if channel else Occupancy()
