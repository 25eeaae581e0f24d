"""Who decides. The hub knows this node's sockets; a broker knows the truth about channels and users.

On one node that is `LocalBroker`, and in a cluster it is Redis. So every answer comes by a callback,
exactly once, perhaps before the call returns, and may be a `Refusal`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from msgspec import Struct

from keepwire.hub.space import Channel, Client, Space
from keepwire.protocol.inbound import Member, Resume
from keepwire.tenants.policy import AppPolicy, Refusal

T = TypeVar("T")
Done: TypeAlias = Callable[[T | Refusal], None]


class Event(Struct, gc=False):
    channel: str
    name: str
    data: str
    sender: str | None = None  # The socket id that must not get it.


class Join(NamedTuple):
    client: Client
    channel: str
    member: Member | None
    resume: Resume | None


class Occupancy(NamedTuple):
    subscriptions: int = 0
    users: int = 0


class Cached(Struct, frozen=True, gc=False, tag="cached"):
    app: str
    channel: str
    name: str
    data: str
    expires: float  # Unix seconds.


class Stored(Struct, gc=False):
    seq: int
    time: float
    sender: str | None
    frame: bytes


class Page(NamedTuple):
    epoch: str
    first: int  # One more than `head` when nothing is kept.
    head: int
    events: list[Stored]


class Hooks(Protocol):
    """Where facts for webhooks go. `presence` waits to see whether a leaver returns; `emit` does not."""

    def presence(self, policy: AppPolicy, channel: str, user_id: str | None, present: bool) -> None: ...
    def emit(self, policy: AppPolicy, event: dict[str, Any]) -> None: ...


class Broker(Protocol):
    @property
    def available(self) -> bool: ...

    def claim_seat(self, space: Space, done: Callable[[], None]) -> None:
        """Brings the tenant's count of connections up to date, and keeps one seat until it is released."""

    def release_seat(self, space: Space) -> None: ...

    def seats_changed(self, space: Space) -> None: ...

    def publish(self, space: Space, events: Sequence[Event], key: str | None, done: Done[None]) -> None:
        """All of the events or none. A `key` seen in the last five minutes delivers nothing."""

    def relay(self, client: Client, channel: Channel, name: str, frame: bytes, done: Done[None]) -> None:
        """A client event, for every subscriber but its sender."""

    def join(self, join: Join, done: Done[None]) -> None:
        """Ends in `Hub.admit`, unless it is refused."""

    def left(self, client: Client, channel: Channel, user_id: str | None) -> None: ...

    def signed_in(self, client: Client, user_id: str, done: Done[Iterable[str]]) -> None:
        """Answers with those on the client's watchlist who are online."""

    def signed_out(self, client: Client, user_id: str) -> None: ...

    def terminate(self, space: Space, user_id: str, done: Done[None]) -> None: ...

    def occupied(self, space: Space, prefix: str, done: Done[dict[str, Occupancy]]) -> None: ...

    def occupancy(self, space: Space, channels: Sequence[str], done: Done[list[Occupancy]]) -> None: ...

    def members(self, space: Space, channel: str, done: Done[list[Member]]) -> None: ...

    def cached(self, space: Space, channel: str, done: Done[Cached | None]) -> None: ...

    def history(self, space: Space, channel: str, after: int, limit: int, done: Done[Page]) -> None:
        """Events from the first that is still held after `after`: about 64 KB of them, `limit` at most."""

    def figures(self, space: Space, own: dict[str, Any], done: Done[dict[str, Any]]) -> None:
        """This node's statistics of an app, with those of the other nodes added."""


def too_many_members(space: Space) -> Refusal:
    limit = space.policy.settings.max_presence_members
    return Refusal("presence_members", f"this channel has all of its {limit} members", 403)
