"""The snapshot's format: MessagePack, with named fields.

Other releases read it, so its tags and fields are fixed whatever the code calls things. A field may be added
with a default, and an unknown one is ignored. An unknown kind of record is an error, so that a downgrade
refuses rather than loses state. Anything else needs a new number in FORMATS. Times are on the machine's
monotonic clock.
"""

from msgspec import Struct, msgpack

from keepwire.broker.records import Record as BrokerRecord
from keepwire.hub.monitor import Counters
from keepwire.hub.trace import Entry
from keepwire.net.records import (
    CollectorRecord,
    FrameRecord,
    HttpRecord,
    LinkRecord,
    MailboxRecord,
    OpeningRecord,
    StreamRecord,
    TlsKeysRecord,
    TlsRecord,
)
from keepwire.protocol.inbound import Member
from keepwire.protocol.outbound import Position
from keepwire.tenants.meter import Sheet
from keepwire.webhooks.records import Record as WebhookRecord

FORMATS = (1,)


class SessionRecord(LinkRecord, tag="session"):
    """On a WebSocket. Each other link has a kind of its own, which a release without it refuses."""

    app: str
    socket_id: str
    channels: dict[str, str | None]
    user: Member | None
    watchlist: tuple[str, ...]
    waiting: list[bytes] | None
    pinged_at: float
    auth_by: float
    frames_full_at: float
    subscribes_full_at: float
    pings_full_at: float
    resumes_full_at: float
    violations: tuple[float, ...]


class CompressedRecord(SessionRecord, tag="compressed-session"):
    pass


class EventStreamRecord(SessionRecord, tag="sse-session"):
    pass


class MixedEventStreamRecord(SessionRecord, tag="mixed-sse-session"):
    pass


class XhrRecord(SessionRecord, tag="xhr-session"):
    pass


class ChannelRecord(Struct, gc=False, tag="channel"):
    """Only for a channel that is more than its subscribers."""

    app: str
    name: str
    position: Position | None
    members: dict[str, bytes]
    replaying: list[tuple[int, int, tuple[str, ...]]]  # Link id, last number sent, earlier socket ids.


class AppRecord(Struct, gc=False, tag="space"):
    app: str
    counters: Counters
    refusals: dict[str, int]


class RingRecord(Struct, gc=False):
    """What is new in one ring of an app's trace."""

    app: str
    ring: str
    entries: list[Entry]
    skipped: int


class ShareRecord(Struct, gc=False):
    seconds: float
    waited: float
    shedding: int


class NodeRecord(Struct, tag="node"):
    last_id: int
    counters: dict[str, int]
    refusals: dict[str, int]
    fill_counts: list[int]
    fill_sum: float
    shedding: int
    paused_at: float
    shares: dict[str, ShareRecord] = {}


Record = (
    FrameRecord
    | StreamRecord
    | HttpRecord
    | OpeningRecord
    | TlsRecord
    | TlsKeysRecord
    | MailboxRecord
    | CollectorRecord
    | SessionRecord
    | CompressedRecord
    | EventStreamRecord
    | MixedEventStreamRecord
    | XhrRecord
    | ChannelRecord
    | AppRecord
    | NodeRecord
    | Sheet
    | BrokerRecord
)


class Batch(Struct):
    """What has changed since the batches before it."""

    records: list[Record] = []
    descriptors: list[int] = []  # The stream id of each descriptor that comes with the batch.
    closed: list[int] = []
    webhooks: dict[str, WebhookRecord | None] = {}  # None removes a record.
    watched: dict[str, dict[str, bool]] = {}  # By app and user: whether watchers were last told "online".
    traces: list[RingRecord] = []  # Not among `records`, so that a release without traces can take over.


decode_batch = msgpack.Decoder(Batch).decode
