"""The old worker's side of a snapshot.

Each round looks at everything and sends what differs from what it sent before, so no code that changes
state has to know about upgrades.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from copy import copy
from operator import attrgetter
from typing import Any

from msgspec import msgpack

from keepwire.hub.space import Channel, Space
from keepwire.net.connection import Connection
from keepwire.net.outbox import Droppable, Outbox
from keepwire.pusher.session import Session
from keepwire.pusher.visitor import Visitor
from keepwire.worker.node import Node
from keepwire.worker.records import (
    Batch,
    ChannelRecord,
    FrameRecord,
    NodeRecord,
    OutboxRecord,
    SessionRecord,
    SocketRecord,
    SpaceRecord,
    VisitorRecord,
)

# Between two visits to the loop, so many records are made or things looked at: a few milliseconds.
_RECORDS_A_SLICE, _LOOKS_A_SLICE = 200, 4000
_RECORDS: dict[type, type[SocketRecord]] = {Session: SessionRecord, Visitor: VisitorRecord}
_READERS = {
    record: attrgetter(*("space.id" if name == "app" else name for name in record.__struct_fields__))
    for record in (SocketRecord, VisitorRecord, SessionRecord)
}
# A connection with nothing under way changes only through its input, its timer, an outbox or a close.
# Looking for just those signs keeps the last round, in the freeze, short.
_SIGNS: defaultdict[type, Callable[[Any], Any]] = defaultdict(
    lambda: attrgetter("direct"),
    {
        Session: attrgetter("heard_at", "due", "direct"),
        Visitor: attrgetter("idle_since", "inbox", "reading", "due", "direct"),
    },
)
_MUTABLE = {dict, list, bytearray}


class Capture:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._signs: dict[int, tuple[Any, ...] | None] = {}
        self._channels: dict[Channel, tuple[Any, ...] | None] = {}
        self._records: dict[Hashable, Any] = {}
        self._webhooks: dict[str, Any] = {}
        self._frames: dict[int, bytes] = {}  # Holding them keeps their ids from being reused.
        self._batch = Batch()
        self._fds: list[int] = []

    def slices(self) -> Iterator[tuple[bytes, list[int]]]:
        """One round, for a worker that goes on serving in between."""
        for looks, _ in enumerate(self._round(0.0), 1):
            if len(self._batch.records) >= _RECORDS_A_SLICE or looks % _LOOKS_A_SLICE == 0:
                yield self._take()
        yield self._take()

    def final(self, paused_at: float) -> tuple[bytes, list[int]]:
        for _ in self._round(paused_at):
            pass
        return self._take()

    def _take(self) -> tuple[bytes, list[int]]:
        taken = msgpack.encode(self._batch), self._fds
        self._batch, self._fds = Batch(), []
        return taken

    def _round(self, paused_at: float) -> Iterator[None]:
        """Yields after each thing that it looks at."""
        node, sent = self._node, self._signs
        connections = {each.id: each for each in node.reactor.connections.values()}
        self._batch.closed += sent.keys() - connections.keys()
        for closed in self._batch.closed:
            del sent[closed]
        for connection_id, connection in connections.items():
            if _SIGNS[type(connection)](connection) != sent.get(connection_id) and connection.fd >= 0:
                self._add_connection(connection)
            yield
        for space in tuple(node.hub.spaces.values()):
            for channel in [each for each in space.channels.values() if each.members or each.position]:
                if channel.replaying or (channel.position, channel.members) != self._channels.get(channel):
                    self._add_channel(space, channel)
                yield
        for key, record in self._other_records(paused_at):
            if record != self._records.get(key):
                self._records[key] = record
                self._batch.records.append(record)
            yield
        before, self._webhooks = self._webhooks, dict(node.webhooks.capture())
        self._batch.webhooks = dict.fromkeys(before.keys() - self._webhooks.keys())
        self._batch.webhooks |= {key: each for key, each in self._webhooks.items() if each != before.get(key)}

    def _add_connection(self, connection: Connection) -> None:
        kind = SocketRecord if connection.closing else _RECORDS[type(connection)]
        record = kind(
            *[copy(each) if type(each) in _MUTABLE else each for each in _READERS[kind](connection)]
        )
        if connection.outbox is not None:
            record.outbox = self._outbox_record(connection.outbox)
        if connection.id not in self._signs:
            self._batch.descriptors.append(connection.id)
            self._fds.append(connection.fd)
        at_rest = connection.direct >= 0 and not connection.busy
        self._signs[connection.id] = _SIGNS[type(connection)](connection) if at_rest else None
        self._batch.records.append(record)

    def _add_channel(self, space: Space, channel: Channel) -> None:
        self._channels[channel] = None if channel.replaying else (channel.position, channel.members.copy())
        members = {user_id: bytes(info) for user_id, info in channel.members.items()}
        replaying = [(client.id, each.after, each.senders) for client, each in channel.replaying.items()]
        self._batch.records.append(
            ChannelRecord(space.id, channel.name, channel.position, members, replaying)
        )

    def _outbox_record(self, outbox: Outbox) -> OutboxRecord:
        ids = list(map(id, outbox.frames))
        if not all(map(self._frames.__contains__, ids)):
            for frame in outbox.frames:
                if id(frame) not in self._frames:
                    self._frames[id(frame)] = frame
                    key = getattr(frame, "key", None)
                    self._batch.records.append(
                        FrameRecord(id(frame), bytes(frame), isinstance(frame, Droppable), key)
                    )
        return OutboxRecord(bytes(outbox.head), ids, outbox.progress_at)

    def _other_records(self, paused_at: float) -> Iterator[tuple[Hashable, Any]]:
        node, reactor = self._node, self._node.reactor
        for app, space in tuple(node.hub.spaces.items()):
            yield ("space", app), SpaceRecord(app, copy(space.counters), dict(space.refusals))
        yield from node.backend.capture(self._records)
        yield "meter", node.meter.capture()
        yield (
            "node",
            NodeRecord(
                last_id=reactor.last_id,
                counters=dict(reactor.counters),
                refusals=dict(node.gateway.refusals),
                fill_counts=list(reactor.backlog.fill_counts),
                fill_sum=reactor.backlog.fill_sum,
                shedding=int(node.gateway.overload.level),
                paused_at=paused_at,
            ),
        )
