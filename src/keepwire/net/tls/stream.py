"""A stream whose bytes pass through the record layer.

Frames wait in the outbox as shared plaintext, where they can still be dropped or passed. They are sealed a
record at a time, as the socket takes them. What has been sealed is in `Outbox.sealed`, and goes first.
"""

from collections.abc import Sequence

from keepwire.logs import log
from keepwire.net.outbox import Outbox
from keepwire.net.sending import SEALS
from keepwire.net.stream import Stream, StreamTable
from keepwire.net.tls import compiled, record_layer
from keepwire.net.tls.record_layer import MAX_PLAINTEXT, Alert, Keys, TlsError

_READ_SIZE = 18 * 1024  # A whole record. More of the smallest ones would make a long step.
_WRITES_A_STEP = 16


class TlsStream(Stream):
    """Until it has keys, its handler gets the socket's own bytes, and may write only with `send_sealed`."""

    __slots__ = ("keys", "partial")

    def __init__(self, table: StreamTable, stream_id: int, fd: int, address: str) -> None:
        super().__init__(table, stream_id, fd, address)
        self.direct = -1
        self.keys: Keys | None = None
        self.partial = b""  # The start of a record.

    def set_keys(self, keys: Keys) -> None:
        self.keys = keys
        if self.outbox is None and not self.closing:
            self._on_drained()

    def export_tls(self) -> tuple[bytes, bytes]:
        assert self.keys and self.outbox is None
        return bytes(self.keys), self.partial

    def adopt_tls(self, exported: tuple[bytes, bytes] | None) -> None:
        assert exported
        keys, self.partial = exported
        self.table.unfinished_records.set(self, len(self.partial))
        self.set_keys(bytearray(keys))

    def receive(self, raw: bytes) -> None:
        keys, table = self.keys, self.table
        if keys is None:
            self.handler.on_data(raw)
            return
        had_partial = self.partial
        try:
            data, self.partial = record_layer.open_records(keys, had_partial + raw)
        except TlsError as error:
            table.scheduler.counters["tls_record_errors"] += 1
            log.occasionally("closing a TLS connection", address=self.address, cause=str(error))
            if self._send_last(error.alert):
                self.finish()
            else:
                super().abort()
            return
        if data:
            self.handler.on_data(data)
        if (had_partial or self.partial) and not self.closing:
            self.hold(table.unfinished_records, len(self.partial))
        self._report_eof()

    def receive_soon(self, raw: bytes) -> None:
        self.partial = raw
        if not self.table.scheduler.ran_at_once(self.share, self._receive_waiting):
            self.share.soon(self._receive_waiting)

    def _receive_waiting(self) -> None:
        try:
            if not self.partial or self.closing:
                return
            if self.keys and (data := compiled.open_one(self.keys, self.partial)):
                self.partial = b""
                self.table.unfinished_records.set(self, 0)
                self.handler.on_data(data)
            else:
                self.receive(b"")
        except Exception:
            self.abort()
            raise

    def set_reading(self, reading: bool) -> None:
        """A socket reports its end again and again, but close_notify comes only once."""
        if reading and not self.reading and self.keys and record_layer.peer_has_closed(self.keys):
            self.share.soon(self._report_eof)
        super().set_reading(reading)

    def write(self, frame: bytes) -> None:
        if self.direct < 0:
            self.queue((frame,), 0)
            return
        for _, owed in self.table.scheduler.send((self,), frame):
            if isinstance(owed, bytes):
                self._keep_sealed(owed)
            else:  # Its key is due.
                self.send_sealed(self._seal(frame))

    def seal_unless_due(self, data: bytes) -> bytes | None:
        """For the send loop's Python twin. A new key is left to the outbox's path, as in C."""
        assert self.keys
        return None if record_layer.is_due(self.keys, len(data)) else record_layer.seal(self.keys, data)

    def send_sealed(self, records: bytes) -> None:
        sent = self._try_write(records) if self.outbox is None else 0
        if sent != len(records):
            self._keep_sealed(records[sent:])

    def queue(self, frames: Sequence[bytes], sent: int | bytes) -> None:
        if isinstance(sent, bytes):
            self._keep_sealed(sent)
        else:
            super().queue(frames, sent)

    def abort(self, *, reset: bool = False) -> None:
        if not reset:
            self._send_last(Alert.CLOSE_NOTIFY)
        super().abort(reset=reset)

    def detach(self) -> int:
        self.keys, self.partial = None, b""
        return super().detach()

    def _read(self, size: int) -> bytes | None:
        if (raw := Stream._read(self, _READ_SIZE)) is None:
            return None
        if not raw:
            self._receive_waiting()
            return None if self.closing else raw
        if self.keys and not self.partial and (data := compiled.open_one(self.keys, raw)):
            return data
        self.receive(raw)
        return None

    def _report_eof(self) -> None:
        if self.keys and record_layer.peer_has_closed(self.keys) and self.reading and not self.closing:
            self.handler.on_eof()

    def _seal(self, data: bytes) -> bytes:
        keys, update = self.keys, None
        assert keys, "nothing may be written before the handshake has ended"
        if record_layer.is_due(keys, len(data)) and (update := record_layer.update_key(keys)) is None:
            self.owner.soon(self._expire)
        return (update or b"") + record_layer.seal(keys, data)

    def _expire(self) -> None:
        if not self.closing:
            self.handler.on_expiry()

    def _keep_sealed(self, records: bytes) -> None:
        if self.fd >= 0:
            outbox = self.open_outbox()
            outbox.sealed += records
            self._count_outbox(outbox)

    def _write_queued(self, outbox: Outbox) -> None:
        for _ in range(_WRITES_A_STEP):
            if not outbox.sealed:
                size = min(MAX_PLAINTEXT, 16 * record_layer.max_plaintext(self.keys)) if self.keys else 0
                if not (data := outbox.next_write(size)):
                    return
                outbox.sealed = self._seal(data)
                outbox.advance(len(data))
            if sent := self._try_write(outbox.sealed):
                outbox.sealed = outbox.sealed[sent:]
                outbox.progress_at = self.table.scheduler.now
            if outbox.sealed:
                return

    def _on_drained(self) -> None:
        if self.keys:
            self.direct = self.fd | SEALS

    def _linger(self) -> None:
        self.partial = b""
        self.table.unfinished_records.set(self, 0)
        if self.keys and (goodbye := record_layer.seal_alert(self.keys, Alert.CLOSE_NOTIFY)):
            self.send_sealed(goodbye)
        if self.outbox is None and self.fd >= 0:  # Otherwise we come here again once that has left.
            super()._linger()

    def _send_last(self, alert: Alert | None) -> bool:
        """Only if nothing is queued: close_notify must not vouch for a stream that was cut short."""
        if not self.keys or self.outbox is not None or alert is None:
            return False
        return self._try_write(record := record_layer.seal_alert(self.keys, alert)) == len(record)
