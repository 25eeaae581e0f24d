"""The new worker's side of a snapshot: builds every object ahead, in silence, and touches no socket."""

import os
from collections import Counter
from collections.abc import Sequence

from msgspec import Raw, msgpack

from keepwire.hub.replay import Replay
from keepwire.hub.space import Space
from keepwire.limits.overload import Shed
from keepwire.net.connection import Connection
from keepwire.net.outbox import Droppable, Latest, Outbox
from keepwire.net.poller import READ
from keepwire.pusher.session import Session
from keepwire.pusher.visitor import Visitor
from keepwire.settings.tenancy import App
from keepwire.tenants.meter import Sheet
from keepwire.tenants.policy import AccountQuota, AppPolicy
from keepwire.webhooks.records import Record as WebhookRecord
from keepwire.worker.node import Node
from keepwire.worker.records import (
    Batch,
    ChannelRecord,
    FrameRecord,
    NodeRecord,
    Record,
    SessionRecord,
    SocketRecord,
    SpaceRecord,
    VisitorRecord,
)

_DECODER = msgpack.Decoder(Batch)
# Fields that need more than to be copied to the attribute of their name.
_NOT_COPIED = {"app", "channels", "inbox", "outbox", "reading", "user", "watchlist"}


class Restore:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._fds: dict[int, int] = {}
        self._connections: dict[int, Connection] = {}
        self._unfinished: set[Connection] = set()  # They have input to handle.
        self._frames: dict[int, bytes] = {}
        self._channels: dict[tuple[str, str], ChannelRecord] = {}
        self._stale_channels: set[tuple[str, str]] = set()
        self._replaying: set[tuple[str, str]] = set()
        self._webhooks: dict[str, WebhookRecord | None] = {}
        self.paused_at = 0.0

    async def apply(self, state: bytes, fds: Sequence[int], final: bool) -> None:
        batch = _DECODER.decode(state)
        self._node.refresh_tenants()
        self._fds.update(zip(batch.descriptors, fds, strict=True))
        for closed in batch.closed:
            self._node.reactor.forget(self._take_out(closed))
            os.close(self._fds.pop(closed))
        for record in batch.records:
            self._apply_record(record)
        for key in self._stale_channels & self._channels.keys():
            self._apply_channel(self._channels[key])
        opened, self._stale_channels = self._stale_channels, set()
        self._webhooks |= batch.webhooks
        await self._node.backend.catch_up(opened, final=final)

    def finish(self) -> None:
        """The last step that may fail."""
        self._node.webhooks.restore(record for record in self._webhooks.values() if record is not None)

    def resume(self) -> None:
        """After the commit: carries on whatever the old worker was in the middle of."""
        hub, reactor = self._node.hub, self._node.reactor
        for connection in self._unfinished:
            reactor.soon(connection.resume)
        for key in self._replaying:
            if channel := hub.channel(*key):
                for connection_id, after, senders in self._channels[key].replaying:
                    client = self._connections.get(connection_id)
                    if isinstance(client, Session) and client in channel.subscribers:
                        reactor.soon(Replay(hub, client, channel, after, senders).step)

    def _apply_record(self, record: Record) -> None:
        node = self._node
        match record:
            case SocketRecord():
                self._apply_connection(record)
            case FrameRecord(frame_id, data, droppable, key):
                self._frames[frame_id] = (
                    Latest.of(data, key) if key else Droppable(data) if droppable else data
                )
            case ChannelRecord(app, name):
                self._channels[app, name] = record
                self._stale_channels.add((app, name))
                if record.replaying:
                    self._replaying.add((app, name))
            case SpaceRecord(app, counters, refusals):
                space = self._space(app)
                space.counters, space.refusals = counters, Counter(refusals)
            case Sheet():
                node.meter.restore(record)
            case NodeRecord():
                node.reactor.last_id, self.paused_at = record.last_id, record.paused_at
                node.reactor.counters, node.gateway.refusals = (
                    Counter(record.counters),
                    Counter(record.refusals),
                )
                node.reactor.backlog.fill_counts, node.reactor.backlog.fill_sum = (
                    record.fill_counts,
                    record.fill_sum,
                )
                node.gateway.overload.level = Shed(record.shedding)
            case _:
                node.backend.restore(record)

    def _apply_connection(self, record: SocketRecord) -> None:
        gateway, reactor = self._node.gateway, self._node.reactor
        if record.id in self._connections:
            self._take_out(record.id)
        identity = record.id, self._fds[record.id], record.address
        connection: Connection
        if isinstance(record, SessionRecord):
            connection = Session(gateway, *identity, self._space(record.app))
            self._seat(connection, record)
        elif isinstance(record, VisitorRecord):
            connection = Visitor(gateway, *identity)
        else:
            connection = Connection(reactor, *identity)
            connection.direct = -1
        reactor.wheel.cancel(connection)
        for name in record.__struct_fields__:
            if name not in _NOT_COPIED:
                setattr(connection, name, getattr(record, name))
        connection.inbox = bytearray(record.inbox) if record.inbox else b""
        self._connections[record.id] = connection
        reactor.add(connection)
        connection.set_reading(record.reading)
        if record.due:
            reactor.wheel.place(connection, record.due)
        if record.outbox:
            outbox = Outbox(record.outbox.head, record.outbox.progress_at)
            outbox.extend([self._frames[frame_id] for frame_id in record.outbox.frames])
            connection.open_outbox(outbox)
        if connection.busy:
            self._unfinished.add(connection)

    def _seat(self, session: Session, record: SessionRecord) -> None:
        space = session.space
        space.clients[record.socket_id] = session
        space.policy.count_connections(1)
        for name, user_id in record.channels.items():
            if name not in space.channels:
                self._stale_channels.add((space.id, name))
            space.subscribe(session, space.open(name), user_id)
        if record.user:
            space.sign_in(session, record.user, record.watchlist)

    def _take_out(self, connection_id: int) -> Connection:
        """Undoes an earlier record of the connection. Its descriptor stays in the poller."""
        connection, reactor = self._connections.pop(connection_id), self._node.reactor
        self._unfinished.discard(connection)
        reactor.wheel.cancel(connection)
        if connection.outbox is not None:
            reactor.backlog.remove(connection, connection.outbox)
        if connection.outbox is not None or not connection.reading:
            reactor.poller.modify(connection.fd, READ)
        if isinstance(connection, Session):
            space = connection.space
            for name in tuple(connection.channels):
                space.unsubscribe(connection, space.channels[name])
            if connection.user:
                space.sign_out(connection, connection.user)
            del space.clients[connection.socket_id]
            space.policy.count_connections(-1)
        return connection

    def _apply_channel(self, record: ChannelRecord) -> None:
        if channel := self._node.hub.channel(record.app, record.name):
            channel.position = record.position
            channel.members = {user_id: Raw(info) for user_id, info in record.members.items()}

    def _space(self, app: str) -> Space:
        node = self._node
        if policy := node.directory.by_id.get(app):
            return node.hub.space(policy)
        # The new configuration has no such app. Its clients are told so once we serve.
        gone = AppPolicy(App(id=app, key="gone", secret="gone", enabled=False), AccountQuota(), stored=False)
        return node.hub.spaces.get(app) or node.hub.space(gone)
