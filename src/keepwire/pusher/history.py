"""The API's routes for a channel's history."""

from functools import partial

from keepwire.hub.broker import Stored, Window
from keepwire.net.http import HttpError
from keepwire.protocol import names, outbound
from keepwire.protocol.names import Invalid
from keepwire.pusher.call import Call, Json
from keepwire.pusher.steps import result_of

MAX_PAGE = 100
_MAX_PAGE_SIZE = 1024 * 1024
_MAX_SEQ = 2**53
_BACKWARD_STEP = 10  # Brokers read forwards. This many events of the usual largest size fit a page.


async def read(call: Call) -> Json:
    _check_kept(call)
    after = _number("after", call.param("after") or "0", 0, _MAX_SEQ)
    limit = _number("limit", call.param("limit") or str(MAX_PAGE), 1, MAX_PAGE)
    if before := call.param("before"):
        window, events = await _backwards(call, after, _number("before", before, 1, _MAX_SEQ), limit)
        more = bool(events) and events[-1].seq > max(after + 1, window.first)
    else:
        window, events = await _forwards(call, after, limit)
        more = bool(events) and events[-1].seq < window.head
    return {**window._asdict(), "events": list(map(_shown, events)), "next": events[-1].seq if more else None}


async def delete_all(call: Call) -> Json:
    """Also where history has been turned off, since its events may still be stored."""
    names.check_channel(call.subject)
    await result_of(partial(call.gateway.hub.broker.delete_history, call.app, call.subject, None))
    return {}


async def delete_one(call: Call) -> Json:
    _check_kept(call)
    seq = _number("the event's number", call.item, 1, _MAX_SEQ)
    window, _ = await _forwards(call, _MAX_SEQ, 1)
    if call.param("epoch") not in ("", window.epoch):
        raise HttpError(409, "wrong_epoch", f"the channel's epoch is now {window.epoch}; nothing was deleted")
    if seq > window.head:
        raise HttpError(404, "not_found", f"the channel's last event has the number {window.head}")
    await result_of(partial(call.gateway.hub.broker.delete_history, call.app, call.subject, seq))
    return {}


async def _forwards(call: Call, after: int, limit: int) -> tuple[Window, list[Stored]]:
    read_page = partial(call.gateway.hub.broker.history, call.app, call.subject, fresh=True)
    events: list[Stored] = []
    while True:
        window, page = await result_of(partial(read_page, after, limit - len(events)))
        if page and page[0].seq < window.first and not events:  # Still stored, but past the channel's bounds.
            after = window.first - 1
            continue
        events += page
        if not page or events[-1].seq >= window.head or len(events) >= limit or _is_full(events):
            return window, events
        after = events[-1].seq
        await call.pause()


async def _backwards(call: Call, after: int, before: int, limit: int) -> tuple[Window, list[Stored]]:
    """Newest first."""
    window, events = await _forwards(call, _MAX_SEQ, 1)
    before, step = min(before, window.head + 1), _BACKWARD_STEP
    while (count := min(step, limit - len(events), before - max(after + 1, window.first))) > 0:
        now, page = await _forwards(call, before - count - 1, count)
        page = [each for each in page if each.seq < before]
        if not page or now.epoch != window.epoch:
            break
        if page[-1].seq < before - 1:  # They did not fit.
            step = 1
            continue
        events += reversed(page)
        before = page[0].seq
        if _is_full(events):
            break
        await call.pause()
    return window, events


def _is_full(events: list[Stored]) -> bool:
    return sum(len(each.payload) for each in events) >= _MAX_PAGE_SIZE


def _check_kept(call: Call) -> None:
    names.check_channel(call.subject)
    if not call.app.policy.rule(call.subject).history:
        raise Invalid("this channel keeps no history")


def _number(name: str, text: str, least: int, most: int) -> int:
    if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
        raise Invalid(f"{name} must be a whole number from {least} to {most}")
    return int(text)


def _shown(event: Stored) -> Json:
    fields = outbound.fields_of(event.payload)
    return {"seq": event.seq, "name": fields.event, "data": fields.data, "time_ms": int(event.time * 1000)}
