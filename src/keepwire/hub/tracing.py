"""Puts published events in their app's trace, once the broker has said how many were listening."""

import time
from collections.abc import Sequence
from functools import partial

from keepwire.hub.broker import Broker, Event, Occupancy
from keepwire.hub.state import AppState
from keepwire.hub.trace import MAX_TEXT, Entry
from keepwire.tenants.policy import Refusal


def trace_events(broker: Broker, app: AppState, events: Sequence[Event]) -> None:
    entries = [_describe(app, event) for event in events]
    # An event's `sender` is left out of it. One on another node is not known here, and so is counted.
    senders = [(app.clients.get(event.sender or ""), event.channel) for event in events]
    excluded = [sender is not None and channel in sender.channels for sender, channel in senders]
    broker.occupancy(app, [event.channel for event in events], partial(_add, app, entries, excluded))


def trace_duplicates(app: AppState, events: Sequence[Event]) -> None:
    for event in events:
        entry = _describe(app, event)
        entry.kind, entry.detail = "duplicate", "not sent again: its idempotency key had been used"
        app.monitor.trace.add(app.monitor.trace.events, entry)


def _describe(app: AppState, event: Event) -> Entry:
    entry = Entry(time.time(), "event", event.name, (event.channel,), event.sender, size=len(event.data))
    if sender := app.clients.get(event.sender or ""):
        entry.user_id = sender.user_id
    if app.policy.settings.trace_payloads:
        entry.data = event.data[:MAX_TEXT]
    return entry


def _add(app: AppState, entries: list[Entry], excluded: list[bool], found: list[Occupancy] | Refusal) -> None:
    trace = app.monitor.trace
    for at, entry in enumerate(entries):
        if not isinstance(found, Refusal):
            entry.recipients = max(0, found[at].subscriptions - excluded[at])
        trace.add(trace.events, entry)
