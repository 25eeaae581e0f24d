"""One request to Pusher's HTTP API: who signed it, whether they may, and which handler answers."""

import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote

from msgspec.json import encode

from keepwire.hub.broker import Done
from keepwire.limits.overload import Shed
from keepwire.limits.rate import Verdict
from keepwire.net.http import Head, HttpError, response
from keepwire.protocol.names import Invalid
from keepwire.protocol.signing import SignatureError, check_request, parse_query
from keepwire.pusher import publishing, queries
from keepwire.pusher.gateway import rate_checks, rate_error, refusal_error
from keepwire.tenants.policy import Action, Refusal

if TYPE_CHECKING:
    from keepwire.pusher.visitor import Visitor

T = TypeVar("T")
_EMPTY = response(b"{}")
_READ, _PUBLISH = (Action.READ, "read", Shed.READS), (Action.PUBLISH, "publish", Shed.PUBLISHES)
# By method and the path under /apps/{id}, in which a star stands for the subject: a channel or a user.
_ROUTES: dict[tuple[str, str], tuple[Callable[["Call"], None], tuple[Action, str, Shed]]] = {
    ("POST", "events"): (publishing.events, _PUBLISH),
    ("POST", "batch_events"): (publishing.batch_events, _PUBLISH),
    ("POST", "channels/*/events"): (publishing.channel_event, _PUBLISH),
    ("POST", "users/*/terminate_connections"): (
        publishing.terminate,
        (Action.READ, "publish", Shed.PUBLISHES),
    ),
    ("GET", "channels"): (queries.channels, _READ),
    ("GET", "channels/*"): (queries.channel, _READ),
    ("GET", "channels/*/stats"): (queries.channel, _READ),
    ("GET", "channels/*/users"): (queries.users, _READ),
    ("GET", "channels/*/history"): (queries.history, _READ),
    ("GET", "connections"): (queries.connections, _READ),
    ("GET", "stats"): (queries.stats, _READ),
}


class Call:
    __slots__ = (
        "_handler",
        "_now",
        "_route",
        "body",
        "gateway",
        "head",
        "params",
        "space",
        "subject",
        "visitor",
    )

    def __init__(self, visitor: "Visitor", head: Head, path: str, query: str, body: bytes | None) -> None:
        """Raises HttpError unless the request is signed. `body` is None while it is still on its way."""
        self.visitor, self.head, self.body = visitor, head, body or b""
        self.gateway = gateway = visitor.gateway
        app_id, signed_path, self._route, self.subject = _parse_path(path)
        if app_id is None:  # The Python SDK leaves the app out when it terminates a user.
            policy = gateway.directory.by_key.get(dict(parse_query(query)).get("auth_key", ""))
        else:
            policy = gateway.directory.by_id.get(app_id)
        if policy is None:
            raise HttpError(404, "unknown_app", "there is no such app")
        self.space = visitor.space = gateway.hub.space(policy)
        self._now = now = time.time()
        try:
            self.params = check_request(
                head.method, signed_path, query, body, policy.settings.key, policy.secrets(now), now
            )
        except SignatureError as error:
            raise HttpError(401, error.cause, str(error)) from None

    def start(self) -> None:
        space, route = self.space, self._route
        if (found := _ROUTES.get((self.head.method, route))) is None:
            raise _no_route(self.head.method, route)
        self._handler, (action, rate, work) = found
        space.counters.api_requests += 1
        if refusal := space.policy.refusal(action, self._now):
            raise refusal_error(refusal)
        if self.gateway.overload.level:
            self.gateway.check_load(work)
        if space.policy.has_rates and (checks := rate_checks(space, rate, self.visitor.client_address)):
            self.gateway.limiter.take(checks, self._limited)
        else:
            self._handle()

    def param(self, name: str) -> str:
        return next((value for given, value in self.params if given == name), "")

    def answer(self, result: Any = None, status: int = 200) -> None:
        self.visitor.answer(_EMPTY if result is None else response(encode(result), status))

    def then(self, proceed: Callable[[T], None]) -> Done[T]:
        """A callback for the broker, which answers a refusal itself."""
        return partial(self._unless_refused, proceed)

    def _unless_refused(self, proceed: Callable[[Any], None], result: Any) -> None:
        if type(result) is Refusal:
            self.visitor.refuse(refusal_error(result))
        else:
            proceed(result)

    def _handle(self) -> None:
        try:
            self._handler(self)
        except Invalid as error:
            self.visitor.refuse(HttpError(400, "bad_request", str(error)))
        except HttpError as error:
            self.visitor.refuse(error)

    def _limited(self, verdict: Verdict) -> None:
        if verdict.allowed:
            self._handle()
        else:
            self.visitor.refuse(rate_error(verdict))


@lru_cache(maxsize=256)
def _parse_path(path: str) -> tuple[str | None, str, str, str]:
    """The app's id, the path as it is signed, the route, and its subject."""
    parts, app_id, subject = path.rstrip("/").split("/")[1:], None, ""
    if parts[0] == "apps":
        app_id, parts = unquote("".join(parts[1:2])), parts[2:]
    if len(parts) > 1:
        subject, parts[1] = unquote(parts[1]), "*"
    return app_id, unquote(path), "/".join(parts), subject


def _no_route(method: str, route: str) -> HttpError:
    if allowed := [other for other, path in _ROUTES if path == route]:
        return HttpError(405, "wrong_method", f"expected {allowed[0]}", None, {"Allow": allowed[0]})
    return HttpError(404, "not_found", f"an app has no {method} /{route[:200]}")
