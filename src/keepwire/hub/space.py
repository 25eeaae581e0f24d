"""One app's live state on this node. Apps share nothing but the worker."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from msgspec import Raw, Struct, structs

from keepwire.hub.tap import Tap
from keepwire.logs import log
from keepwire.net.fanout import Audience
from keepwire.net.websocket import WebSocket
from keepwire.protocol.inbound import Member
from keepwire.protocol.names import kind_of
from keepwire.protocol.outbound import Position
from keepwire.tenants.policy import AppPolicy, Rule

if TYPE_CHECKING:
    from keepwire.hub.replay import Replay


class Counters(Struct, gc=False):
    connects: int = 0
    disconnects: int = 0
    api_requests: int = 0
    events: int = 0
    client_events: int = 0
    deliveries: int = 0
    dropped_events: int = 0
    slow_disconnects: int = 0
    write_timeouts: int = 0
    recoveries: int = 0
    failed_recoveries: int = 0
    duplicate_publishes: int = 0


class Client(WebSocket):
    """A socket as the hub sees it."""

    __slots__ = ("channels", "socket_id", "space", "user", "watchlist")
    space: "Space"
    socket_id: str
    channels: dict[str, str | None]  # Each with the user id that it has there, on presence channels.
    user: Member | None
    watchlist: tuple[str, ...]

    def send(self, *frames: bytes) -> None:
        self.reactor.fanout.send(self, frames)

    def dismiss(self, code: int, reason: str) -> None:
        """Closes with one of Pusher's codes."""
        raise NotImplementedError

    def expel(self, cause: str, code: int, reason: str) -> None:
        """The same, counted as a refusal."""
        if not self.closing:
            self.space.count_refusal(cause, reason, self.socket_id)
            self.dismiss(code, reason)


class Channel(Audience):
    """Exists while it has a subscriber on this node, or one on its way."""

    __slots__ = (
        "_rule",
        "_rules",
        "_space",
        "joining",
        "kind",
        "members",
        "name",
        "position",
        "replaying",
        "sockets",
    )
    subscribers: dict[Client, None]

    def __init__(self, name: str, space: "Space") -> None:
        super().__init__()
        self.name = name
        self.kind = kind_of(name)
        self._space = space
        self._rules, self._rule = space.policy.rules, space.policy.rule(name)
        self.joining = 0  # Subscribes that wait for the broker.
        self.position: Position | None = None  # Of the last numbered event that was sent live.
        self.replaying: dict[Client, Replay] = {}  # They get numbered events from history instead.
        self.members: dict[str, Raw] = {}  # In the whole cluster.
        self.sockets: dict[str, int] = {}  # Of each member, on this node.

    @property
    def rule(self) -> Rule:
        """Follows a change at its next use. Matching all of an app's channels at once could take seconds."""
        policy = self._space.policy
        if self._rules is not policy.rules:
            self._rules, self._rule = policy.rules, policy.rule(self.name)
        return self._rule


class Space:
    def __init__(self, policy: AppPolicy, verbose: bool) -> None:
        self.id = policy.settings.id
        self.policy = policy
        self.clients: dict[str, Client] = {}
        self.channels: dict[str, Channel] = {}
        self.users: dict[str, set[Client]] = {}
        self.watchers: dict[str, set[Client]] = {}
        self.counters = Counters()
        self.refusals: Counter[str] = Counter()
        self.tap: Tap | None = None
        self.verbose = verbose
        self.observed = verbose  # Check this before `note`, so that nobody pays for a closed tap.
        self._signed_in = self.subscriptions = 0
        self._presence_channels = self._presence_subscriptions = self._presence_members = 0

    def open(self, name: str) -> Channel:
        channel = self.channels.get(name)
        if channel is None:
            channel = self.channels[name] = Channel(name, self)
            self._presence_channels += channel.kind.presence
        return channel

    def close_if_empty(self, channel: Channel) -> None:
        if not channel.subscribers and not channel.joining:
            del self.channels[channel.name]
            self._presence_channels -= channel.kind.presence

    def subscribe(self, client: Client, channel: Channel, user_id: str | None) -> None:
        client.channels[channel.name] = user_id
        channel.subscribers[client] = None
        self.subscriptions += 1
        if user_id is not None:
            self._presence_subscriptions += 1
            self._presence_members += user_id not in channel.sockets
            channel.sockets[user_id] = channel.sockets.get(user_id, 0) + 1

    def unsubscribe(self, client: Client, channel: Channel) -> str | None:
        user_id = client.channels.pop(channel.name)
        del channel.subscribers[client]
        channel.replaying.pop(client, None)
        self.subscriptions -= 1
        if user_id is not None:
            self._presence_subscriptions -= 1
            channel.sockets[user_id] -= 1
            if not channel.sockets[user_id]:
                del channel.sockets[user_id]
                self._presence_members -= 1
        self.close_if_empty(channel)
        return user_id

    def sign_in(self, client: Client, user: Member, watchlist: tuple[str, ...]) -> None:
        client.user, client.watchlist = user, watchlist
        self._signed_in += 1
        self.users.setdefault(user.id, set()).add(client)
        for user_id in watchlist:
            self.watchers.setdefault(user_id, set()).add(client)

    def sign_out(self, client: Client, user: Member) -> None:
        self._signed_in -= 1
        for table, user_ids in ((self.users, (user.id,)), (self.watchers, client.watchlist)):
            for user_id in user_ids:
                table[user_id].discard(client)
                if not table[user_id]:
                    del table[user_id]

    def note(self, kind: str, **fields: str | None) -> None:
        """For the debug console and `--verbose`."""
        facts = {name: value[:1000] for name, value in fields.items() if value is not None}
        if self.tap:
            self.tap.add(kind, facts)
        if self.verbose:
            if kind.endswith("event"):  # Payloads are the tenant's business, not the log's.
                facts.pop("detail", None)
            log.info(kind, app=self.id, **facts)

    def count_event(self, channel: str, name: str, data: str) -> None:
        self.counters.events += 1
        self.policy.count_messages(1)
        if self.observed:
            self.note("event", channel=channel, event=name, detail=data)

    def count_refusal(self, cause: str, message: str, socket_id: str | None = None) -> None:
        self.refusals[cause] += 1
        if self.observed:
            self.note("error", socket_id=socket_id, detail=message)

    def figures(self) -> dict[str, Any]:
        """Sockudo's per-app statistics, with ours beside them."""
        return {
            "app_id": self.id,
            "connections": len(self.clients),
            "authenticated_connections": self._signed_in,
            "users": len(self.users),
            "connections_with_meta": 0,  # Pusher's protocol has no connection metadata.
            "occupancy": {
                "channels": len(self.channels),
                "subscriptions": self.subscriptions,
                "presence_channels": self._presence_channels,
                "presence_subscriptions": self._presence_subscriptions,
                "presence_members": self._presence_members,
            },
            "counters": structs.asdict(self.counters),
            "refusals": dict(self.refusals),
        }
