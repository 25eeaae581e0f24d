"""Decides whether a WebSocket may open.

How it is refused decides what the client does next. A lasting cause gets the upgrade and one of
Pusher's 40xx codes, which stops the client for good. A passing one gets an HTTP error, which pusher-js
retries after 15 to 60 s.
"""

import re
import time
from typing import TYPE_CHECKING
from urllib.parse import unquote

from keepwire.hub.space import Space
from keepwire.limits.overload import Shed
from keepwire.limits.rate import Verdict
from keepwire.net import frames
from keepwire.net.http import Head, HttpError
from keepwire.net.websocket import WebSocket
from keepwire.protocol.patterns import origin_allowed
from keepwire.protocol.signing import parse_query
from keepwire.pusher.gateway import Phase, rate_checks, rate_error, refusal_error
from keepwire.pusher.session import Session, farewell
from keepwire.tenants.policy import Action

if TYPE_CHECKING:
    from keepwire.pusher.visitor import Visitor

_KEY = re.compile(rb"[A-Za-z0-9+/]{22}==")
_SUBPROTOCOL = re.compile(rb"(?:^|,)\s*(pusher-channels-protocol-[567])\s*(?:,|$)")


class _Rejection(HttpError):
    """Its status is a close code."""


class Handshake:
    def __init__(self, visitor: "Visitor", head: Head, path: str, query: str) -> None:
        self._visitor = visitor
        self._gateway = visitor.gateway
        self._head = head
        self._path = path
        self._query = query

    def start(self) -> None:
        headers = self._head.headers
        if headers.get(b"sec-websocket-version") != b"13":
            raise HttpError(
                426, "bad_handshake", "expected WebSocket 13", None, {"Sec-WebSocket-Version": 13}
            )
        if self._head.method != "GET" or not _KEY.fullmatch(headers.get(b"sec-websocket-key", b"")):
            raise HttpError(400, "bad_handshake", "expected a GET with a Sec-WebSocket-Key of 16 bytes")
        try:
            self._space = space = self._find_space()
        except _Rejection as rejection:
            self._reject(rejection)
            return
        self._has_seat = space.policy.has_connection_quota
        if self._has_seat:
            self._gateway.hub.broker.claim_seat(space, self._proceed)
        else:
            self._proceed()

    def _proceed(self, verdict: Verdict | None = None) -> None:
        """Runs again with the limiter's verdict, if there are rates: others may have come in meanwhile."""
        visitor, space = self._visitor, self._space
        try:
            self._check_room(space)
            if verdict is None and (checks := rate_checks(space, "connect", visitor.client_address)):
                self._gateway.limiter.take(checks, self._proceed)
                return
            if verdict and not verdict.allowed:
                raise rate_error(verdict)
            if not visitor.closing:
                self._open(space)
        except _Rejection as rejection:
            self._reject(rejection)
        except HttpError as error:
            visitor.refuse(error)
        if self._has_seat:
            self._gateway.hub.broker.release_seat(space)

    def _find_space(self) -> Space:
        if not self._path.startswith("/app/"):
            raise _Rejection(4005, "not_found", "expected the path /app/KEY; is path_prefix set?")
        policy = self._gateway.directory.by_key.get(unquote(self._path[len("/app/") :].removesuffix("/")))
        if policy is None:
            raise _Rejection(4001, "unknown_app", "no app has this key")
        space = self._visitor.space = self._gateway.hub.space(policy)
        protocol = dict(parse_query(self._query)).get("protocol")
        if not protocol:
            raise _Rejection(4008, "bad_protocol", "the query has no protocol version")
        if protocol not in ("5", "6", "7"):
            raise _Rejection(4007, "bad_protocol", "the protocol version must be 5, 6 or 7")
        origins, origin = policy.settings.allowed_origins, self._head.text(b"origin")
        if origins and not origin_allowed(origins, origin):
            raise _Rejection(4009, "origin", f"the origin {origin[:200]!r} is not in allowed_origins")
        return space

    def _check_room(self, space: Space) -> None:
        if refusal := space.policy.refusal(Action.CONNECT, time.time()):
            if refusal.retry_after is None:
                raise _Rejection(4003, refusal.cause, refusal.message)
            raise refusal_error(refusal, 429 if refusal.status == 429 else 503)
        if self._gateway.phase is Phase.CLOSING:  # Not 4200, at which it would come straight back.
            raise _Rejection(4100, "stopping", "the server is stopping")
        self._gateway.check_load(Shed.CONNECTS)

    def _open(self, space: Space) -> None:
        visitor = self._visitor
        session = Session(self._gateway, visitor.id, visitor.fd, visitor.client_address(), space)
        early = visitor.hand_socket_to(session, self._switch() + session.open())
        if early:
            session.on_data(early)

    def _reject(self, rejection: _Rejection) -> None:
        visitor, code, reason = self._visitor, rejection.status, str(rejection)
        visitor.on_refusal(rejection)
        if visitor.closing:
            return
        socket = WebSocket(visitor.reactor, visitor.id, visitor.fd, visitor.address)
        visitor.hand_socket_to(socket, self._switch())
        socket.close(code, reason, farewell(code, reason))

    def _switch(self) -> bytes:
        headers = self._head.headers
        offered = _SUBPROTOCOL.search(headers.get(b"sec-websocket-protocol", b""))
        return b"%bSec-WebSocket-Accept: %b\r\n%b\r\n" % (
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n",
            frames.accept_key(headers[b"sec-websocket-key"]),
            b"Sec-WebSocket-Protocol: %b\r\n" % offered[1] if offered else b"",
        )
