"""`GET /app/KEY/sse`: turns a request into a session, and the subscribes that a client would have sent."""

import time
from functools import partial

from msgspec import json

from keepwire.hub.state import AppState
from keepwire.net import sse
from keepwire.net.http import HttpError, Request
from keepwire.net.http_link import Answer
from keepwire.net.link import Link
from keepwire.protocol import inbound, names, outbound
from keepwire.protocol.names import Invalid
from keepwire.protocol.signing import SignatureError, check_token, parse_query, sign
from keepwire.pusher.admission import Rejection, admit, find_app
from keepwire.pusher.gateway import Gateway
from keepwire.pusher.session import Session

MAX_CHANNELS = 50
_CORS = {"Access-Control-Allow-Origin": "*"}
_STATUS = {4001: 404, 4100: 503}  # Of a `Rejection`. Any other is 403.


async def open_event_stream(gateway: Gateway, request: Request, key: str, query: str) -> Answer:
    pairs = parse_query(query)
    given, channels = dict(pairs), list(dict.fromkeys(value for name, value in pairs if name == "channel"))
    try:
        app = find_app(gateway, request, key)
        _check(app, channels, given)
        positions = _positions(
            request.head.text(b"last-event-id") or given.get("last_event_id", ""), channels
        )
        await admit(gateway, request, app)
    except Invalid as error:
        return HttpError(400, "bad_request", str(error), headers=_CORS)
    except SignatureError as error:
        return HttpError(401, error.cause, str(error), headers=_CORS)
    except HttpError as error:
        status = _STATUS.get(error.status, 403) if isinstance(error, Rejection) else error.status
        if status in (429, 503) and b"text/event-stream" in request.head.headers.get(b"accept", b""):
            if request.owner:
                gateway.count_refusal(error, request)
            return sse.postpone(error.retry_after or 1, outbound.error(4100, str(error)))
        return HttpError(status, error.cause, str(error), error.retry_after, _CORS)
    opened = partial(_open_session, gateway, app, positions.copy(), given.get("rewind"))
    return sse.accept(gateway.proxies.client_address(request), opened, positions)


def _check(app: AppState, channels: list[str], given: dict[str, str]) -> None:
    if not 0 < len(channels) <= MAX_CHANNELS:
        raise Invalid(f"expected ?channel=NAME, 1 to {MAX_CHANNELS} times")
    for name in channels:
        names.check_channel(name)
        if names.kind_of(name).presence or name.startswith(names.USER_CHANNEL):
            raise Invalid(f"{name} needs a client that can say who it is, and an event stream only listens")
    inbound.rewind(given.get("rewind", 0))
    if any(names.kind_of(name).signed for name in channels):
        check_token(given.get("token", ""), app.policy.secrets(time.time()), channels, time.time())


def _positions(last_id: str, channels: list[str]) -> dict[str, str]:
    """One that cannot be read is unrecoverable. A refusal would stop an EventSource for good."""
    found = last_id.rpartition(" ")[2].split(",") if last_id else [""] * len(channels)
    if len(found) != len(channels):
        found = [sse.NOWHERE] * len(channels)
    return {
        name: each if not each or sse.POSITION.fullmatch(each) else sse.NOWHERE
        for name, each in zip(channels, found, strict=True)
    }


def _open_session(
    gateway: Gateway, app: AppState, positions: dict[str, str], rewind: str | None, link: Link
) -> tuple[Session, bytes]:
    session, greeting = Session.open(gateway, app, link)
    settings = app.policy.settings
    for name, position in positions.items():
        epoch, _, seq = position.partition("-")
        data = {
            "channel": name,
            "rewind": rewind,
            "resume": {"epoch": epoch, "seq": int(seq or 0)} if position else None,
        }
        if names.kind_of(name).signed:
            data["auth"] = f"{settings.key}:{sign(settings.secret, f'{session.socket_id}:{name}')}"
        session.expect(json.encode({"event": "pusher:subscribe", "data": data}))
    return session, greeting
