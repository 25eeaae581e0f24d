"""Each app's clients and channels on this node. These are only tables: changing one tells nobody.

Every entry is charged to the app's share, at about the memory that it takes.
"""

import sys
import time
from itertools import islice
from typing import Any, Literal

from msgspec import structs

from keepwire.hub.channel import Channel
from keepwire.hub.monitor import Monitor
from keepwire.hub.trace import MAX_CHANNELS, Entry, Trace, Traces
from keepwire.hub.users import Users
from keepwire.limits.budget import Budget
from keepwire.net.link import Link
from keepwire.net.scheduler import Scheduler
from keepwire.net.share import Share
from keepwire.protocol import outbound
from keepwire.protocol.inbound import Member
from keepwire.settings.memory import MemoryParts
from keepwire.tenants.policy import AppPolicy, Refusal

# In bytes, beyond any text that the tenant chooses.
_CLIENT, _CHANNEL, _SUBSCRIPTION, _USER, _WATCH = 1100, 1000, 150, 500, 700
PAUSING = Refusal("overloaded", "the server is upgrading, and too much of this account's work waits", 503, 1)
NO_MEMORY = Refusal("memory_budget", "this account has all of the server's memory that it may", 503, 15)


def dismiss(link: Link, code: int, reason: str) -> None:
    """Closes with one of Pusher's codes. Protocol 5 learns of it only from the error message."""
    link.close(code, reason, outbound.error(code, reason))


class Client:
    """A socket as the hub sees it."""

    __slots__ = ("app", "channels", "link", "socket_id", "user")

    def __init__(self, app: "AppState", link: Link, socket_id: str) -> None:
        self.app = app
        self.link = link
        self.socket_id = socket_id
        self.channels: dict[str, str | None] = {}  # With its user id, on presence channels.
        self.user: Member | None = None

    @property
    def user_id(self) -> str | None:
        """Many apps never sign their users in, and name them only in presence channels."""
        return self.user.id if self.user else next(filter(None, self.channels.values()), None)

    def count_refusal(self, cause: str, message: str, channel: str | None = None) -> None:
        channels = (channel,) if channel else ()
        self.app.monitor.count_refusal(
            cause, message, channels, self.link.address, self.socket_id, self.user_id
        )

    def describe(self, kind: Literal["loss", "close"], cause: str, detail: str) -> Entry:
        channels, address = tuple(islice(self.channels, MAX_CHANNELS)), self.link.address
        return Entry(time.time(), kind, cause, channels, self.socket_id, self.user_id, address, detail)

    def refuse(self, cause: str, message: str, code: int | None = None, channel: str | None = None) -> None:
        self.count_refusal(cause, message, channel)
        self.link.send(outbound.error(code, message))

    def expel(self, cause: str, code: int, reason: str) -> None:
        """Closes, and counts that as a refusal."""
        if not self.link.closing:
            self.count_refusal(cause, reason)
            dismiss(self.link, code, reason)


class AppState:
    def __init__(self, policy: AppPolicy, share: Share, memory: Budget[Share], monitor: Monitor) -> None:
        self.id = policy.identity  # From here inwards, an app's id is its identity.
        self.policy = policy
        self.share = share
        self._memory = memory
        self._size = 0  # This app's part of what the share holds of `memory`.
        self.clients: dict[str, Client] = {}
        self.channels: dict[str, Channel] = {}
        self.users = Users()
        self.monitor = monitor
        self.subscriptions = 0
        self._presence_channels = self._presence_subscriptions = self._presence_members = 0

    @property
    def may_grow(self) -> bool:
        return self._memory.admits(self.share, _CLIENT)

    @property
    def has_members(self) -> bool:
        return self._presence_members > 0

    def move_to(self, share: Share) -> None:
        size = self._size
        self._charge(-size)
        self.share = share
        self._charge(size)
        self.monitor.trace.move_to(share)

    def shrink_tables(self) -> None:
        """A dict keeps its room when entries leave it."""
        users = self.users
        for table in (
            self.clients,
            self.channels,
            users.links,
            users.watchers,
            users.watchlists,
            users.online,
        ):
            if len(table) < 10_000 and sys.getsizeof(table) > 65_536 + 400 * len(table):
                entries = table.copy()
                table.clear()
                table.update(entries)  # type: ignore[arg-type]

    def add(self, client: Client) -> None:
        self.clients[client.socket_id] = client
        self._charge(_CLIENT)
        self.policy.count_connections(1)

    def remove(self, client: Client) -> None:
        """Takes the client out of every table."""
        for name in tuple(client.channels):
            self.unsubscribe(client, self.channels[name])
        if client.user:
            self.users.sign_out(client.user.id, client.link)
            self._charge(-_USER - len(client.user.info) - _WATCH * self.users.unwatch(client.link))
        del self.clients[client.socket_id]
        self._charge(-_CLIENT)
        self.policy.count_connections(-1)

    def sign_in(self, client: Client, user: Member) -> None:
        client.user = user
        self.users.sign_in(user.id, client.link)
        self._charge(_USER + len(user.info))

    def watch(self, client: Client, watchlist: tuple[str, ...]) -> None:
        self.users.watch(watchlist, client.link)
        self._charge(_WATCH * len(watchlist))

    def open(self, name: str) -> Channel:
        channel = self.channels.get(name)
        if channel is None:
            channel = self.channels[name] = Channel(name, self.policy)
            self._presence_channels += channel.kind.presence
            self._charge(_CHANNEL + len(name))
        return channel

    def close_if_empty(self, channel: Channel) -> None:
        if not channel.size and not channel.joining:
            del self.channels[channel.name]
            self._presence_channels -= channel.kind.presence
            self._charge(-_CHANNEL - len(channel.name) - channel.members.memory)

    def set_member(self, channel: Channel, user_id: str, info: bytes | None) -> bool:
        """None removes it. Returns whether that changed anything."""
        members, before = channel.members, channel.members.memory
        if (user_id in members) != (info is None) or self.channels.get(channel.name) is not channel:
            return False
        members.remove(user_id) if info is None else members.add(user_id, info)
        self._charge(members.memory - before)
        return True

    def subscribe(self, client: Client, channel: Channel, user_id: str | None) -> None:
        client.channels[channel.name] = user_id
        channel.add(client.link)
        self.subscriptions += 1
        self._charge(_SUBSCRIPTION)
        if user_id is not None:
            self._presence_subscriptions += 1
            self._presence_members += user_id not in channel.sockets
            channel.sockets[user_id] = channel.sockets.get(user_id, 0) + 1

    def unsubscribe(self, client: Client, channel: Channel) -> str | None:
        user_id = client.channels.pop(channel.name)
        channel.remove(client.link)
        channel.replaying.pop(client.link, None)
        self.subscriptions -= 1
        self._charge(-_SUBSCRIPTION)
        if user_id is not None:
            self._presence_subscriptions -= 1
            channel.sockets[user_id] -= 1
            if not channel.sockets[user_id]:
                del channel.sockets[user_id]
                self._presence_members -= 1
        self.close_if_empty(channel)
        return user_id

    def count_deliveries(self, count: int) -> None:
        self.monitor.counters.deliveries += count
        self.policy.count_messages(count)

    def figures(self) -> dict[str, Any]:
        """Sockudo's per-app statistics, with ours beside them."""
        return {
            "app_id": self.policy.settings.id,
            "connections": len(self.clients),
            "authenticated_connections": self.users.signed_in,
            "users": len(self.users.links),
            "connections_with_meta": 0,  # Pusher's protocol has no connection metadata.
            "occupancy": {
                "channels": len(self.channels),
                "subscriptions": self.subscriptions,
                "presence_channels": self._presence_channels,
                "presence_subscriptions": self._presence_subscriptions,
                "presence_members": self._presence_members,
            },
            "counters": structs.asdict(self.monitor.counters),
            "refusals": dict(self.monitor.refusals),
        }

    def _charge(self, size: int) -> None:
        self._size += size
        self._memory.add(self.share, size)


class Apps(dict[str, AppState]):
    """By identity, the apps that have been used on this node."""

    def __init__(self, scheduler: Scheduler, memory: MemoryParts, verbose: bool) -> None:
        self.memory: Budget[Share] = Budget(memory.tables)
        self.traces = Traces(memory.trace)
        self._scheduler = scheduler
        self._verbose = verbose

    def of(self, policy: AppPolicy) -> AppState:
        app = self.get(policy.identity)
        if app is None:
            share = self._scheduler.share_of(policy.owner)
            monitor = Monitor(policy.identity, self._verbose, Trace(self.traces, share))
            app = self[policy.identity] = AppState(policy, share, self.memory, monitor)
        elif app.policy is not policy:  # The app left the directory, and came back.
            policy.count_connections(len(app.clients))
            app.policy = policy
        return app

    def channel(self, app_id: str, name: str) -> Channel | None:
        return self[app_id].channels.get(name) if app_id in self else None
