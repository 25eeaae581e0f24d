"""Tells this node's clients what has happened. The hub and the broker both report to it."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial

from keepwire.hub.channel import Channel
from keepwire.hub.state import AppState, Client, dismiss
from keepwire.net.fanout import Audience
from keepwire.net.link import Link
from keepwire.net.outbox import DropPolicy
from keepwire.net.scheduler import Scheduler
from keepwire.protocol import outbound
from keepwire.protocol.outbound import Position

_MAY_DROP = DropPolicy()


class Delivery:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def event(self, app: AppState, channel: Channel, name: str, payload: bytes, sender: str | None) -> None:
        """An event without a number, which the channel's `when_slow` may allow to be lost."""
        drop = _drop_policy(app, channel, name) if app.policy.may_drop else None
        skip = _and_sender(app, channel, sender, ()) if sender else ()
        app.share.fanout.broadcast(channel, payload, skip, drop)
        app.count_deliveries(channel.size - len(skip))

    def numbered(
        self, app: AppState, channel: Channel, payload: bytes, position: Position, sender: str | None
    ) -> None:
        channel.position = position
        skip = _and_sender(app, channel, sender, channel.replaying) if sender else channel.replaying
        app.share.fanout.broadcast(channel, payload, skip)
        app.count_deliveries(channel.size - len(skip))

    def move_to(self, app: AppState, channel: Channel, position: Position | None) -> None:
        """Sets where the channel's history stands, and tells subscribers if they will miss events by that."""
        before, channel.position = channel.position, position
        if before is None or before == position or not channel.size:
            return
        if position is None:  # History was turned off, which matters only to those who were still reading it.
            readers = Audience()
            for link in channel.replaying:
                readers.add(link)
            _announce(app, readers, outbound.gap(channel.name, before))
        else:
            _announce(app, channel, outbound.gap(channel.name, position))
        self._scheduler.counters["history_gaps"] += bool(position or channel.replaying)
        channel.replaying.clear()

    def follow(self, app: AppState, channel: Channel, position: Position | None) -> None:
        """`move_to`, when no message has been missed: then an empty history's epoch may change unnoticed."""
        if position and channel.position and channel.position.seq == position.seq == 0:
            channel.position = position
        else:
            self.move_to(app, channel, position)

    def possible_gap(self, app: AppState, channel: Channel) -> None:
        """For a channel without history, whose events could not reach this node while it was held."""
        self._scheduler.counters["hold_gaps"] += 1
        _announce(app, channel, outbound.gap(channel.name, None))

    def add_member(self, app: AppState, channel: Channel, user_id: str, info: bytes) -> None:
        if app.set_member(channel, user_id, info):
            _announce(app, channel, outbound.member_added(channel.name, user_id, info))

    def update_member(self, app: AppState, channel: Channel, user_id: str, info: bytes) -> None:
        members = channel.members
        if user_id in members and members.info(user_id) != info and app.set_member(channel, user_id, None):
            app.set_member(channel, user_id, info)
            _announce(app, channel, outbound.member_updated(channel.name, user_id, info))
            app.count_deliveries(channel.size)

    def remove_member(self, app: AppState, channel: Channel, user_id: str) -> None:
        """One who has a socket here stays: this node was taken for dead, and will register again."""
        if user_id not in channel.sockets and app.set_member(channel, user_id, None):
            _announce(app, channel, outbound.member_removed(channel.name, user_id))

    def subscription_count(self, app: AppState, channel: Channel, count: int) -> None:
        _announce(app, channel, outbound.subscription_count(channel.name, count))

    def user_status(self, app: AppState, user_id: str, online: bool) -> None:
        users = app.users
        if user_id in users.watchers and users.online.get(user_id) != online:
            users.online[user_id] = online
            message = outbound.watchlist([user_id], []) if online else outbound.watchlist([], [user_id])
            _announce(app, users.watchers[user_id], message)

    def terminate(self, app: AppState, user_id: str) -> None:
        """Many apps never sign their users in, and name them only in presence channels."""
        reason = "the app ended this user's connections"
        self.dismiss_all(app, tuple(app.users.links.get(user_id, ())), 4009, reason)
        if app.has_members:
            steps = _dismiss_member(tuple(app.clients.values()), user_id, reason)
            app.share.soon(partial(self._scheduler.in_steps, app.share, steps))

    def dismiss_all(self, app: AppState, links: Iterable[Link], code: int, reason: str) -> None:
        """Later, so that an event published just before still arrives."""
        steps = map(partial(dismiss, code=code, reason=reason), links)
        app.share.soon(partial(self._scheduler.in_steps, app.share, steps))


def _dismiss_member(clients: Iterable[Client], user_id: str, reason: str) -> Iterator[None]:
    for client in clients:
        if user_id in client.channels.values() and not client.link.closing:
            dismiss(client.link, 4009, reason)
        yield


def _drop_policy(app: AppState, channel: Channel, name: str) -> DropPolicy | None:
    when_slow = channel.rule(app.policy).when_slow
    if when_slow == "latest":
        return DropPolicy(f"{channel.name} {name}")
    return _MAY_DROP if when_slow == "drop" else None


def _and_sender(app: AppState, channel: Channel, sender: str, skip: Collection[Link]) -> Collection[Link]:
    client = app.clients.get(sender)
    return {client.link, *skip} if client and channel.name in client.channels else skip


def _announce(app: AppState, audience: Audience, message: bytes) -> None:
    if audience.size:
        app.share.fanout.broadcast(audience, message)
