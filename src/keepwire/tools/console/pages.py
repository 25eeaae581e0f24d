"""The dashboard's files, read once at the start, because a deploy may delete this release's folder."""

import gzip
import hashlib
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Request, Response

from keepwire.tools.console.errors import Refused

_FOLDER = Path(__file__).parents[2] / "static" / "console"
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def pages(folder: Path = _FOLDER) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for path in folder.glob("*"):
        if path.suffix in _TYPES:
            url = "/" if path.name == "index.html" else f"/{path.name}"
            router.get(url)(_serving(path.read_bytes(), _TYPES[path.suffix]))
    if not (folder / "index.html").exists():
        router.get("/")(_not_built)
    return router


def _serving(content: bytes, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    packed, tag = gzip.compress(content, 6), f'W/"{hashlib.sha256(content).hexdigest()[:16]}"'
    headers = {"ETag": tag, "Cache-Control": "no-cache", "Vary": "Accept-Encoding"}

    async def serve(request: Request) -> Response:
        if request.headers.get("if-none-match") == tag:
            return Response(None, 304, headers)
        if "gzip" in request.headers.get("accept-encoding", ""):
            return Response(packed, 200, headers | {"Content-Encoding": "gzip"}, media_type)
        return Response(content, 200, headers, media_type)

    return serve


async def _not_built() -> None:
    raise Refused(404, "not_found", "this install has no dashboard; in a checkout, `make web` builds it")
