"""Passes Redis's messages on to this node's clients."""

from collections import Counter
from functools import partial

from msgspec import DecodeError

from keepwire.broker.redis import messages
from keepwire.broker.redis.lanes import Lane
from keepwire.broker.redis.messages import (
    Count,
    MemberAdded,
    MemberRemoved,
    MemberUpdated,
    Numbered,
    Plain,
    Question,
    Terminate,
    UserStatus,
)
from keepwire.broker.redis.registration import Registration
from keepwire.broker.redis.responder import Responder
from keepwire.hub.channel import Channel
from keepwire.hub.delivery import Delivery
from keepwire.hub.state import Apps, AppState
from keepwire.logs import log
from keepwire.protocol.outbound import Position


class Replica:
    def __init__(
        self,
        redis: Registration,
        apps: Apps,
        delivery: Delivery,
        responder: Responder,
        counters: Counter[str],
    ) -> None:
        self._redis, self._apps, self._delivery = redis, apps, delivery
        self._responder, self._counters = responder, counters
        self.filling: set[Channel] = set()  # After an outage, they get their numbered events from history.
        self._dropped: Counter[tuple[str, str]] = Counter()  # Events for which there was no room.

    def on_message(self, topic: bytes, data: bytes) -> None:
        try:
            message = messages.decode(data)
        except (DecodeError, UnicodeDecodeError) as error:
            self._counters["unknown_cluster_messages"] += 1
            log.occasionally("passing over a message from another release", error=str(error))
            return
        if isinstance(message, Question):
            self._responder.on_question(message)
        elif place := self._redis.topics.get(topic):
            lane = self._redis.lanes[place[0]]
            if type(message) not in (Plain, Numbered) or (
                place not in self._dropped and lane.has_room(len(data))
            ):
                lane.receive(partial(self._apply, *place, message), len(data))
            else:
                self._counters["dropped_cluster_events"] += 1
                self._dropped[place] += 1
                if self._dropped[place] == 1:
                    lane.receive(partial(self._close_subscribers, lane, place, 1))

    def _close_subscribers(self, lane: Lane, place: tuple[str, str], dropped: int) -> None:
        """They have missed an event, and must know it. With history they come back and get it."""
        if (app := self._apps.get(place[0])) and (channel := app.channels.get(place[1])):
            app.monitor.counters.slow_disconnects += channel.size
            self._delivery.dismiss_all(
                app, channel.links(), 4100, "this node has fallen behind the app's events"
            )
        if self._dropped[place] > dropped:  # Some may have joined between here and the last loss.
            lane.receive(partial(self._close_subscribers, lane, place, self._dropped[place]))
        else:
            del self._dropped[place]

    def _apply(self, app_id: str, name: str, message: object) -> None:
        if (app := self._apps.get(app_id)) is None:
            return
        if channel := app.channels.get(name):
            self._on_channel(app, channel, message)
        elif isinstance(message, UserStatus):
            self._delivery.user_status(app, message.user_id, message.online)
        elif isinstance(message, Terminate):
            self._delivery.terminate(app, message.user_id)

    def _on_channel(self, app: AppState, channel: Channel, message: object) -> None:
        delivery = self._delivery
        if type(message) is Plain:
            delivery.event(app, channel, message.name, message.payload.encode(), message.sender)
        elif type(message) is Numbered and channel not in self.filling:
            epoch, seq = message.epoch, message.seq
            if channel.position != (epoch, seq - 1):
                delivery.follow(app, channel, Position(epoch, seq - 1))
            payload = messages.numbered_payload(message.payload.encode(), epoch, seq)
            delivery.numbered(app, channel, payload, Position(epoch, seq), message.sender)
        elif type(message) is MemberAdded:
            delivery.add_member(app, channel, message.user_id, message.info.encode())
        elif type(message) is MemberUpdated:
            delivery.update_member(app, channel, message.user_id, message.info.encode())
        elif type(message) is MemberRemoved:
            delivery.remove_member(app, channel, message.user_id)
        elif type(message) is Count and message.joined_on != self._redis.name:
            delivery.subscription_count(app, channel, message.count)
