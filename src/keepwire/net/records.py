"""The connection layer's part of the snapshot. worker/records.py has the rules of the format."""

from msgspec import Struct


class FrameRecord(Struct, gc=False, tag="frame"):
    """A queued frame. It travels once, however many outboxes hold it."""

    id: int
    data: bytes
    droppable: bool = False
    key: str | None = None


class OutboxRecord(Struct, gc=False):
    head: bytes
    frames: list[int]
    progress_at: float


class StreamRecord(Struct, gc=False, kw_only=True, tag="closing"):
    """On its own, a stream that only has to close. Each handler's record extends it."""

    id: int
    address: str
    inbox: bytes  # The handler's unparsed input.
    outbox: OutboxRecord | None
    reading: bool
    closing: bool
    due: int
    owner: str = ""  # The tenant whose part of the descriptors covers it, if any.


class HttpRecord(StreamRecord, tag="visitor"):
    continued: bool
    deadline: float
    idle_since: float


class LinkRecord(StreamRecord, kw_only=True):
    """Travels only as part of a session's record, whose kind says which link it is."""

    heard_at: float
    fragments: bytes = b""  # These three are a WebSocket's.
    fragment_opcode: int = 0
    fragment_count: int = 0
    positions: dict[str, str] = {}  # This is an event stream's, if it has several channels.


class MailboxRecord(Struct, gc=False, tag="mailbox"):
    """Comes before each record of a stream that is a mailbox."""

    id: int
    key: bytes
    server: int
    mid_line: bool
    recent: tuple[str, ...]


class CollectorRecord(StreamRecord, tag="collector"):
    key: bytes | None
    streaming: bool
    chunked: bool
    length: int


class OpeningRecord(StreamRecord, tag="opening"):
    """A stream that has not yet come to HTTP."""

    expects_proxy_header: bool  # Otherwise a TLS handshake, of which OpenSSL has seen nothing.


class TlsRecord(Struct, gc=False, tag="tls"):
    """Comes before the first record of a TLS stream. A release without TLS must not pass over it."""

    id: int


class TlsKeysRecord(Struct, gc=False, tag="tls-keys"):
    """For every TLS stream, in the final round alone."""

    ids: list[int]
    keys: bytes  # Theirs, end to end, in the layout of tls/record_layer.py.
    keyless: list[int]
    partial: dict[int, bytes]
    sealed: dict[int, bytes]

    def __repr__(self) -> str:
        return f"TlsKeysRecord({len(self.ids)} connections)"
