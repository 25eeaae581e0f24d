"""Tells this node's clients what has happened. The hub and the broker both report to it."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Raw

from keepwire.hub.channel import Channel
from keepwire.hub.state import AppState, dismiss
from keepwire.net.link import Link
from keepwire.net.outbox import DropPolicy
from keepwire.net.scheduler import Scheduler
from keepwire.protocol import outbound
from keepwire.protocol.outbound import Position

_MAY_DROP = DropPolicy()


class Delivery:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._fanout = scheduler.fanout

    def event(self, app: AppState, channel: Channel, name: str, payload: bytes, sender: str | None) -> None:
        """An event without a number, which the channel's `when_slow` may allow to be lost."""
        when_slow, drop = channel.rule(app.policy).when_slow, None
        if when_slow == "drop":
            drop = _MAY_DROP
        elif when_slow == "latest":
            drop = DropPolicy(f"{channel.name} {name}")
        self._broadcast(app, channel, payload, sender, (), drop)

    def numbered(
        self, app: AppState, channel: Channel, payload: bytes, position: Position, sender: str | None
    ) -> None:
        channel.position = position
        self._broadcast(app, channel, payload, sender, channel.replaying, None)

    def move_to(self, channel: Channel, position: Position | None) -> None:
        """Sets where the channel's history stands, and tells subscribers if they will miss events by that."""
        before, channel.position = channel.position, position
        if before is None or before == position or not channel.size:
            return
        if position is None:  # History was turned off, which matters only to those who were still reading it.
            for link in channel.replaying:
                link.send(outbound.gap(channel.name, before))
        else:
            self._announce(channel, outbound.gap(channel.name, position))
        self._scheduler.counters["history_gaps"] += bool(position or channel.replaying)
        channel.replaying.clear()

    def follow(self, channel: Channel, position: Position | None) -> None:
        """`move_to`, when no message has been missed: then an empty history's epoch may change unnoticed."""
        if position and channel.position and channel.position.seq == position.seq == 0:
            channel.position = position
        else:
            self.move_to(channel, position)

    def add_member(self, channel: Channel, user_id: str, info: bytes) -> None:
        if user_id not in channel.members:
            channel.members[user_id] = Raw(info)
            self._announce(channel, outbound.member_added(channel.name, user_id, info))

    def remove_member(self, channel: Channel, user_id: str) -> None:
        """One who has a socket here stays: this node was taken for dead, and will register again."""
        if user_id not in channel.sockets and channel.members.pop(user_id, None) is not None:
            self._announce(channel, outbound.member_removed(channel.name, user_id))

    def set_members(self, channel: Channel, members: Mapping[str, bytes]) -> None:
        for user_id, info in members.items():
            self.add_member(channel, user_id, info)
        for user_id in channel.members.keys() - members.keys():
            self.remove_member(channel, user_id)

    def subscription_count(self, channel: Channel, count: int) -> None:
        self._announce(channel, outbound.subscription_count(channel.name, count))

    def user_status(self, app: AppState, user_id: str, online: bool) -> None:
        users = app.users
        if user_id in users.watchers and users.online.get(user_id) != online:
            users.online[user_id] = online
            message = outbound.watchlist([user_id], []) if online else outbound.watchlist([], [user_id])
            for link in users.watchers[user_id]:
                link.send(message)

    def terminate(self, app: AppState, user_id: str) -> None:
        links = tuple(app.users.links.get(user_id, ()))
        # Later, so that an event published just before still says goodbye.
        self._scheduler.soon(lambda: _dismiss_all(links, 4009, "the app ended this user's connections"))

    def _announce(self, channel: Channel, message: bytes) -> None:
        if channel.size:
            self._fanout.broadcast(channel, message)

    def _broadcast(
        self,
        app: AppState,
        channel: Channel,
        payload: bytes,
        sender: str | None,
        skip: Collection[Link],
        drop: DropPolicy | None,
    ) -> None:
        if sender and (client := app.clients.get(sender)) and channel.name in client.channels:
            skip = {client.link, *skip}
        self._fanout.broadcast(channel, payload, skip, drop)
        app.count_deliveries(channel.size - len(skip))


def _dismiss_all(links: Iterable[Link], code: int, reason: str) -> None:
    for link in links:
        dismiss(link, code, reason)
