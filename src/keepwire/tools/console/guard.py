"""What applies to every request, before any route sees it."""

from functools import partial

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keepwire.tenants.errors import StoreDown
from keepwire.tools.console import repeats
from keepwire.tools.console.admission import READS, Admission
from keepwire.tools.console.errors import Refused, answer_to
from keepwire.tools.console.port import HEADERS
from keepwire.tools.console.services import Services

MAX_BODY = 1024 * 1024
_MAX_ANONYMOUS_BODY = 20 * 1024  # The longest name and password, with every character escaped.
_LARGE_ANSWER = 64 * 1024


class Guard:
    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Routes match the path as it was sent, so that a name may hold a "/". `access.Name` decodes it.
        scope["path"] = scope["raw_path"].decode("latin-1")
        request, app = Request(scope, receive), self._app
        async with Admission(request, self._services.authenticator) as admission:
            request.state.admission = admission
            try:
                await _check(request, admission)
                is_keyed = repeats.HEADER in request.headers and _is_signed_write(request)
                if is_keyed or "transfer-encoding" in request.headers:
                    body = await _read_body(request, admission)
                    receive = _giving_again(body, receive)
                    if is_keyed:
                        app = await repeats.once(
                            app, request, body, admission, self._services.idempotency_keys
                        )
            except (Refused, StoreDown) as error:
                app = answer_to(request, error, self._services.refusals)
            except ClientDisconnect:
                return
            await app(scope, receive, partial(_send, send))


async def _check(request: Request, admission: Admission) -> None:
    # This covers signing in, which has no CSRF token yet. "same-site" includes other ports of this host.
    if request.method not in READS and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise Refused(403, "csrf", "changes cannot be made from another site's page")
    await _check_size(int(request.headers.get("content-length", 0)), admission)


async def _check_size(length: int, admission: Admission) -> None:
    if length > MAX_BODY:
        raise Refused(413, "too_large", f"a body may have {MAX_BODY // 1024} KB")
    if length > _MAX_ANONYMOUS_BODY:  # FastAPI reads and parses a body before it asks who sent it.
        await admission.caller()


def _is_signed_write(request: Request) -> bool:
    signs_in = request.method == "POST" and request.scope["path"].startswith("/api/v1/session")
    return request.method not in READS and not signs_in


async def _read_body(request: Request, admission: Admission) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        await _check_size(len(body), admission)
    return bytes(body)


def _giving_again(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def give() -> Message:
        return unread.pop() if unread else await receive()

    return give


async def _send(send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        headers = [*message["headers"], *HEADERS]
        if all(name != b"cache-control" for name, _ in headers):
            headers.append((b"cache-control", b"no-store"))
        message["headers"] = headers
    elif len(message.get("body", b"")) > _LARGE_ANSWER and not message.get("more_body"):
        # The second part waits for the client to read the first, so an unread answer uses up a turn.
        await send({**message, "more_body": True})
        message = {**message, "body": b""}
    await send(message)
