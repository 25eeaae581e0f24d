"""Routes the public port's requests: to the API, into a session, or to a fixed page."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.resources import files
from urllib.parse import unquote

from keepwire.hub.state import AppState
from keepwire.logs import log
from keepwire.net.http import HttpError, Request, response
from keepwire.net.http_link import Answer
from keepwire.net.passage import Passage
from keepwire.net.stream import StreamTable
from keepwire.net.websocket import Handshake
from keepwire.protocol import outbound
from keepwire.pusher import api, fallback, mistakes
from keepwire.pusher.admission import Rejection, admit_at_once, admit_later, find_app
from keepwire.pusher.event_stream import open_event_stream
from keepwire.pusher.fallback import Fallback
from keepwire.pusher.gateway import Gateway
from keepwire.pusher.session import Session
from keepwire.pusher.steps import run
from keepwire.pusher.usual import UsualPublishes

_OK = response(b"OK\n", content_type="text/plain")
_NOT_READY = response(b"not ready\n", 503, "text/plain")
# For a balancer's probe, and for a browser's question before a fallback's request.
_OPTIONS = response(
    b"",
    content_type="text/plain",
    headers={
        "Access-Control-Allow-Origin": "*",
        "Access-Control-Allow-Headers": "Content-Type, Last-Event-ID, Cache-Control",
        "Access-Control-Max-Age": 7200,
    },
)
_EVENT_STREAM = re.compile(r"/app/([^/]*)/sse/?")
_API_PATHS = ("/apps/", "/users/")
_SUBPROTOCOL = re.compile(rb"(?:^|,)\s*(pusher-channels-protocol-[567])\s*(?:,|$)")


class PublicRouter:
    def __init__(self, gateway: Gateway, streams: StreamTable, passage: Passage) -> None:
        self._fallback = Fallback(gateway, streams, passage)
        self.take_usual = UsualPublishes(gateway).take
        self._gateway, self._prefix = gateway, gateway.settings.path_prefix
        self.refusals: Counter[str] = Counter()  # Those that belong to no app.
        self.add_on: bytes | None = None
        with suppress(OSError):  # A checkout has none until `make web`.
            self.add_on = files("keepwire").joinpath("static/keepwire.js").read_bytes()

    def body_limit(self, request: Request) -> int:
        """Only a request with a good signature may make us buffer much."""
        path, _, query = request.target.partition("?")
        if not (path := self._without_prefix(path)).startswith(_API_PATHS):
            return 2 * self._gateway.settings.max_message_size + 1024 if path.endswith("/xhr_send") else 1024
        app = api.authenticate(self._gateway, request, path, query, None).app.policy.settings
        return app.max_batch * (6 * app.max_event_size + 2048) + 32 * 1024  # JSON writes a byte as \u0000.

    def route(self, request: Request, respond: Callable[[Answer], None]) -> None:
        path, _, query = request.target.partition("?")
        if self._prefix:
            path = self._without_prefix(path)
        head = request.head
        if head.method == "OPTIONS":
            respond(_OPTIONS)
        elif b"upgrade" in head.headers and head.headers[b"upgrade"].lower() == b"websocket":
            self._open_websocket(request, path, query, respond)
        elif path.startswith(_API_PATHS):
            api.route(self._gateway, request, path, query, respond)
        elif head.method == "POST" and (found := fallback.PATH.fullmatch(path)):
            run(self._fallback.answer(self, request, found, query), respond)
        elif head.method == "GET" and (found := _EVENT_STREAM.fullmatch(path)):
            run(open_event_stream(self._gateway, request, found[1], query), respond)
        elif head.method in ("GET", "HEAD") and (page := self._page(path)):
            respond(page)
        else:
            raise self._not_found(head.method, path)

    def count_refusal(self, error: HttpError, request: Request | None, peer: str) -> None:
        if request and request.owner:
            self._gateway.count_refusal(error, request)
            return
        self.refusals[error.cause] += 1
        if self._gateway.settings.verbose:
            address = self._gateway.proxies.client_address(request) if request else peer
            log.info("error", address=address, detail=str(error))

    def _open_websocket(
        self, request: Request, path: str, query: str, respond: Callable[[Answer], None]
    ) -> None:
        gateway, offered = self._gateway, request.head.headers.get(b"sec-websocket-protocol")
        chosen = _SUBPROTOCOL.search(offered) if offered else None
        handshake = Handshake(request.head, chosen[1] if chosen else None)
        try:
            if not path.startswith("/app/"):
                hint = mistakes.about_path(path, self._prefix)
                raise Rejection(4005, "not_found", f"expected the path /app/KEY{hint}")
            app = find_app(gateway, request, path.removeprefix("/app/").removesuffix("/"), query)
            is_admitted = admit_at_once(gateway, request, app)
        except Rejection as rejection:
            respond(self._reject(handshake, request, rejection))
            return
        if is_admitted:
            respond(self._accept(handshake, request, app))
        else:
            run(self._accept_later(handshake, request, app), respond)

    async def _accept_later(self, handshake: Handshake, request: Request, app: AppState) -> Answer:
        try:
            await admit_later(self._gateway, request, app)
        except Rejection as rejection:
            return self._reject(handshake, request, rejection)
        except HttpError as error:
            return error
        return self._accept(handshake, request, app)

    def _accept(self, handshake: Handshake, request: Request, app: AppState) -> Answer:
        address, opened = (
            self._gateway.proxies.client_address(request),
            partial(Session.open, self._gateway, app),
        )
        return handshake.accept(address, opened, may_compress=app.policy.settings.compression)

    def _reject(self, handshake: Handshake, request: Request, rejection: Rejection) -> Answer:
        self.count_refusal(rejection, request, request.peer)
        code, reason = rejection.status, str(rejection)
        return handshake.reject(code, reason, outbound.error(code, reason))

    def _not_found(self, method: str, path: str) -> HttpError:
        if path.startswith("/app/") and method != "POST":
            message = (
                "expected a WebSocket handshake; a proxy must pass on the Upgrade and Connection headers"
            )
            return HttpError(426, "not_websocket", message, headers={"Upgrade": "websocket"})
        hint = "; the API is under /apps/ID" if path.startswith("/app/") else ""
        hint = hint or mistakes.about_path(path, self._prefix)
        return HttpError(404, "not_found", f"there is no {method} {path[:200]}{hint}")

    def _without_prefix(self, path: str) -> str:
        """The prefix is optional, so that it makes no difference whether a proxy strips it."""
        prefix = self._prefix
        if prefix and path.startswith(f"{prefix}/") and (prefix != "/app" or path.count("/") != 2):
            path = path[len(prefix) :]
        return path

    def _page(self, path: str) -> bytes | None:
        """Soketi's and Sockudo's probes are here too, since a 404 would have their pod restarted."""
        if path in ("/", "/up", "/live"):
            return _OK
        is_for_app = path.startswith("/up/") and unquote(path[len("/up/") :]) in self._gateway.directory.by_id
        if path in ("/ready", "/accept-traffic") or is_for_app:
            return _OK if self._gateway.ready else _NOT_READY
        if path == "/keepwire.js" and self.add_on:
            headers = {"Access-Control-Allow-Origin": "*", "Cache-Control": "max-age=300"}
            return response(self.add_on, 200, "text/javascript; charset=utf-8", headers)
        return None
