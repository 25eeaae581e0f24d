"""Restores a snapshot that has waited with the holder. Time has passed, and any setting may have changed."""

import os
from collections.abc import Sequence
from time import monotonic

from msgspec.structs import replace

from keepwire.broker.records import ClusterRecord
from keepwire.broker.records import Record as BrokerRecord
from keepwire.logs import log
from keepwire.net.records import OpeningRecord, StreamRecord, TlsRecord
from keepwire.net.wheel import slots_in
from keepwire.net.xhr import Mailbox
from keepwire.system import handover
from keepwire.system.errors import UpgradeError
from keepwire.tenants.meter import Sheet
from keepwire.webhooks.records import Absent
from keepwire.worker.node import Node
from keepwire.worker.records import AppRecord, Batch, ChannelRecord, NodeRecord, Record, decode_batch
from keepwire.worker.restore import Restore

_TIMES = ("heard_at", "pinged_at", "auth_by", "deadline", "idle_since")  # Of streams' records. 0 is none.


class HeldRestore(Restore):
    def __init__(self, node: Node, given: Sequence[handover.Batch], *, is_own: bool) -> None:
        """Unless it `is_own`, the state is that of a worker which the server no longer has."""
        super().__init__(node, first_id=node.reactor.streams.last_id)
        batches = [decode_batch(each.state) for each in given]
        (last,) = [each for each in batches[-1].records if isinstance(each, NodeRecord)]
        was_cluster = any(type(each) is ClusterRecord for batch in batches for each in batch.records)
        # Neither its history nor what it told webhooks means anything to the other kind of broker.
        self.is_foreign = was_cluster != bool(node.settings.redis)
        self.is_whole = is_own and not self.is_foreign
        self._is_own = is_own
        self._without_tls: set[int] = set()
        first_id, pause = node.reactor.streams.last_id, monotonic() - last.paused_at
        for batch, (_, fds, _) in zip(batches, given, strict=True):
            _postpone(batch, pause)
            self._apply_batch(batch, fds)
        super()._apply_channels(
            {(each.app.id, name) for each in self._sessions.values() for name in each.channels}
        )
        node.reactor.streams.last_id, self.paused_at = first_id + last.last_id, last.paused_at
        if len(node.reactor.streams) > (capacity := node.ports.listeners[0].capacity):
            raise UpgradeError(f"its descriptor limit has room for only {capacity} connections")
        self.finish()

    def close_unusable(self) -> None:
        """At once after the commit, since these must never be written to."""
        if streams := [self._streams.by_id[each] for each in self._without_tls & self._streams.by_id.keys()]:
            log.warning("closing the held TLS connections, since TLS has been turned off", count=len(streams))
        for stream in streams:
            stream.abort()
        passage = self._node.passage
        for mailbox in self._streams.by_id.values():
            if isinstance(mailbox, Mailbox) and passage.worker_for(mailbox.server) != passage.index:
                mailbox.handler.on_expiry()  # Its requests will now go to another worker.

    def _apply_channels(self, keys: set[tuple[str, str]]) -> None:
        """Not until the last batch. A channel that this snapshot has since closed may be open in another."""

    def _finish_passage(self, fd: int | None) -> None:
        if self._is_own and self._node.settings.workers > 1:
            super()._finish_passage(fd)
        elif fd is not None:
            os.close(fd)

    def _finish_webhooks(self) -> None:
        if self.is_whole:  # Otherwise its journal has all that is still of use.
            super()._finish_webhooks()

    def _apply_record(self, record: Record) -> None:
        match record:
            case TlsRecord(stream_id) if self._node.ports.tls is None:
                self._without_tls.add(stream_id)
            case OpeningRecord() if record.id in self._without_tls:
                self._streams.restore(record)
            case ChannelRecord() if self.is_foreign:
                super()._apply_record(replace(record, position=None, replaying=[]))
            case AppRecord() | NodeRecord() | Sheet() if not self._is_own:
                pass  # Its counters end with it, and its usage is on the disk.
            case _ if isinstance(record, BrokerRecord):
                if not self.is_foreign:
                    self._node.broker.handover.restore_held(record)
            case _:
                super()._apply_record(record)


def _postpone(batch: Batch, seconds: float) -> None:
    """Rate limits are left alone: they refill while clients wait."""
    slots = slots_in(seconds)
    for record in batch.records:
        if isinstance(record, StreamRecord):
            record.due = record.due and record.due + slots
            if record.outbox:
                record.outbox.progress_at += seconds
            for name in _TIMES:
                if time := getattr(record, name, 0.0):
                    setattr(record, name, time + seconds)
    for absent in batch.webhooks.values():
        for deadlines in (absent.leaving, absent.missing) if isinstance(absent, Absent) else ():
            deadlines.update({key: deadline + seconds for key, deadline in deadlines.items()})
