"""The table of overloads, in the order in which they run."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from keepwire.tools.bench.drills.neighbours import overloads
from keepwire.tools.bench.drills.neighbours.noisy import NoisyTenant


class Row(NamedTuple):
    overload: Callable[[NoisyTenant], Awaitable[overloads.Outcome]]
    prepare: Callable[[NoisyTenant], Awaitable[None]] | None = None  # Runs before the measurement starts.
    configuration: str = ""  # What it needs in the server's configuration, which only our own server has.
    retries: bool = False  # The quiet tenant publishes with an idempotency key before, and retries after.


ROWS = {
    "subscribe-flood": Row(overloads.subscribe_flood),
    "presence-crowd": Row(overloads.presence_crowd),
    "large-members": Row(overloads.large_members),
    "list-channels": Row(overloads.list_channels, prepare=overloads.occupy_channels),
    "declared-bodies": Row(overloads.declared_bodies),
    "unfinished-frames": Row(overloads.unfinished_frames),
    "history-flood": Row(overloads.history_flood),
    "idempotency-keys": Row(overloads.idempotency_keys, retries=True),
    "descriptors": Row(overloads.descriptors),
    "wide-publish": Row(overloads.wide_publish),
    "history-channels": Row(overloads.history_channels),
    "mass-departure": Row(overloads.mass_departure, prepare=overloads.gather_crowd),
    "costly-patterns": Row(overloads.costly_patterns, configuration="channel rules"),
    "dead-webhooks": Row(overloads.dead_webhooks, configuration="webhook endpoints"),
}
