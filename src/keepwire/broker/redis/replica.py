"""Keeps this node's channels in step with Redis, from its messages and from its descriptions of them."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from msgspec import DecodeError

from keepwire.broker.redis import messages
from keepwire.broker.redis.member import Member
from keepwire.broker.redis.messages import (
    Count,
    Marker,
    MemberAdded,
    MemberRemoved,
    Numbered,
    Plain,
    Question,
    Terminate,
    UserStatus,
)
from keepwire.broker.redis.wire import Argument
from keepwire.hub.broker import Page, Stored
from keepwire.hub.space import Channel, Space
from keepwire.logs import log
from keepwire.net.frames import encode
from keepwire.protocol import outbound
from keepwire.protocol.outbound import Position
from keepwire.tenants.policy import Rule


class Replica:
    def __init__(self, member: Member, on_own_topic: Callable[[Question | Marker], None]) -> None:
        self._member = member
        self._hub = member.hub
        self._counters = member.hub.reactor.counters
        self._on_own_topic = on_own_topic
        self.filling: set[Channel] = set()  # They get their numbered events from history for now.

    def on_message(self, topic: bytes, data: bytes) -> None:
        try:
            message = messages.decode(data)
        except (DecodeError, UnicodeDecodeError) as error:
            self._counters["unknown_cluster_messages"] += 1
            log.occasionally("passing over a message from another release", error=str(error))
            return
        app, name = self._member.topics.get(topic, ("", ""))
        hub, space = self._hub, self._hub.spaces.get(app)
        if isinstance(message, Question | Marker):
            self._on_own_topic(message)
        elif space is None:
            return
        elif channel := space.channels.get(name):
            self._on_channel(space, channel, message)
        elif isinstance(message, UserStatus):
            hub.tell_watchers(space, message.user_id, message.online)
        elif isinstance(message, Terminate):
            hub.terminate(space, message.user_id)

    def set_members(self, channel: Channel, flat: list[bytes]) -> None:
        members = {user_id.decode(): info for user_id, info in pairs(flat)}
        for user_id, info in members.items():
            self._hub.add_member(channel, user_id, info)
        for user_id in channel.members.keys() - members.keys() - channel.sockets.keys():
            self._hub.remove_member(channel, user_id)

    def move_to(self, channel: Channel, position: Position) -> None:
        """Tells the subscribers if that is not where they are."""
        if channel.position not in (None, position) and channel.subscribers:
            self._counters["history_gaps"] += 1
            channel.replaying.clear()
            self._hub.announce(channel, outbound.gap(channel.name, position))
        channel.position = position

    def follow(self, channel: Channel, position: Position) -> None:
        """`move_to` while no message has been missed. A channel without events loses none with its epoch."""
        if channel.position and channel.position.seq == position.seq == 0:
            channel.position = position
        else:
            self.move_to(channel, position)

    def fill(self, space: Space, channel: Channel, page: Page) -> None:
        """Sends a page of what was missed, and ends the filling if that was all."""
        position = channel.position
        if (
            position
            and position.epoch == page.epoch
            and page.events
            and page.events[0].seq == position.seq + 1
        ):
            for event in page.events:
                self._hub.deliver_numbered(
                    space, channel, event.frame, Position(page.epoch, event.seq), event.sender
                )
        else:
            self.move_to(channel, Position(page.epoch, page.head))
        if channel.position == (page.epoch, page.head):
            self.filling.discard(channel)

    def _on_channel(self, space: Space, channel: Channel, message: object) -> None:
        hub = self._hub
        if type(message) is Plain:
            hub.broadcast_event(
                space, channel, encode(message.payload.encode()), message.name, message.sender
            )
        elif type(message) is Numbered:
            self._on_numbered(space, channel, message)
        elif type(message) is MemberAdded:
            hub.add_member(channel, message.user_id, message.info.encode())
        elif type(message) is MemberRemoved:
            if message.user_id not in channel.sockets:  # Otherwise we were taken for dead, and will be back.
                hub.remove_member(channel, message.user_id)
        elif type(message) is Count and message.joined_on != self._member.name:
            hub.announce(channel, outbound.subscription_count(channel.name, message.count))

    def _on_numbered(self, space: Space, channel: Channel, message: Numbered) -> None:
        if channel in self.filling:
            return
        epoch, seq = message.epoch, message.seq
        if channel.position != (epoch, seq - 1):
            self.follow(channel, Position(epoch, seq - 1))
        frame = encode(messages.numbered_payload(message.payload.encode(), epoch, seq))
        self._hub.deliver_numbered(space, channel, frame, Position(epoch, seq), message.sender)


def pairs(flat: list[bytes]) -> "zip[tuple[bytes, bytes]]":
    return zip(islice(flat, 0, None, 2), islice(flat, 1, None, 2), strict=True)


def history_bounds(rule: Rule) -> tuple[Argument, Argument]:
    return rule.history, int(rule.history_age * 1000)


def page_of(answer: Any) -> Page:
    (raw_epoch, first, head), rows = answer
    epoch = raw_epoch.decode()
    events = [
        Stored(
            seq, at / 1000, sender.decode() or None, encode(messages.numbered_payload(payload, epoch, seq))
        )
        for seq, at, sender, payload in rows
    ]
    return Page(epoch, first, head, events)
