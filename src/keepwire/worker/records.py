"""The snapshot's format: MessagePack, with named fields.

Other releases read it. A field may be added with a default, and an unknown one is ignored. An unknown
kind of record is an error, so that a downgrade refuses rather than loses state. Anything else needs a
new number in FORMATS. Times are on the machine's monotonic clock.
"""

from msgspec import Struct

from keepwire.hub import standalone
from keepwire.hub.cluster_record import ClusterRecord
from keepwire.hub.space import Counters
from keepwire.protocol.inbound import Member
from keepwire.protocol.outbound import Position
from keepwire.tenants.meter import Sheet
from keepwire.webhooks.records import Record as WebhookRecord

FORMATS = (1,)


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


class SocketRecord(Struct, gc=False, tag="closing"):
    """Fields are named after the connection's attributes. On its own, a socket that only has to close."""

    id: int
    address: str
    inbox: bytes
    outbox: OutboxRecord | None
    reading: bool
    closing: bool
    due: int


class VisitorRecord(SocketRecord, tag="visitor"):
    continued: bool
    deadline: float
    idle_since: float


class SessionRecord(SocketRecord, tag="session"):
    app: str
    socket_id: str
    channels: dict[str, str | None]
    user: Member | None
    watchlist: tuple[str, ...]
    fragments: bytes
    fragment_opcode: int
    fragment_count: int
    waiting: list[bytes] | None
    heard_at: float
    pinged_at: float
    auth_by: float
    frames_full_at: float
    subscribes_full_at: float
    pings_full_at: float
    resumes_full_at: float
    violations: tuple[float, ...]


class ChannelRecord(Struct, gc=False, tag="channel"):
    """Only for a channel that is more than its subscribers."""

    app: str
    name: str
    position: Position | None
    members: dict[str, bytes]
    replaying: list[tuple[int, int, tuple[str, ...]]]  # Connection id, last number sent, earlier socket ids.


class SpaceRecord(Struct, gc=False, tag="space"):
    app: str
    counters: Counters
    refusals: dict[str, int]


class NodeRecord(Struct, tag="node"):
    last_id: int
    counters: dict[str, int]
    refusals: dict[str, int]
    fill_counts: list[int]
    fill_sum: float
    shedding: int
    paused_at: float


Record = (
    FrameRecord
    | SocketRecord
    | VisitorRecord
    | SessionRecord
    | ChannelRecord
    | SpaceRecord
    | NodeRecord
    | Sheet
    | ClusterRecord
    | standalone.Record
)


class Batch(Struct):
    """What has changed since the batches before it."""

    records: list[Record] = []
    descriptors: list[int] = []  # The connection id of each descriptor that comes with the batch.
    closed: list[int] = []
    webhooks: dict[str, WebhookRecord | None] = {}  # None removes a record.
