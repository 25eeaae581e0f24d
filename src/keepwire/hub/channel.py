"""One channel, as this node knows it."""

from msgspec import Struct

from keepwire.hub.members import NOBODY, Members
from keepwire.net.fanout import Audience
from keepwire.net.link import Link
from keepwire.protocol.names import kind_of
from keepwire.protocol.outbound import Position
from keepwire.tenants.policy import AppPolicy, Rule


class Cursor(Struct, gc=False):
    """How far a subscriber has been brought up to date from history."""

    after: int  # The last number that it has been sent.
    senders: tuple[str, ...]  # Its earlier socket ids. Events that excluded those are left out.


class Channel(Audience):
    """Exists while it has a subscriber on this node, or one on its way."""

    __slots__ = ("_rule", "_rules", "joining", "kind", "members", "name", "position", "replaying", "sockets")

    def __init__(self, name: str, policy: AppPolicy) -> None:
        super().__init__()
        self.name = name
        self.kind = kind_of(name)
        self._rules, self._rule = policy.rules, policy.rule(name)
        self.joining = 0  # Subscribes that wait for the broker.
        self.position: Position | None = None  # Of the last numbered event that was sent live.
        self.replaying: dict[Link, Cursor] = {}  # They get numbered events from history instead.
        self.members = Members() if self.kind.presence else NOBODY  # In the whole cluster.
        self.sockets: dict[str, int] = {}  # How many each member has on this node.

    def rule(self, policy: AppPolicy) -> Rule:
        """Follows a change at its next use. Matching all of an app's channels at once could take seconds."""
        if self._rules is not policy.rules:
            self._rules, self._rule = policy.rules, policy.rule(self.name)
        return self._rule
