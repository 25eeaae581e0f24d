"""The API's writes. Everything in a request is checked before any of it is published."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from keepwire.hub.broker import Event, Occupancy
from keepwire.net.http import HttpError
from keepwire.protocol import inbound, names
from keepwire.protocol.inbound import Publish
from keepwire.protocol.names import Invalid
from keepwire.settings.tenancy import App

if TYPE_CHECKING:
    from keepwire.pusher.api import Call

MAX_CHANNELS = 100
_MAX_KEY = 255


def events(call: "Call") -> None:
    request = inbound.decode(inbound.PUBLISH, call.body, "the body") if call.body else _from_query(call)
    to_send = checked(call.space.policy.settings, request)
    if not request.info:
        _publish(call, to_send, call.answer)
        return

    def answer(found: list[dict[str, int]]) -> None:
        call.answer({"channels": {event.channel: each for event, each in zip(to_send, found, strict=True)}})

    _publish(call, to_send, partial(_describe, call, [(e.channel, request.info) for e in to_send], answer))


def batch_events(call: "Call") -> None:
    app, batch = call.space.policy.settings, inbound.decode(inbound.BATCH, call.body, "the body").batch
    if len(batch) > app.max_batch:
        raise Invalid(f"a batch may have {app.max_batch} events, and this has {len(batch)}")
    if any(request.channels is not None for request in batch):
        raise Invalid('each event of a batch has one "channel", not "channels"')
    to_send = [event for request in batch for event in checked(app, request)]
    if any(request.info for request in batch):
        wanted = [(request.channel or "", request.info or "") for request in batch]
        _publish(call, to_send, partial(_describe, call, wanted, lambda found: call.answer({"batch": found})))
    else:
        _publish(call, to_send, call.answer)


def channel_event(call: "Call") -> None:
    """The oldest form: the body is the event's data."""
    try:
        request = Publish(call.param("name"), call.body.decode(), call.subject, None, call.param("socket_id"))
    except UnicodeDecodeError:
        raise Invalid("the body is not UTF-8") from None
    _publish(call, checked(call.space.policy.settings, request), lambda _: call.answer({}, 202))


def terminate(call: "Call") -> None:
    call.gateway.hub.broker.terminate(call.space, call.subject, call.then(call.answer))


def checked(app: App, request: Publish) -> list[Event]:
    names.check_event(request.name)
    data, limit = request.data, app.max_event_size
    if len(data) > limit // 4 and (size := len(data.encode())) > limit:
        raise HttpError(
            413, "event_too_large", f"the event's data has {size} bytes; max_event_size is {limit}"
        )
    if request.socket_id:
        names.check_socket_id(request.socket_id)
    channels = request.channels or ([] if request.channel is None else [request.channel])
    if not 0 < len(channels) <= MAX_CHANNELS:
        raise Invalid(f'expected "channel", or "channels" with 1 to {MAX_CHANNELS} names')
    to_send = []
    for channel in dict.fromkeys(channels) if len(channels) > 1 else channels:
        names.check_channel(channel)
        to_send.append(Event(channel, request.name, data, request.socket_id or None))
    return to_send


def _from_query(call: "Call") -> Publish:
    channels = [value for name, value in call.params if name in ("channels[]", "channel")]
    if not channels:
        raise Invalid('expected a JSON body with "name", "channels" and "data"')
    return Publish(
        call.param("name"), call.param("data"), None, channels, call.param("socket_id"), call.param("info")
    )


def _publish(call: "Call", to_send: list[Event], answer: Callable[[None], None]) -> None:
    key = None
    if b"idempotency-key" in call.head.headers and len(key := call.head.text(b"idempotency-key")) > _MAX_KEY:
        raise Invalid(f"an Idempotency-Key may have {_MAX_KEY} characters")
    if call.space.policy.blocks:
        answer = partial(_hold, call, to_send, answer)
    call.gateway.hub.broker.publish(call.space, to_send, key, call.then(answer))


def _hold(call: "Call", sent: list[Event], answer: Callable[[None], None], _: None) -> None:
    channels = (call.space.channels.get(event.channel) for event in sent)
    if blocking := [channel for channel in channels if channel and channel.rule.when_slow == "block"]:
        call.gateway.holds.add(blocking, partial(answer, None))
    else:
        answer(None)


def _describe(
    call: "Call", wanted: list[tuple[str, str]], answer: Callable[[list[Any]], None], _: None
) -> None:
    """An attribute that does not apply is left out: the event has gone, so this is no time for an error."""

    def describe(found: list[Occupancy]) -> None:
        answer([attributes(name, info, each) for (name, info), each in zip(wanted, found, strict=True)])

    call.gateway.hub.broker.occupancy(call.space, [name for name, _ in wanted], call.then(describe))


def attributes(channel: str, info: str, occupancy: Occupancy) -> dict[str, Any]:
    wanted, result = info.replace(" ", "").split(","), {}
    if "user_count" in wanted and names.kind_of(channel).presence:
        result["user_count"] = occupancy.users
    if "subscription_count" in wanted:
        result["subscription_count"] = occupancy.subscriptions
    return result
