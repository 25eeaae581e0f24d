"""Routes the public port's requests: to the API, into a session, or to a fixed page."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.resources import files

from keepwire.logs import log
from keepwire.net.http import HttpError, Request, response
from keepwire.net.http_link import Answer
from keepwire.net.websocket import Handshake
from keepwire.protocol import outbound
from keepwire.pusher import api
from keepwire.pusher.admission import Rejection, admit
from keepwire.pusher.gateway import Gateway
from keepwire.pusher.session import Session
from keepwire.pusher.steps import run

_OK = response(b"OK\n", content_type="text/plain")
_NOT_READY = response(b"not ready\n", 503, "text/plain")
_API_PATHS = ("/apps/", "/users/")
_SUBPROTOCOL = re.compile(rb"(?:^|,)\s*(pusher-channels-protocol-[567])\s*(?:,|$)")


class PublicRouter:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._prefix = gateway, gateway.settings.path_prefix
        self.refusals: Counter[str] = Counter()  # Those that belong to no app.
        self.add_on: bytes | None = None
        with suppress(OSError):  # A checkout has none until `make web`.
            self.add_on = files("keepwire").joinpath("static/keepwire.js").read_bytes()

    def body_limit(self, request: Request) -> int:
        """Only a request with a good signature may make us buffer much."""
        path, _, query = request.target.partition("?")
        if not (path := self._without_prefix(path)).startswith(_API_PATHS):
            return 1024
        app = api.authenticate(self._gateway, request, path, query, None).app.policy.settings
        return app.max_batch * (6 * app.max_event_size + 2048) + 32 * 1024  # JSON writes a byte as \u0000.

    def route(self, request: Request, respond: Callable[[Answer], None]) -> None:
        path, _, query = request.target.partition("?")
        if self._prefix:
            path = self._without_prefix(path)
        head = request.head
        if path.startswith(_API_PATHS):
            api.route(self._gateway, request, path, query, respond)
        elif b"upgrade" in head.headers and head.headers[b"upgrade"].lower() == b"websocket":
            run(self._open_websocket(request, path, query), respond)
        elif path.startswith("/app/"):
            message = (
                "expected a WebSocket handshake; a proxy must pass on the Upgrade and Connection headers"
            )
            raise HttpError(426, "not_websocket", message, headers={"Upgrade": "websocket"})
        elif head.method in ("GET", "HEAD") and (page := self._page(path)):
            respond(page)
        else:
            raise HttpError(404, "not_found", f"there is no {head.method} {path[:200]}")

    def count_refusal(self, error: HttpError, request: Request | None, peer: str) -> None:
        if request and request.owner:
            request.owner.count_refusal(error.cause, str(error))
            return
        self.refusals[error.cause] += 1
        if self._gateway.settings.verbose:
            address = self._gateway.proxies.client_address(request) if request else peer
            log.info("error", address=address, detail=str(error))

    async def _open_websocket(self, request: Request, path: str, query: str) -> Answer:
        gateway, offered = self._gateway, request.head.headers.get(b"sec-websocket-protocol")
        chosen = _SUBPROTOCOL.search(offered) if offered else None
        try:
            handshake = Handshake(request.head, chosen[1] if chosen else None)
            app = await admit(gateway, request, path, query)
        except Rejection as rejection:
            self.count_refusal(rejection, request, request.peer)
            code, reason = rejection.status, str(rejection)
            return handshake.reject(code, reason, outbound.error(code, reason))
        except HttpError as error:
            return error
        return handshake.accept(gateway.proxies.client_address(request), partial(Session.open, gateway, app))

    def _without_prefix(self, path: str) -> str:
        """The prefix is optional, so that it makes no difference whether a proxy strips it."""
        prefix = self._prefix
        if prefix and path.startswith(f"{prefix}/") and (prefix != "/app" or path.count("/") != 2):
            path = path[len(prefix) :]
        return path

    def _page(self, path: str) -> bytes | None:
        if path in ("/", "/up"):
            return _OK
        if path == "/ready":
            return _OK if self._gateway.ready else _NOT_READY
        if path == "/keepwire.js" and self.add_on:
            headers = {"Access-Control-Allow-Origin": "*", "Cache-Control": "max-age=300"}
            return response(self.add_on, 200, "text/javascript; charset=utf-8", headers)
        return None
