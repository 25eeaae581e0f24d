"""Searches an app's trace, and finds the occupied channel that a mistaken name was meant to be."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec import to_builtins

from keepwire.hub.broker import Broker
from keepwire.hub.state import AppState
from keepwire.hub.trace import Entry
from keepwire.protocol.names import USER_CHANNEL
from keepwire.worker.lookups import ask, pieces

_NAMES_COMPARED = 20_000
_LEAST_LIKENESS = 0.4
# Names are most often wrong in these.
_UNTELLING = re.compile(r"^(?:(?:private|presence|encrypted|cache)-)+|[\W_]")


async def search(app: AppState, channel: str, user: str, socket: str, limit: int) -> dict[str, Any]:
    trace, found = app.monitor.trace, []
    async for entries in pieces(app, trace.entries(), 200):
        found += [each for each in entries if _matches(each, channel.lower(), user, socket)]
    found.sort(key=lambda each: each.time, reverse=True)
    shown = to_builtins(found[:limit])
    for each in shown:
        each.pop("skipped", None)
        if not app.policy.settings.trace_payloads:  # It may have been turned off since.
            each.pop("data", None)
    rings = trace.rings.items()
    skipped = {name: ring.skipped + sum(each.skipped for each in ring.entries) for name, ring in rings}
    since = {name: ring.entries[0].time for name, ring in rings if ring.entries}
    return {"entries": shown, "total": len(found), "skipped": skipped, "since": since}


async def nearest(broker: Broker, app: AppState, names: Sequence[str]) -> dict[str, Any]:
    """For each name that is not occupied, the occupied one that shares most of its runs of three letters."""
    wanted = {name: _trigrams(name) for name in names}
    best = dict.fromkeys(names, (_LEAST_LIKENESS, ""))
    cursor, compared = None, 0
    while compared < _NAMES_COMPARED:
        page, cursor = await ask(partial(broker.occupied, app, "", cursor))
        async for some in pieces(app, list(page), 50):
            for other, theirs in zip(some, map(_trigrams, some), strict=True):
                for name, ours in wanted.items():
                    likeness = len(ours & theirs) / len(ours | theirs) + (other == name)
                    best[name] = max(best[name], (likeness, other))
        compared += max(len(page), 100)
        if cursor is None:
            break
    return {"nearest": {name: other for name, (_, other) in best.items() if other not in ("", name)}}


def _matches(entry: Entry, channel: str, user: str, socket: str) -> bool:
    # A request can be refused before its body has named a channel, and then it may have been for any.
    for_any = not entry.channels and entry.socket_id is None
    return (
        (not channel or for_any or any(channel in name.lower() for name in entry.channels))
        and (not user or user == entry.user_id or USER_CHANNEL + user in entry.channels)
        and (not socket or socket == entry.socket_id)
    )


def _trigrams(name: str) -> set[str]:
    text = f"  {_UNTELLING.sub('', name.lower())} "
    return {text[at : at + 3] for at in range(len(text) - 2)}
