"""Decides whether a client may connect, whatever its transport.

How it is refused decides what the client does next. A lasting cause gets one of Pusher's 40xx close
codes, which stops the client for good. A passing one gets an HTTP error, which pusher-js retries after
15 to 60 s.
"""

import time
from functools import partial
from urllib.parse import unquote

from keepwire.hub.state import NO_MEMORY, AppState
from keepwire.limits.overload import Shed
from keepwire.net.http import HttpError, Request
from keepwire.protocol.patterns import origin_allowed
from keepwire.protocol.signing import parse_query
from keepwire.pusher.gateway import Gateway, Phase, refusal_error
from keepwire.pusher.steps import result_of
from keepwire.tenants.policy import Action


class Rejection(HttpError):
    """Its status is a close code."""


async def admit(gateway: Gateway, request: Request, path: str, query: str) -> AppState:
    """Raises Rejection or HttpError. Open the session at once, before another client takes its place."""
    app, broker = _find_app(gateway, request, path, query), gateway.hub.broker
    if not request.connection.claim(app.share):
        raise HttpError(
            503, "descriptor_limit", "this account has all of the connections that the server can give it", 15
        )
    if not gateway.hub.scheduler.may_go_on(app.share):
        await gateway.wait_for_turn(app)
    if reserved := app.policy.has_connection_quota:
        await result_of(partial(broker.reserve_connection, app))
    try:
        _check_room(gateway, app)
        if app.policy.has_rates:
            await gateway.check_rates(app, "connect", request)
            _check_room(gateway, app)  # Others may have come in meanwhile.
    finally:
        if reserved:
            broker.release_connection(app)
    return app


def _find_app(gateway: Gateway, request: Request, path: str, query: str) -> AppState:
    if not path.startswith("/app/"):
        raise Rejection(4005, "not_found", "expected the path /app/KEY; is path_prefix set?")
    policy = gateway.directory.by_key.get(unquote(path[len("/app/") :].removesuffix("/")))
    if policy is None:
        raise Rejection(4001, "unknown_app", "no app has this key")
    app = gateway.hub.apps.of(policy)
    request.owner = app.monitor
    protocol = dict(parse_query(query)).get("protocol")
    if not protocol:
        raise Rejection(4008, "bad_protocol", "the query has no protocol version")
    if protocol not in ("5", "6", "7"):
        raise Rejection(4007, "bad_protocol", "the protocol version must be 5, 6 or 7")
    origins = policy.settings.allowed_origins
    if origins and not origin_allowed(origins, origin := request.head.text(b"origin")):
        raise Rejection(4009, "origin", f"the origin {origin[:200]!r} is not in allowed_origins")
    return app


def _check_room(gateway: Gateway, app: AppState) -> None:
    if refusal := app.policy.refusal(Action.CONNECT, time.time()):
        if refusal.retry_after is None:
            raise Rejection(4003, refusal.cause, refusal.message)
        raise refusal_error(refusal, 429 if refusal.status == 429 else 503)
    if gateway.phase is Phase.CLOSING:  # Not 4200, at which it would come straight back.
        raise Rejection(4100, "stopping", "the server is stopping")
    if not app.may_grow:
        raise refusal_error(NO_MEMORY)
    gateway.check_load(app, Shed.CONNECTS)
