"""All that a worker needs of TLS, behind one import."""

import resource
from collections.abc import Callable, Mapping

from keepwire.net.records import TlsKeysRecord
from keepwire.net.stream import Stream, StreamTable
from keepwire.net.tls.handshakes import Handshake, Handshakes
from keepwire.net.tls.snapshot import capture_keys, restore_keys
from keepwire.net.tls.stream import TlsStream
from keepwire.system.errors import UpgradeError


class Tls(Handshakes):
    stream_kind = TlsStream
    handshake_kind = Handshake

    def __init__(self, table: StreamTable, on_established: Callable[[Stream], None]) -> None:
        super().__init__(table, on_established)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would hold every connection's keys.

    @property
    def connections(self) -> int:
        return sum(type(each) is TlsStream for each in self._table.by_fd.values())

    def capture_keys(self) -> list[TlsKeysRecord]:
        """None without connections, so that a release without TLS can then take over."""
        if self._running:
            raise UpgradeError("a TLS handshake is under way, and cannot move")
        record = capture_keys(self._table.by_fd.values())
        return [record] if record.ids or record.keyless else []

    def restore_keys(self, record: TlsKeysRecord | None, by_id: Mapping[int, Stream]) -> None:
        restore_keys(record, by_id)
