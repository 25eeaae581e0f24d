"""Reads what the operations of app.lua return."""

from typing import Any

from msgspec import json

from keepwire.broker.redis.messages import numbered_payload
from keepwire.hub.broker import Cached, Joined, Listing, Occupancy, Page, Stored, Window
from keepwire.protocol import outbound
from keepwire.protocol.inbound import Member

Json = dict[str, Any]


def joined(answer: Any, user_id: str) -> Joined:
    history, info, count, (entries, more), missed, youngest = answer
    return Joined(
        member=Member(user_id, info) if user_id else None,
        window=_window(history) if history else None,
        youngest=youngest,
        cached=[each for each in map(cached, reversed(entries)) if each],
        more_cached=bool(more),
        report_miss=bool(missed),
        count=count if count >= 0 else None,
    )


def listing(answer: Any) -> Listing:
    cursor, rows = answer
    return Listing(
        {name.decode(): Occupancy(*counts) for name, *counts in rows}, None if cursor == b"0" else cursor
    )


def cached(last: Any) -> Cached | None:
    if not last:
        return None
    message = json.decode(last[0])
    return Cached(message["event"], message["data"], last[1] / 1000)


def page(answer: Any, channel: str) -> Page:
    """A deleted event has no payload."""
    window, mark = _window(answer[0]), outbound.event(outbound.DELETED, channel, "{}")
    events = [
        Stored(seq, at / 1000, sender.decode() or None, numbered_payload(payload or mark, window.epoch, seq))
        for seq, at, sender, payload in answer[1]
    ]
    return Page(window, events)


def cluster_figures(own_name: str, own: Json, answer: Any) -> Json:
    reports, counts = answer
    for name, figures in zip(reports[::2], reports[1::2], strict=True):
        if name.decode() != own_name:
            _add(own, json.decode(figures))
    distinct = distinct_figures(counts)
    return own | distinct | {"occupancy": own["occupancy"] | distinct["occupancy"]}


def distinct_figures(counts: list[int]) -> Json:
    """Two nodes may have the same user or channel, so only Redis can count them."""
    users, channels, members, presence_channels, history = counts
    occupancy = {"channels": channels, "presence_channels": presence_channels, "presence_members": members}
    return {"users": users, "history_bytes": history, "occupancy": occupancy}


def _window(answer: Any) -> Window:
    epoch, first, head = answer
    return Window(epoch.decode(), first, head)


def _add(total: Json, other: Json) -> None:
    for name, value in other.items():
        if isinstance(value, dict):
            _add(total.setdefault(name, {}), value)
        elif isinstance(value, int):
            total[name] = total.get(name, 0) + value
