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


class WebSocketRecord(StreamRecord):
    """Travels only as part of a session's record."""

    fragments: bytes
    fragment_opcode: int
    fragment_count: int
    heard_at: float
