"""A connection on the public port until it becomes a WebSocket: routes its requests."""

from keepwire.hub.space import Space
from keepwire.logs import log
from keepwire.net.http import Head, HttpError, response
from keepwire.net.http_connection import HttpConnection
from keepwire.pusher import api, handshake
from keepwire.pusher.gateway import Gateway

_OK = response(b"OK\n", content_type="text/plain")
_NOT_READY = response(b"not ready\n", 503, "text/plain")
_API_PATHS = ("/apps/", "/users/")


class Visitor(HttpConnection):
    __slots__ = ("gateway", "space")

    def __init__(self, gateway: Gateway, connection_id: int, fd: int, address: str) -> None:
        super().__init__(gateway.reactor, connection_id, fd, address)
        self.gateway = gateway
        self.space: Space | None = None  # Whose request is being handled, once that is known.

    def client_address(self) -> str:
        head = self.handling
        return self.gateway.proxies.client_address(self.address, head) if head else self.address

    def body_limit(self, head: Head, target: str) -> int:
        """Only a request with a good signature may make us buffer much."""
        path, query = self._split(target)
        if not path.startswith(_API_PATHS):
            return 1024
        app = api.Call(self, head, path, query, None).space.policy.settings
        return app.max_batch * (6 * app.max_event_size + 2048) + 32 * 1024  # JSON writes a byte as \u0000.

    def on_request(self, head: Head, target: str, body: bytes) -> None:
        path, query = self._split(target)
        if path.startswith(_API_PATHS):
            api.Call(self, head, path, query, body).start()
        elif b"upgrade" in head.headers and head.headers[b"upgrade"].lower() == b"websocket":
            handshake.Handshake(self, head, path, query).start()
        elif path.startswith("/app/"):
            message = (
                "expected a WebSocket handshake; a proxy must pass on the Upgrade and Connection headers"
            )
            raise HttpError(426, "not_websocket", message, headers={"Upgrade": "websocket"})
        elif head.method in ("GET", "HEAD") and (page := self._page(path)):
            self.answer(page)
        else:
            raise HttpError(404, "not_found", f"there is no {head.method} {path[:200]}")

    def on_refusal(self, error: HttpError) -> None:
        if self.space:
            self.space.count_refusal(error.cause, str(error))
        else:
            self.gateway.refusals[error.cause] += 1
            if self.gateway.settings.verbose:
                log.info("error", address=self.client_address(), detail=str(error))
        self.space = None

    def _split(self, target: str) -> tuple[str, str]:
        """The prefix is optional, so that it makes no difference whether a proxy strips it."""
        self.space = None
        path, _, query = target.partition("?")
        prefix = self.gateway.settings.path_prefix
        if prefix and path.startswith(f"{prefix}/") and (prefix != "/app" or path.count("/") != 2):
            path = path[len(prefix) :]
        return path, query

    def _page(self, path: str) -> bytes | None:
        if path in ("/", "/up"):
            return _OK
        if path == "/ready":
            return _OK if self.gateway.ready else _NOT_READY
        if path == "/keepwire.js" and self.gateway.add_on:
            headers = {"Access-Control-Allow-Origin": "*", "Cache-Control": "max-age=300"}
            return response(self.gateway.add_on, 200, "text/javascript; charset=utf-8", headers)
        return None
