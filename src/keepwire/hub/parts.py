"""Cuts a large publish into parts, between which other tenants get their turn at the disk or at Redis."""

from collections.abc import Sequence

from keepwire.hub.broker import Event
from keepwire.tenants.policy import AppPolicy

_PART_SIZE, _EVENT, _KEPT_EVENT = 256 * 1024, 1024, 8192


def part_at(policy: AppPolicy, events: Sequence[Event], start: int) -> Sequence[Event]:
    """At least one event."""
    room = _PART_SIZE
    for end in range(start, len(events)):
        event = events[end]
        room -= len(event.data) + (_KEPT_EVENT if policy.rule(event.channel).history else _EVENT)
        if room < 0 and end > start:
            return events[start:end]
    return events[start:]


def part_key(key: str | None, start: int) -> str | None:
    """A part's own idempotency key, so that a retry sends just the parts that were left out."""
    return f"{key}\n{start}" if key and start else key
