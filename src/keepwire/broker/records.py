"""The brokers' part of the snapshot. It is outside redis/ so that reading a snapshot needs no extra."""

from msgspec import Struct

Doubts = dict[str, tuple[str, int, list[str]]]  # By app: an `AppIndex`'s rules, rule_changes and broken.


class CacheEntry(Struct, frozen=True, gc=False, tag="cached"):
    app: str
    channel: str  # For the last event of one name, that name follows on a second line.
    name: str
    data: str
    expires: float  # Unix seconds.
    seq: int = 0  # If it is in history too.


class KeysRecord(Struct, frozen=True, gc=False, tag="keys"):
    slot: int
    digests: bytes
    owners: tuple[tuple[str, int], ...] = ()  # In the order of `digests`, with how many bytes are each one's.


class RateRecord(Struct, frozen=True, gc=False, tag="window"):
    key: str
    seconds: int
    stamps: bytes
    owner: str | None = None  # None from a release that knew no owners.


class MemoryRecord(Struct, frozen=True, tag="standalone"):
    quiet_counts: list[tuple[tuple[str, str], tuple[float, bool]]]
    counters: dict[str, int]
    history_usable: bool = True
    history_doubts: Doubts = {}


class ClusterRecord(Struct, frozen=True, tag="cluster"):
    identity: tuple[str, str, bytes]  # The registration's name, Redis's era, and when Redis's data began.
    attempt: str
    attached: list[str]
    due: dict[str, float]
    leaves: dict[str, dict[str, int]] = {}  # See redis/leaves.py.
    held_at: int = 0  # On Redis's clock, if it goes to the holder.


Record = CacheEntry | KeysRecord | RateRecord | MemoryRecord | ClusterRecord
