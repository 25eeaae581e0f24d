"""What this node's sockets are told. The broker decides what has happened, and calls the methods here."""

from collections.abc import Collection, Iterable
from time import monotonic

from msgspec import Raw

from keepwire.hub.broker import Broker, Cached, Event, Hooks, Join
from keepwire.hub.replay import Replay
from keepwire.hub.space import Channel, Client, Space
from keepwire.hub.tap import LEASE_SECONDS, Tap
from keepwire.net.frames import encode
from keepwire.net.outbox import Droppable, Latest
from keepwire.net.reactor import Reactor
from keepwire.protocol import outbound
from keepwire.protocol.outbound import Position
from keepwire.tenants.policy import AppPolicy


class Hub:
    broker: Broker

    def __init__(self, reactor: Reactor, hooks: Hooks) -> None:
        self.reactor = reactor
        self.hooks = hooks
        self.spaces: dict[str, Space] = {}
        # Just before an upgrade's freeze, clients' messages are left for the new worker.
        self.deferring = False
        self._fanout = reactor.fanout
        self._tapped: set[Space] = set()

    def space(self, policy: AppPolicy) -> Space:
        space = self.spaces.get(policy.settings.id)
        if space is None:
            space = self.spaces[policy.settings.id] = Space(policy, self.reactor.settings.verbose)
        elif space.policy is not policy:  # The app was deleted, and made again.
            policy.count_connections(len(space.clients))
            space.policy = policy
        return space

    def channel(self, app: str, name: str) -> Channel | None:
        return self.spaces[app].channels.get(name) if app in self.spaces else None

    def admit(self, join: Join, channel: Channel, recovered: bool | None) -> None:
        """Subscribes and acknowledges. `channel.members` and `.position` must be up to date."""
        client, space = join.client, join.client.space
        self._fanout.seal(channel)
        space.subscribe(client, channel, join.member.id if join.member else None)
        self.acknowledge(client, channel, recovered)
        if recovered and join.resume:
            space.counters.recoveries += 1
            Replay(self, client, channel, join.resume.seq, join.resume.socket_ids).step()
        elif join.resume:
            space.counters.failed_recoveries += 1
        if space.observed:
            space.note("subscribe", socket_id=client.socket_id, channel=channel.name)

    def acknowledge(self, client: Client, channel: Channel, recovered: bool | None = None) -> None:
        members = channel.members if channel.kind.presence else None
        client.send(encode(outbound.subscribed(channel.name, members, channel.position, recovered)))

    def serve_cache(self, client: Client, channel: Channel, cached: Cached | None) -> None:
        if cached:
            client.send(encode(outbound.event(cached.name, channel.name, cached.data)))
        else:
            client.send(encode(outbound.cache_miss(channel.name)))

    def leave(self, client: Client, name: str) -> None:
        space = client.space
        if name not in client.channels:
            return
        channel = space.channels[name]
        self._fanout.seal(channel)
        self.broker.left(client, channel, space.unsubscribe(client, channel))
        if space.observed:
            space.note("unsubscribe", socket_id=client.socket_id, channel=name)

    def deliver(self, space: Space, event: Event) -> None:
        if channel := space.channels.get(event.channel):
            frame = encode(outbound.event(event.name, event.channel, event.data))
            self.broadcast_event(space, channel, frame, event.name, event.sender)

    def deliver_numbered(
        self, space: Space, channel: Channel, frame: bytes, position: Position, sender: str | None
    ) -> None:
        channel.position = position
        self._broadcast_counted(space, channel, frame, channel.replaying, sender)

    def broadcast_event(
        self, space: Space, channel: Channel, frame: bytes, name: str, sender: str | None
    ) -> None:
        """An event without a number, which the channel's `when_slow` may allow to be lost."""
        when_slow = channel.rule.when_slow
        if when_slow == "drop":
            frame = Droppable(frame)
        elif when_slow == "latest":
            frame = Latest.of(frame, f"{channel.name} {name}")
        self._broadcast_counted(space, channel, frame, (), sender)

    def add_member(self, channel: Channel, user_id: str, info: bytes) -> None:
        if user_id not in channel.members:
            channel.members[user_id] = Raw(info)
            self.announce(channel, outbound.member_added(channel.name, user_id, info))

    def remove_member(self, channel: Channel, user_id: str) -> None:
        if channel.members.pop(user_id, None) is not None:
            self.announce(channel, outbound.member_removed(channel.name, user_id))

    def announce(self, channel: Channel, message: bytes) -> None:
        if channel.subscribers:
            self._fanout.broadcast(channel, encode(message))

    def tell_watchers(self, space: Space, user_id: str, online: bool, but: Client | None = None) -> None:
        if watchers := space.watchers.get(user_id):
            frame = encode(outbound.watchlist([user_id], []) if online else outbound.watchlist([], [user_id]))
            for watcher in watchers:
                if watcher is not but:
                    watcher.send(frame)

    def terminate(self, space: Space, user_id: str) -> None:
        clients = tuple(space.users.get(user_id, ()))
        # Later, so that an event published just before still says goodbye.
        self.reactor.soon(lambda: _dismiss(clients, 4009, "the app ended this user's connections"))

    def tap(self, space: Space) -> Tap:
        if space.tap is None:
            space.tap, space.observed = Tap(), True
            self._tapped.add(space)
        return space.tap

    def close_unused_taps(self) -> None:
        for space in tuple(self._tapped):
            if space.tap and monotonic() - space.tap.asked_at > LEASE_SECONDS:
                space.tap, space.observed = None, space.verbose
                self._tapped.discard(space)

    def _broadcast_counted(
        self, space: Space, channel: Channel, frame: bytes, skip: Collection[Client], sender: str | None
    ) -> None:
        if sender and (client := space.clients.get(sender)) and client in channel.subscribers:
            skip = {client, *skip}
        self._fanout.broadcast(channel, frame, skip)
        count = len(channel.subscribers) - len(skip)
        space.counters.deliveries += count
        space.policy.count_messages(count)


def _dismiss(clients: Iterable[Client], code: int, reason: str) -> None:
    for client in clients:
        client.dismiss(code, reason)
