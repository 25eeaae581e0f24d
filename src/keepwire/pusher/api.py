"""Pusher's HTTP API: who signed a request, whether they may make it, and which handler answers."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from msgspec.json import encode

from keepwire.limits.overload import Shed
from keepwire.net.http import HttpError, Request, response, response_head
from keepwire.net.http_link import Answer
from keepwire.protocol.names import Invalid
from keepwire.protocol.signing import SignatureError, check_request, parse_query
from keepwire.pusher import history, mistakes, publishing, queries
from keepwire.pusher.call import Call, Json
from keepwire.pusher.gateway import Gateway, refusal_error
from keepwire.pusher.steps import Refused, run
from keepwire.tenants.policy import Action


class _Route(NamedTuple):
    handler: Callable[[Call], Awaitable[Json | list[bytes]]]  # A list is JSON text, in pieces.
    action: Action = Action.READ  # What the app must be allowed to do.
    rate: str = "read"  # Which of its rates the request counts against.
    work: Shed = Shed.READS  # From which level of overload it is refused.
    status: int = 200


_PUBLISH = Action.PUBLISH, "publish", Shed.PUBLISHES
_REMOVAL = Action.READ, "publish", Shed.PUBLISHES  # A quota that is spent does not stop these.
# By method and the path under /apps/{id}. A star stands for the subject, and a second for its item.
_ROUTES = {
    ("POST", "events"): _Route(publishing.events, *_PUBLISH),
    ("POST", "batch_events"): _Route(publishing.batch_events, *_PUBLISH),
    ("POST", "channels/*/events"): _Route(publishing.channel_event, *_PUBLISH, status=202),
    ("POST", "users/*/terminate_connections"): _Route(publishing.terminate, *_REMOVAL),
    ("GET", "channels"): _Route(queries.channels),
    ("GET", "channels/*"): _Route(queries.channel),
    ("GET", "channels/*/stats"): _Route(queries.channel),
    ("GET", "channels/*/users"): _Route(queries.users),
    ("GET", "channels/*/history"): _Route(history.read),
    ("DELETE", "channels/*/history"): _Route(history.delete_all, *_REMOVAL),
    ("DELETE", "channels/*/history/*"): _Route(history.delete_one, *_REMOVAL),
    ("POST", "channels/*/users/*"): _Route(publishing.update_member, *_PUBLISH),
    ("GET", "connections"): _Route(queries.connections),
    ("GET", "stats"): _Route(queries.stats),
}
_EMPTY = response(b"{}")
_ONE_STEP = 256 * 1024  # Checking a larger body's signature is enough for one step.


def route(
    gateway: Gateway, request: Request, path: str, query: str, respond: Callable[[Answer], None]
) -> None:
    run(_answer(authenticate(gateway, request, path, query, request.body)), respond)


async def _answer(call: Call) -> Answer:
    gateway, request, app = call.gateway, call.request, call.app
    try:
        if (route := _ROUTES.get((request.head.method, call.route))) is None:
            return _no_route(request.head.method, call.route)
        app.monitor.counters.api_requests += 1
        gateway.check_load(app, route.work)
        if len(request.body) > _ONE_STEP or not gateway.hub.scheduler.may_go_on(app.share):
            await gateway.wait_for_turn(app)
        if refusal := app.policy.refusal(route.action, time.time()):
            return refusal_error(refusal)
        if app.policy.has_rates:
            await gateway.check_rates(app, route.rate, request)
        result = await route.handler(call)
    except Invalid as error:
        return HttpError(400, "bad_request", str(error))
    except Refused as refused:
        return refusal_error(refused.refusal)
    except HttpError as error:
        return error
    if isinstance(result, list):
        return [response_head(sum(map(len, result))), *result]
    return response(encode(result), route.status) if result or route.status != 200 else _EMPTY


def authenticate(gateway: Gateway, request: Request, path: str, query: str, body: bytes | None) -> Call:
    """Raises HttpError unless the request is signed. `body` is None while it is still on its way."""
    app_id, signed_path, route, subject, item = _parse_path(path)
    if app_id is None:  # The Python SDK leaves the app out when it terminates a user.
        policy = gateway.directory.by_key.get(dict(parse_query(query)).get("auth_key", ""))
    else:
        policy = gateway.directory.by_id.get(app_id)
    if policy is None:
        raise HttpError(404, "unknown_app", mistakes.about_app_id(gateway.directory, app_id))
    app, now = gateway.hub.apps.of(policy), time.time()
    request.owner = app.monitor
    method, key, secrets = request.head.method, policy.settings.key, policy.secrets(now)
    try:
        params = check_request(method, signed_path, query, body, key, secrets, now)
    except SignatureError as error:
        for other in _other_spellings(gateway.settings.path_prefix, path):
            with suppress(SignatureError):
                params = check_request(method, other, query, body, key, secrets, now)
                break
        else:
            raise HttpError(401, error.cause, str(error)) from None
    request.connection.claim(app.share)
    return Call(gateway, app, request, route, subject, item, params)


def _other_spellings(prefix: str, path: str) -> set[str]:
    """Some back ends sign the path with the prefix, or while it is still percent-encoded."""
    return {path, prefix + path, prefix + unquote(path)} - {unquote(path)}


@lru_cache(maxsize=256)
def _parse_path(path: str) -> tuple[str | None, str, str, str, str]:
    """The app's id, the path as it is signed, the route, its subject and its item."""
    parts, app_id = path.rstrip("/").split("/")[1:], None
    if parts[0] == "apps":
        app_id, parts = unquote("".join(parts[1:2])), parts[2:]
    subject, item, *_ = *map(unquote, parts[1::2]), "", ""
    return (
        app_id,
        unquote(path),
        "/".join("*" if at % 2 else each for at, each in enumerate(parts)),
        subject,
        item,
    )


def _no_route(method: str, route: str) -> HttpError:
    if allowed := [other for other, path in _ROUTES if path == route]:
        return HttpError(
            405, "wrong_method", f"expected {' or '.join(allowed)}", None, {"Allow": ", ".join(allowed)}
        )
    return HttpError(404, "not_found", f"an app has no {method} /{route[:200]}")
