"""The new worker's side of a snapshot: builds every object ahead, in silence, and touches no socket."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from keepwire.hub.channel import Cursor
from keepwire.hub.state import AppState
from keepwire.limits.overload import Overload, Shed
from keepwire.net.http_link import HttpLink
from keepwire.net.records import (
    CollectorRecord,
    FrameRecord,
    HttpRecord,
    MailboxRecord,
    OpeningRecord,
    StreamRecord,
    TlsKeysRecord,
    TlsRecord,
)
from keepwire.net.snapshot import StreamRestore
from keepwire.net.xhr import Collector, Mailbox
from keepwire.pusher.session import Session
from keepwire.settings.tenancy import App
from keepwire.system.errors import UpgradeError
from keepwire.tenants.meter import Sheet
from keepwire.tenants.policy import AccountQuota, AppPolicy
from keepwire.webhooks.records import Record as WebhookRecord
from keepwire.worker.node import Node
from keepwire.worker.records import (
    AppRecord,
    Batch,
    ChannelRecord,
    NodeRecord,
    Record,
    SessionRecord,
    decode_batch,
)
from keepwire.worker.sessions import LINKS, restore_session


class Restore:
    def __init__(self, node: Node, first_id: int = 0) -> None:
        self._node = node
        self._streams = StreamRestore(node.reactor.streams, first_id)
        self._sessions: dict[int, Session] = {}
        self._collectors: dict[int, tuple[Collector, bytes | None]] = {}
        self._channels: dict[tuple[str, str], ChannelRecord] = {}
        self._stale_channels: set[tuple[str, str]] = set()  # Opened or described since the last batch.
        self._replaying: set[tuple[str, str]] = set()
        self._watched: defaultdict[str, dict[str, bool]] = defaultdict(dict)
        self._webhooks: dict[str, WebhookRecord | None] = {}
        self._keys: TlsKeysRecord | None = None
        self.paused_at = 0.0

    async def apply(self, state: bytes, fds: Sequence[int], final: bool) -> None:
        self._node.roster.refresh()
        opened = self._apply_batch(decode_batch(state), fds)
        await self._node.broker.handover.catch_up(opened, final=final)

    def _apply_batch(self, batch: Batch, fds: Sequence[int]) -> set[tuple[str, str]]:
        """Returns the apps and channels that it opened."""
        self._keys = None  # Only the last batch's keys are of any use.
        self._streams.add_descriptors(batch.descriptors, fds)
        for closed in batch.closed:
            self._remove_session(closed)
            self._streams.close(closed)
        for record in batch.records:
            self._apply_record(record)
        self._apply_channels(self._stale_channels)
        opened, self._stale_channels = self._stale_channels, set()
        for app_id, online in batch.watched.items():
            self._watched[app_id] |= online
        for each in batch.traces:
            trace = self._app(each.app).monitor.trace
            ring = trace.rings[each.ring]
            ring.skipped = each.skipped
            for entry in each.entries:
                trace.keep(ring, entry)
        self._webhooks |= batch.webhooks
        return opened

    def finish(self) -> None:
        """The last step that may fail."""
        for app_id, online in self._watched.items():
            users = self._app(app_id).users
            for unwatched in online.keys() - users.watchers.keys():
                del online[unwatched]
            users.online |= online
        self._finish_webhooks()
        if tls := self._node.ports.tls:
            tls.restore_keys(self._keys, self._streams.by_id)
        self._keys = None
        for collector, key in self._collectors.values():
            mailbox = self._node.reactor.streams.by_key.get(key or b"")
            if collector.stream.handler is collector and isinstance(mailbox, Mailbox):
                collector.mailbox = mailbox
                collector.resume()
        self._finish_passage(self._streams.take_passage())

    def _finish_passage(self, fd: int | None) -> None:
        self._node.passage.fd = fd

    def _finish_webhooks(self) -> None:
        self._node.webhooks.restore(record for record in self._webhooks.values() if record is not None)

    def resume(self) -> None:
        """After the commit: carries on whatever the old worker was in the middle of."""
        hub = self._node.hub
        self._streams.resume()
        for app_id, name in self._replaying:
            for link_id, after, senders in self._channels[app_id, name].replaying:
                if (session := self._sessions.get(link_id)) and name in session.channels:
                    replay = hub.replay(session, session.app.channels[name], Cursor(after, senders))
                    session.app.share.soon(replay.step)

    def _apply_record(self, record: Record) -> None:
        node = self._node
        match record:
            case StreamRecord():
                self._apply_stream(record)
            case TlsRecord(stream_id):
                if node.ports.tls is None:
                    raise UpgradeError("TLS connections are open, and the new settings have no TLS")
                self._streams.kinds[stream_id] = node.ports.tls.stream_kind
            case MailboxRecord():
                self._streams.mailboxes[record.id] = record
            case TlsKeysRecord():
                self._keys = record
            case FrameRecord():
                self._streams.add_frame(record)
            case ChannelRecord(app_id, name):
                self._channels[app_id, name] = record
                self._stale_channels.add((app_id, name))
                if record.replaying:
                    self._replaying.add((app_id, name))
            case AppRecord(app_id, counters, refusals):
                monitor = self._app(app_id).monitor
                monitor.counters, monitor.refusals = counters, Counter(refusals)
            case Sheet():
                node.meter.restore(record)
            case NodeRecord():
                streams, self.paused_at = node.reactor.streams, record.paused_at
                streams.last_id = record.last_id
                streams.backlog.fill_counts, streams.backlog.fill_sum = record.fill_counts, record.fill_sum
                node.scheduler.counters.clear()  # In place, since several parts hold it.
                node.scheduler.counters.update(record.counters)
                node.router.refusals = Counter(record.refusals)
                self._apply_shares(record)
            case _:
                node.broker.handover.restore(record)

    def _apply_shares(self, record: NodeRecord) -> None:
        shedding = self._node.gateway.shedding
        shedding.everyone.level, shedding.tenants = Shed(record.shedding), {}
        for name, each in record.shares.items():
            share = self._node.scheduler.share_of(name)
            share.seconds, share.waited = each.seconds, each.waited
            if each.shedding > record.shedding:
                shedding.tenants[share] = overload = Overload(shedding.everyone.max_lag)
                overload.level = Shed(each.shedding)

    def _apply_stream(self, record: StreamRecord) -> None:
        self._remove_session(record.id)
        stream = self._streams.restore(record)
        if isinstance(record, SessionRecord):
            app, link = self._app(record.app), LINKS[type(record)](stream)
            link.move_to(app.share.name)
            self._stale_channels.update(
                (app.id, name) for name in record.channels if name not in app.channels
            )
            session = self._sessions[record.id] = restore_session(self._node.gateway, app, link, record)
            link.receiver = session
            link.restore(record, session.waiting.size if session.waiting else 0)
        elif isinstance(record, HttpRecord):
            HttpLink(stream, self._node.router).restore(record)
        elif isinstance(record, CollectorRecord):
            self._collectors[record.id] = Collector.restore(stream, self._node.router, record), record.key
        elif isinstance(record, OpeningRecord):
            self._node.ports.restore(stream, record)
        self._streams.note_if_busy(stream)

    def _remove_session(self, link_id: int) -> None:
        if session := self._sessions.pop(link_id, None):
            session.app.remove(session)
            del session.link  # It refers back, and a cycle would never be freed.

    def _apply_channels(self, keys: set[tuple[str, str]]) -> None:
        for key in keys & self._channels.keys():
            self._apply_channel(self._channels[key])

    def _apply_channel(self, record: ChannelRecord) -> None:
        if channel := self._node.hub.apps.channel(record.app, record.name):
            channel.position = record.position
            app, members = self._node.hub.apps[record.app], channel.members
            for user_id in tuple(members):
                if user_id not in record.members or members.info(user_id) != record.members[user_id]:
                    app.set_member(channel, user_id, None)
            for user_id, info in record.members.items():
                app.set_member(channel, user_id, info)

    def _app(self, app_id: str) -> AppState:
        node, apps = self._node, self._node.hub.apps
        if policy := node.directory.by_identity.get(app_id):
            return apps.of(policy)
        # The new configuration has no such app. Its clients are told so once we serve.
        gone = App.model_construct(id=app_id, key="gone", secret="gone", enabled=False)
        return apps.get(app_id) or apps.of(AppPolicy(gone, AccountQuota(), stored=False))
