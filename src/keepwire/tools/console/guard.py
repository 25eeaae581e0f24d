"""What applies to every request, before any route sees it."""

from collections import Counter

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keepwire.tools.console.errors import Refused

MAX_BODY = 1024 * 1024

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
]


class Guard:
    def __init__(self, app: ASGIApp, counts: Counter[str]) -> None:
        self._app = app
        self._counts = counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = [*message["headers"], *_HEADERS]
                if all(name != b"cache-control" for name, _ in headers):
                    headers.append((b"cache-control", b"no-store"))
                message["headers"] = headers
            await send(message)

        # Routes match the path as it was sent, so that a name may hold a "/". `access.Name` decodes it.
        scope["path"] = scope["raw_path"].decode("latin-1")
        refusal = _refusal(scope["method"], Headers(scope=scope))
        await (refusal.answer(self._counts) if refusal else self._app)(scope, receive, send_with_headers)


def _refusal(method: str, headers: Headers) -> Refused | None:
    if "transfer-encoding" in headers:
        return Refused(411, "invalid", "a body needs a Content-Length")
    if int(headers.get("content-length", 0)) > MAX_BODY:
        return Refused(413, "too_large", f"a body may have {MAX_BODY // 1024} KB")
    # This covers signing in, which has no CSRF token yet. "same-site" includes other ports of this host.
    if method not in ("GET", "HEAD") and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        return Refused(403, "csrf", "changes cannot be made from another site's page")
    return None
