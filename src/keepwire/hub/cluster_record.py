"""What a node in a cluster carries through an upgrade. Here, so that a snapshot needs no extra."""

from msgspec import Struct


class ClusterRecord(Struct, frozen=True, tag="cluster"):
    identity: tuple[str, str, bytes]  # Its name, Redis's era, and the mark of Redis's data.
    attempt: str
    attached: list[str]
    due: dict[str, float]
    leaves: dict[str, dict[str, int]] = {}  # See cluster/leaves.py.
