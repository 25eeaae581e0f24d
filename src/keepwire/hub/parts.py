"""Cuts a large publish into parts, between which other tenants get their turn at the disk or at Redis."""

from collections.abc import Sequence

from keepwire.hub.broker import Event

_PART_SIZE, _EVENT_OVERHEAD = 256 * 1024, 1024


def part_at(events: Sequence[Event], start: int) -> Sequence[Event]:
    """At least one event."""
    room = _PART_SIZE
    for end in range(start, len(events)):
        room -= len(events[end].data) + _EVENT_OVERHEAD
        if room < 0 and end > start:
            return events[start:end]
    return events[start:]


def part_key(key: str | None, start: int) -> str | None:
    """A part's own idempotency key, so that a retry sends just the parts that were left out."""
    return f"{key}\n{start}" if key and start else key
