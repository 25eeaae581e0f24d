"""What the hub asks of a broker, which knows the truth about channels and users.

On one node the truth is in memory, and in a cluster it is in Redis. So every answer comes by a callback,
exactly once, perhaps before the call returns, and may be a `Refusal`. A broker answers with facts, which
the hub applies. What happens unasked, such as an event from another node, it reports to `Delivery`.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from msgspec import Struct

from keepwire.hub.channel import Channel
from keepwire.hub.state import AppState
from keepwire.limits.budget import Budget
from keepwire.limits.rate import Limiter
from keepwire.protocol.inbound import Member, Resume, Rewind
from keepwire.protocol.outbound import Position, Start
from keepwire.tenants.policy import AppPolicy, Refusal

MEMBERS_A_PAGE = 32
# Of a channel that is cached by name: the names that it keeps, and the bytes that a joiner is sent.
CACHED_NAMES, CACHED_SIZE = 1000, 512 * 1024
T = TypeVar("T")
Done: TypeAlias = Callable[[T | Refusal], None]


class Event(Struct, gc=False):
    channel: str
    name: str
    data: str
    sender: str | None = None  # The socket id that must not get it.
    position: Position | None = None  # Set by the broker, once it has stored the event.


class Occupancy(NamedTuple):
    subscriptions: int = 0
    users: int = 0


class Listing(NamedTuple):
    """Some of an app's occupied channels. One may be in several pages."""

    channels: dict[str, Occupancy]
    cursor: Any  # For the next page. None after the last.


class Cached(NamedTuple):
    name: str
    data: str
    expires: float  # Unix seconds.


class Window(NamedTuple):
    """The part of a channel's history that can be recovered."""

    epoch: str
    first: int  # More than `head` when nothing is kept.
    head: int

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.head)

    def covers(self, resume: Resume) -> bool:
        return resume.epoch == self.epoch and self.first - 1 <= resume.seq <= self.head

    def rewind(self, wanted: Rewind, youngest: int) -> Start:
        """Times go with their events, so only an older one that is kept proves that none is missing."""
        if wanted.seconds:
            return Start(after=youngest - 1, trimmed=youngest == self.first > 1)
        first = max(1, self.head + 1 - wanted.events)
        return Start(after=max(first, self.first) - 1, trimmed=first < self.first)


class Stored(Struct, gc=False):
    seq: int
    time: float
    sender: str | None
    payload: bytes


class Page(NamedTuple):
    window: Window
    events: list[Stored]


class Joined(Struct, gc=False):
    """A channel at the moment of a join."""

    member: Member | None = None  # The joiner, with the user_info of its first socket.
    window: Window | None = None
    youngest: int = 0  # The first number in the window that is no older than the join asked.
    cached: Sequence[Cached] = ()  # Oldest first.
    more_cached: bool = False  # Than CACHED_SIZE allows.
    report_miss: bool = False  # Whether an empty cache is due a webhook.
    count: int | None = None  # The number of subscriptions, if it is time to announce that.


class Hooks(Protocol):
    """Where facts for webhooks go. `presence` waits to see whether a leaver returns; `emit` does not."""

    def presence(self, policy: AppPolicy, channel: str, user_id: str | None, present: bool) -> None: ...
    def emit(self, policy: AppPolicy, event: dict[str, Any]) -> None: ...


class BrokerHandover(Protocol):
    """A broker's part in an upgrade, and in a stop and a start with the holder."""

    # In the old worker.

    def begin(self) -> None: ...

    async def freeze(self) -> None:
        """Called once the reactor is paused. Afterwards nothing new reaches the hub."""

    def capture(self, sent: Mapping[Hashable, Any]) -> Iterator[tuple[Hashable, Struct]]:
        """Records with their keys. It may leave out those that are still as `sent` has them."""

    def cancel(self) -> None: ...

    # In the new worker. Until `take_over` it changes nothing outside itself.

    async def prepare(self) -> None: ...

    def restore(self, record: Any) -> None:
        """One of `capture`'s records. It may come again, changed."""

    async def catch_up(self, opened: Iterable[tuple[str, str]], *, final: bool) -> None:
        """After each batch, with the apps and channels that it opened. May raise, to refuse the upgrade."""

    def take_over(self) -> None: ...

    # With the holder. The first three take the place of `freeze`.

    async def prepare_to_hold(self) -> None: ...

    async def freeze_to_hold(self, seconds: float) -> None:
        """Called once every worker of the server is paused and idle."""

    def held(self) -> None:
        """After the holder's commit. Blocks, since the loop must not run again."""

    def prepare_to_return(self) -> None: ...

    def restore_held(self, record: Any) -> None: ...

    async def rejoin(self) -> None:
        """After the commit, and before the reactor starts. Tells clients what they have missed."""


class Broker(Protocol):
    @property
    def limiter(self) -> Limiter: ...

    @property
    def handover(self) -> BrokerHandover: ...

    @property
    def available(self) -> bool:
        """While it is not, the hub keeps joins and sign-ins waiting."""

    @property
    def idle(self) -> bool: ...

    async def open(self) -> None:
        """At a start, or after a crash."""

    async def close(self) -> None: ...

    def tick(self, now: float) -> None:
        """Ten times a second."""

    def sweep(self) -> None:
        """Once a second."""

    def reserve_connection(self, app: AppState, done: Callable[[None], None]) -> None:
        """Brings the app's count of connections up to date, and holds a place in its quota until released."""

    def release_connection(self, app: AppState) -> None: ...

    def connections_changed(self, app: AppState) -> None: ...

    def publish(self, app: AppState, events: Sequence[Event], key: str | None, done: Done[bool]) -> None:
        """All of the events or none. Answers False, and sends none, if `key` was seen in five minutes."""

    def relay(
        self, app: AppState, channel: Channel, name: str, payload: bytes, sender: str, done: Done[None]
    ) -> None:
        """A client event, for every subscriber but its sender."""

    def join(
        self, app: AppState, channel: Channel, member: Member | None, age: float, done: Done[Joined]
    ) -> None:
        """The joiner is counted in `channel.joining` until `done`, by when `channel.members` is complete."""

    def update_member(self, app: AppState, channel: str, member: Member, done: Done[bool]) -> None:
        """Replaces a member's user_info. Answers False if there is no such member."""

    def left(self, app: AppState, channel: Channel, user_id: str | None) -> None: ...

    def sign_in(self, app: AppState, user_id: str, watchlist: Sequence[str], done: Done[list[str]]) -> None:
        """Answers with those on the watchlist who are online."""

    def signed_out(self, app: AppState, user_id: str) -> None:
        """The user's last socket on this node has gone."""

    def terminate(self, app: AppState, user_id: str, done: Done[None]) -> None: ...

    def occupied(self, app: AppState, prefix: str, cursor: Any, done: Done[Listing]) -> None:
        """The first page has the cursor None."""

    def occupancy(self, app: AppState, channels: Sequence[str], done: Done[list[Occupancy]]) -> None: ...

    def member_ids(self, app: AppState, channel: str, done: Done[list[str]]) -> None: ...

    def members(self, app: AppState, channel: str, ids: Sequence[str], done: Done[list[Member]]) -> None:
        """Those of `ids`, at most MEMBERS_A_PAGE, who are still there."""

    def cached(self, app: AppState, channel: str, done: Done[Cached | None]) -> None: ...

    def history(
        self, app: AppState, channel: str, after: int, limit: int, done: Done[Page], fresh: bool = False
    ) -> None:
        """Events from the first that is still held after `after`: about 64 KB of them, `limit` at most.

        Unless `fresh`, the page may have been read just before the call.
        """

    def delete_history(self, app: AppState, channel: str, seq: int | None, done: Done[None]) -> None:
        """One event, for which a mark then stands, or all of them. Cached copies go too."""

    def figures(self, app: AppState, own: dict[str, Any], done: Done[dict[str, Any]]) -> None:
        """This node's statistics of an app, with those of the other nodes added."""

    def history_size(self, app_id: str) -> int: ...

    def counters(self) -> dict[str, int]: ...

    def budgets(self) -> dict[str, Budget[str]]: ...


def too_many_members(app: AppState) -> Refusal:
    limit = app.policy.settings.max_presence_members
    return Refusal("presence_members", f"this channel has all of its {limit} members", 403)
