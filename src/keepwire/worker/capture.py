"""The old worker's side of a snapshot.

Each round looks at everything and sends what differs from what it sent before, so no code that changes
state has to know about upgrades.
"""

from collections.abc import Hashable, Iterator
from copy import copy
from typing import Any

from msgspec import msgpack

from keepwire.hub.channel import Channel
from keepwire.hub.state import AppState
from keepwire.hub.trace import Entry, Ring
from keepwire.net.http_link import HttpLink
from keepwire.net.records import CollectorRecord, HttpRecord, StreamRecord
from keepwire.net.snapshot import StreamCapture
from keepwire.net.stream import Stream
from keepwire.net.stream_link import StreamLink
from keepwire.net.xhr import Collector
from keepwire.pusher.session import Session
from keepwire.worker.channel_changes import RUN, ChannelChanges
from keepwire.worker.node import Node
from keepwire.worker.records import (
    AppRecord,
    Batch,
    ChannelRecord,
    NodeRecord,
    RingRecord,
    SessionRecord,
    ShareRecord,
)
from keepwire.worker.sessions import RECORDS, session_fields

# A slice ends after this many records, or this many things compared: a few milliseconds.
_RECORDS_A_SLICE, _LOOKS_A_SLICE = 200, 4000


class Capture:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._streams = StreamCapture(node.reactor.streams, node.passage.fd)
        self._channels: dict[AppState, ChannelChanges] = {}
        self._watched: dict[str, dict[str, bool]] = {}
        self._rings: dict[Ring, tuple[Entry | None, int]] = {}
        self._records: dict[Hashable, Any] = {}
        self._webhooks: dict[str, Any] = {}
        self._batch = Batch()

    def slices(self) -> Iterator[tuple[bytes, list[int]]]:
        """One round, for a worker that goes on serving in between."""
        looks = 0
        for count in self._round(0.0):
            if (looks := looks + count) >= _LOOKS_A_SLICE or len(self._batch.records) >= _RECORDS_A_SLICE:
                looks = 0
                yield self._take()
        yield self._take()

    def final(self, paused_at: float) -> tuple[bytes, list[int]]:
        for _ in self._round(paused_at):
            pass
        if tls := self._node.ports.tls:
            self._batch.records += tls.capture_keys()
        return self._take()

    def _take(self) -> tuple[bytes, list[int]]:
        batch, self._batch = self._batch, Batch()
        descriptors = self._streams.take_descriptors()
        batch.descriptors = list(descriptors)
        return msgpack.encode(batch), list(descriptors.values())

    def _round(self, paused_at: float) -> Iterator[int]:
        """Yields how many things it has looked at since it last did."""
        node = self._node
        self._batch.closed, streams = self._streams.begin_round()
        for changed in streams:
            yield 1 + self._add_stream(changed) if changed else 1
        for app in tuple(node.hub.apps.values()):
            for channels in self._channels.setdefault(app, ChannelChanges(app.channels)).runs():
                for channel in channels:
                    self._add_channel(app, channel)
                    yield len(channel.members)
                yield min(RUN, len(app.channels))
            yield from self._add_trace(app)
            if app.users.online != (sent := self._watched.get(app.id, {})):
                self._watched[app.id] = app.users.online.copy()
                self._batch.watched[app.id] = dict(app.users.online.items() - sent.items())
        for key, record in self._other_records(paused_at):
            if record != self._records.get(key):
                self._records[key] = record
                self._batch.records.append(record)
            yield 1
        before, self._webhooks = self._webhooks, dict(node.webhooks.capture())
        self._batch.webhooks = dict.fromkeys(before.keys() - self._webhooks.keys())
        self._batch.webhooks |= {key: each for key, each in self._webhooks.items() if each != before.get(key)}

    def _add_stream(self, stream: Stream) -> int:
        """Returns how many channels it has."""
        first, fields = self._streams.capture(stream)
        record: StreamRecord
        match stream.handler:
            case _ if stream.closing:
                record = StreamRecord(**fields, inbox=b"")
            case StreamLink(receiver=Session() as session) as link:
                record = RECORDS[type(link)](**fields, **link.snapshot(), **session_fields(session))
            case Collector() as collector:
                record = CollectorRecord(**fields, **collector.snapshot())
            case HttpLink() as http:
                record = HttpRecord(**fields, **http.snapshot())
            case _:
                record = self._node.ports.capture(stream, fields)
        self._batch.records += *first, record
        return len(record.channels) if isinstance(record, SessionRecord) else 0

    def _add_channel(self, app: AppState, channel: Channel) -> None:
        members = {user_id: channel.members.info(user_id) for user_id in channel.members}
        replaying = [(link.id, each.after, each.senders) for link, each in channel.replaying.items()]
        self._batch.records.append(ChannelRecord(app.id, channel.name, channel.position, members, replaying))

    def _add_trace(self, app: AppState) -> Iterator[int]:
        for name, ring in app.monitor.trace.rings.items():
            last, skipped = self._rings.get(ring, (None, 0))
            if (
                new := ring.since(last) if ring.entries and ring.entries[-1] is not last else []
            ) or ring.skipped != skipped:
                self._rings[ring] = new[-1] if new else last, ring.skipped
                self._batch.traces.append(RingRecord(app.id, name, new, ring.skipped))
                yield len(new)

    def _other_records(self, paused_at: float) -> Iterator[tuple[Hashable, Any]]:
        node, streams, shedding = self._node, self._node.reactor.streams, self._node.gateway.shedding
        for app in tuple(node.hub.apps.values()):
            yield ("app", app.id), AppRecord(app.id, copy(app.monitor.counters), dict(app.monitor.refusals))
        yield from node.broker.handover.capture(self._records)
        yield "meter", node.meter.capture()
        record = NodeRecord(
            last_id=streams.last_id,
            counters=dict(node.scheduler.counters),
            refusals=dict(node.router.refusals),
            fill_counts=list(streams.backlog.fill_counts),
            fill_sum=streams.backlog.fill_sum,
            shedding=int(shedding.everyone.level),
            paused_at=paused_at,
            shares={
                name: ShareRecord(share.seconds, share.waited, int(shedding.level(share)))
                for name, share in node.scheduler.tenants.items()
            },
        )
        yield "node", record
