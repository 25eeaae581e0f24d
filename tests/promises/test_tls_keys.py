"""A connection's keys travel in an upgrade as bytes, so their layout is part of the snapshot's format."""

from pathlib import Path

import pytest

from keepwire.net.tls import record_layer

# For each suite: trial keys that open what they seal, after two records; and the third record.
RECORDED = Path(__file__).with_name("tls-keys-0.2.0.txt").read_text().splitlines()


@pytest.mark.parametrize("line", RECORDED, ids=range(len(RECORDED)))
def test_keys_from_a_release_go_on_where_it_stopped(line):
    keys, record = map(bytearray.fromhex, line.split())
    assert len(keys) == record_layer.SIZE and record_layer.seal(keys, b"three") == record
    assert record_layer.open_records(keys, bytes(record)) == (b"three", b"")
    update = record_layer.update_key(keys) or b""
    assert record_layer.open_records(keys, update + record_layer.seal(keys, b"four")) == (b"four", b"")
