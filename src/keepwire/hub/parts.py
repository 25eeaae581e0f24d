"""Cuts a large publish into parts, between which other tenants get their turn at the disk or at Redis."""

from collections.abc import Sequence

from keepwire.hub.broker import Event
from keepwire.tenants.policy import AppPolicy

PART_SIZE, EVENT_COST, KEPT_EVENT_COST = 256 * 1024, 1024, 8192


def part_at(policy: AppPolicy, events: Sequence[Event], start: int) -> Sequence[Event]:
    """At least one event."""
    most = KEPT_EVENT_COST if policy.rules else EVENT_COST
    if not start and sum([len(each.data) for each in events]) + most * len(events) <= PART_SIZE:
        return events
    room = PART_SIZE
    for end in range(start, len(events)):
        event = events[end]
        room -= len(event.data) + (KEPT_EVENT_COST if policy.rule(event.channel).history else EVENT_COST)
        if room < 0 and end > start:
            return events[start:end]
    return events[start:]


def part_key(key: str | None, start: int) -> str | None:
    """A part's own idempotency key, so that a retry sends just the parts that were left out."""
    return f"{key}\n{start}" if key and start else key
