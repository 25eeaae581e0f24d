"""Moves TLS streams' keys, under one rule: a key's counter has one owner, and only rises.

So all keys travel in the final round and none earlier. The old worker seals nothing from then on, unless it
wins the token and goes on from its own counters. The new worker has no keys until just before it commits.
"""

from collections.abc import Iterable, Mapping

from keepwire.net.records import TlsKeysRecord
from keepwire.net.stream import Stream
from keepwire.net.tls.record_layer import SIZE
from keepwire.net.tls.stream import TlsStream
from keepwire.system.errors import UpgradeError


def capture_keys(streams: Iterable[Stream]) -> TlsKeysRecord:
    ours = [each for each in streams if type(each) is TlsStream]
    return TlsKeysRecord(
        ids=[each.id for each in ours if each.keys],
        keys=b"".join([each.keys for each in ours if each.keys]),
        keyless=[each.id for each in ours if not each.keys],
        partial={each.id: each.partial for each in ours if each.partial},
        sealed={each.id: each.outbox.sealed for each in ours if each.outbox is not None},
    )


def restore_keys(record: TlsKeysRecord | None, by_id: Mapping[int, Stream]) -> None:
    streams = {stream_id: each for stream_id, each in by_id.items() if type(each) is TlsStream}
    if record is None and not streams:
        return
    if record is None or streams.keys() != {*record.ids, *record.keyless}:
        raise UpgradeError("the final round does not have the keys of exactly the open TLS connections")
    if len(record.keys) != SIZE * len(record.ids):
        raise UpgradeError("the TLS keys are not in this release's layout")
    for stream_id, sealed in record.sealed.items():
        stream = streams[stream_id]
        stream.open_outbox().sealed = sealed
        stream.table.backlog.budget.set(stream, len(stream.open_outbox()))
    for stream_id, partial in record.partial.items():
        stream = streams[stream_id]
        stream.partial = partial
        stream.table.unfinished_records.set(stream, len(partial))
    keys = bytearray(record.keys)
    for at, stream_id in zip(range(0, len(keys), SIZE), record.ids, strict=True):
        streams[stream_id].set_keys(keys[at : at + SIZE])
