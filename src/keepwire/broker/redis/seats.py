"""Connection quotas across nodes.

A node first claims a seat in Redis and then learns what the others hold, so of two nodes that race for
the last seat, the second sees the first.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from keepwire.broker.redis.member import Member
from keepwire.broker.redis.wire import Failed
from keepwire.hub.space import Space


class Seats:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._claims: Counter[Space] = Counter()  # Handshakes under way.
        self._changed: set[Space] = set()

    def claim(self, space: Space, done: Callable[[], None]) -> None:
        self._claims[space] += 1
        self._tell(space, done)

    def release(self, space: Space) -> None:
        self._claims[space] -= 1
        if not self._claims[space]:
            del self._claims[space]
        self.changed(space)

    def changed(self, space: Space) -> None:
        if not self._changed:
            self._member.hub.reactor.soon(self._flush)
        self._changed.add(space)

    def _flush(self) -> None:
        changed, self._changed = self._changed, set()
        for space in changed:
            self._tell(space, lambda: None)

    def _tell(self, space: Space, done: Callable[[], None]) -> None:
        policy, member = space.policy, self._member
        if not member.stated:
            done()  # What the others had when we last heard is the best that we know.
            return
        seats = space.id, policy.settings.account or "", len(space.clients) + self._claims[space]
        member.wire.call(partial(self._told, space, done), *member.nodes_command("seats", *seats))

    def _told(self, space: Space, done: Callable[[], None], others: Any) -> None:
        self._member.insist(others)
        if not isinstance(others, Failed):
            space.policy.count_elsewhere(*others)
        done()
