"""Reads a presence channel's members from Redis in pages, since the whole list may be many megabytes.

The node has subscribed to the channel first, and applies its messages between the pages. So each page is
true as of its place among them, and the list is exact once the last has come.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from keepwire.broker.redis.registration import Registration
from keepwire.broker.redis.wire import Failed
from keepwire.hub.broker import MEMBERS_A_PAGE
from keepwire.hub.channel import Channel
from keepwire.hub.delivery import Delivery
from keepwire.hub.state import AppState


class MemberLoader:
    def __init__(self, redis: Registration, delivery: Delivery) -> None:
        self._redis, self._delivery = redis, delivery
        self.loading: dict[Channel, list[Callable[[bool], None]]] = {}

    def load(self, app: AppState, channel: Channel, done: Callable[[bool], None]) -> None:
        """Subscribers are told only what differs. `done` gets whether Redis answered."""
        if channel in self.loading:
            self.loading[channel].append(done)
        else:
            self.loading[channel] = [done]
            self._redis.run(partial(self._got_ids, app, channel), app.id, "member_ids", channel.name)

    def _got_ids(self, app: AppState, channel: Channel, answer: Any) -> None:
        if isinstance(answer, Failed):
            self._end(app, channel, answer)
            return
        ids = set(map(bytes.decode, answer))
        for user_id in channel.members.ids.keys() - ids:
            self._delivery.remove_member(app, channel, user_id)
        self._ask_for_page(app, channel, list(ids))

    def _ask_for_page(self, app: AppState, channel: Channel, missing: list[str]) -> None:
        if page := missing[-MEMBERS_A_PAGE:]:
            del missing[-MEMBERS_A_PAGE:]
            reply = partial(self._got_page, app, channel, page, missing)
            self._redis.run(reply, app.id, "member_infos", channel.name, *page)
        else:
            self._end(app, channel, None)

    def _got_page(
        self, app: AppState, channel: Channel, page: list[str], missing: list[str], infos: Any
    ) -> None:
        if isinstance(infos, Failed):
            self._end(app, channel, infos)
            return
        for user_id, info in zip(page, infos, strict=True):
            if info:
                self._delivery.update_member(app, channel, user_id, info)
                self._delivery.add_member(app, channel, user_id, info)
        self._ask_for_page(app, channel, missing)

    def _end(self, app: AppState, channel: Channel, failure: Failed | None) -> None:
        self._redis.drop_on_failure(failure)
        for done in self.loading.pop(channel):
            done(failure is None)
