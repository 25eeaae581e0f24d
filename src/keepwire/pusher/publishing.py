"""The API's writes. Everything in a request is checked before any of it is published."""

from functools import partial

from msgspec import json

from keepwire.hub.broker import Event, Occupancy
from keepwire.net.http import HttpError
from keepwire.protocol import inbound, names
from keepwire.protocol.inbound import Member, Publish
from keepwire.protocol.names import Invalid
from keepwire.protocol.outbound import Position
from keepwire.pusher.call import Call, Json
from keepwire.pusher.steps import result_of
from keepwire.settings.tenancy import App

MAX_CHANNELS = 100
_MAX_KEY = 255
_SMALL_BODY, FEW_EVENTS = 8 * 1024, 10  # Up to these, a request is always one short step.


async def events(call: Call) -> Json:
    body = call.request.body
    request = inbound.decode(inbound.PUBLISH, body, "the body") if body else _from_query(call)
    to_send = checked(call.app.policy.settings, request)
    await _publish(call, to_send, request.idempotency_key)
    if not request.info:
        return {}
    described = await _describe(call, [(event, request.info) for event in to_send])
    return {"channels": {event.channel: each for event, each in zip(to_send, described, strict=True)}}


async def batch_events(call: Call) -> Json:
    app, batch = call.app.policy.settings, inbound.decode(inbound.BATCH, call.request.body, "the body").batch
    if len(batch) > app.max_batch:
        raise Invalid(f"a batch may have {app.max_batch} events, and this has {len(batch)}")
    items = []
    for request in batch:
        items.append(checked(app, request))
        if len(call.request.body) > _SMALL_BODY:
            await call.pause()
    if sum(map(len, items)) > max(MAX_CHANNELS, app.max_batch):
        raise Invalid(f"the events of a batch may have {max(MAX_CHANNELS, app.max_batch)} channels in all")
    if list(filter(None, (_check_key(request.idempotency_key) for request in batch))):
        for request, to_send in zip(batch, items, strict=True):
            await _publish(call, to_send, request.idempotency_key or "")
    else:
        await _publish(call, [event for to_send in items for event in to_send])
    if not any(request.info for request in batch):
        return {}
    wanted = [(to_send[0], request.info or "") for to_send, request in zip(items, batch, strict=True)]
    return {"batch": await _describe(call, wanted)}


async def channel_event(call: Call) -> Json:
    """The oldest form: the body is the event's data."""
    try:
        data = call.request.body.decode()
    except UnicodeDecodeError:
        raise Invalid("the body is not UTF-8") from None
    request = Publish(call.param("name"), data, call.subject, None, call.param("socket_id"))
    await _publish(call, checked(call.app.policy.settings, request))
    return {}


async def terminate(call: Call) -> Json:
    await result_of(partial(call.gateway.hub.broker.terminate, call.app, call.subject))
    return {}


async def update_member(call: Call) -> Json:
    names.check_channel(call.subject)
    member = Member(call.item, inbound.user_info(call.request.body))
    if len(member.info) > (limit := call.app.policy.settings.max_member_size):
        raise HttpError(413, "member_too_large", f"user_info is over max_member_size, {limit} bytes")
    if not await result_of(partial(call.gateway.hub.broker.update_member, call.app, call.subject, member)):
        raise HttpError(404, "not_found", "this channel has no such member")
    return {}


def checked(app: App, request: Publish) -> list[Event]:
    names.check_event(request.name)
    data, limit = request.data, app.max_event_size
    if type(data) is not str:
        data = json.encode(data).decode()
    if len(data) > limit // 4 and (size := len(data.encode())) > limit:
        raise HttpError(
            413, "event_too_large", f"the event's data has {size} bytes; max_event_size is {limit}"
        )
    sender = names.socket_id(request.socket_id) if request.socket_id else None
    channels = request.channels or ([] if request.channel is None else [request.channel])
    if len(channels) == 1:
        names.check_channel(channels[0])
        return [Event(channels[0], request.name, data, sender)]
    if not 0 < len(channels) <= MAX_CHANNELS:
        raise Invalid(f'expected "channel", or "channels" with 1 to {MAX_CHANNELS} names')
    to_send = []
    for channel in dict.fromkeys(channels):
        names.check_channel(channel)
        to_send.append(Event(channel, request.name, data, sender))
    return to_send


def _from_query(call: Call) -> Publish:
    channels = [value for name, value in call.params if name in ("channels[]", "channel")]
    if not channels:
        raise Invalid('expected a JSON body with "name", "channels" and "data"')
    return Publish(
        call.param("name"), call.param("data"), None, channels, call.param("socket_id"), call.param("info")
    )


def _check_key(key: str | None) -> str | None:
    if key and len(key) > _MAX_KEY:
        raise Invalid(f"an Idempotency-Key may have {_MAX_KEY} characters")
    return key or None


async def _publish(call: Call, to_send: list[Event], key: str | None = None) -> None:
    """A `key` from the body comes before a header's."""
    head = call.request.head
    key = _check_key(head.text(b"idempotency-key") or head.text(b"x-idempotency-key") if key is None else key)
    if len(to_send) > FEW_EVENTS and call.app.policy.rules:
        for event in to_send:  # Matching can be costly, and the broker will find it cached.
            call.app.policy.rule(event.channel)
            await call.pause()
    await result_of(partial(call.gateway.hub.publish, call.app, to_send, key))


async def _describe(call: Call, wanted: list[tuple[Event, str]]) -> list[Json]:
    """An attribute that does not apply is left out: the event has gone, so this is no time for an error."""
    channels = [event.channel for event, _ in wanted]
    found = await result_of(partial(call.gateway.hub.broker.occupancy, call.app, channels))
    return [
        attributes(event.channel, info, each, event.position)
        for (event, info), each in zip(wanted, found, strict=True)
    ]


def attributes(channel: str, info: str, occupancy: Occupancy, position: Position | None = None) -> Json:
    wanted, result = info.replace(" ", "").split(","), Json()
    if position and not {"position", "epoch", "seq"}.isdisjoint(wanted):
        result |= position._asdict()
    if "occupied" in wanted:
        result["occupied"] = occupancy.subscriptions > 0
    if "user_count" in wanted and names.kind_of(channel).presence:
        result["user_count"] = occupancy.users
    if "subscription_count" in wanted:
        result["subscription_count"] = occupancy.subscriptions
    return result
