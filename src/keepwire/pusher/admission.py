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
from keepwire.pusher import mistakes
from keepwire.pusher.gateway import Gateway, Phase, refusal_error
from keepwire.pusher.steps import result_of
from keepwire.tenants.policy import Action


class Rejection(HttpError):
    """Its status is a close code."""


def find_app(gateway: Gateway, request: Request, key: str, query: str = "") -> AppState:
    """Raises Rejection."""
    policy = gateway.directory.by_key.get(key := unquote(key))
    if policy is None:
        raise Rejection(4001, "unknown_app", mistakes.about_key(gateway.directory, key))
    app = gateway.hub.apps.of(policy)
    request.owner = app.monitor
    # Pusher's versions differ in nothing that a server must know, and many clients name none.
    if "protocol=2" in query and dict(parse_query(query)).get("protocol") == "2":
        raise Rejection(4007, "bad_protocol", "protocol 2 is Sockudo's own; this server speaks Pusher's, 7")
    if origins := policy.settings.allowed_origins:
        # A browser names no origin in a GET to the page's own.
        origin = request.head.text(b"origin") or "/".join(request.head.text(b"referer").split("/")[:3])
        if not origin_allowed(origins, origin):
            raise Rejection(4009, "origin", f"the origin {origin[:200]!r} is not in allowed_origins")
    return app


async def admit(gateway: Gateway, request: Request, app: AppState) -> None:
    """Raises Rejection or HttpError. Open the session at once, before another client takes its place."""
    if not admit_at_once(gateway, request, app):
        await admit_later(gateway, request, app)


def admit_at_once(gateway: Gateway, request: Request, app: AppState) -> bool:
    """The start of `admit`. False if the answer may have to wait, and `admit_later` must follow."""
    if not request.connection.claim(app.share):
        raise HttpError(
            503, "descriptor_limit", "this account has all of the connections that the server can give it", 15
        )
    if (
        app.policy.has_connection_quota
        or app.policy.has_rates
        or not gateway.hub.scheduler.may_go_on(app.share)
    ):
        return False
    _check_room(gateway, app)
    return True


async def admit_later(gateway: Gateway, request: Request, app: AppState) -> None:
    broker = gateway.hub.broker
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
