"""Names the usual mistakes in a client's or a back end's set-up, from the path that they lead to."""

import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from msgspec import json

from keepwire.tenants.directory import Directory

_OURS = re.compile(r"/(?:pusher/)?apps?/")

_IN_TARGET = re.compile(r"(?:/channels/|[?&]channel=)([^/?&]+)")
_NAME = rb'"(?>[^"\\]|\\.){1,600}+"'
_IN_BODY = re.compile(
    rb'"channels?"\s{0,9}:[\s\[]{0,99}+(%b(?:,\s{0,99}+%b(?!\s{0,9}:)){0,19})' % (_NAME, _NAME)
)
_SEARCHED = 128 * 1024


def about_key(directory: Directory, key: str) -> str:
    if key in ("", "undefined", "null") or "$" in key:
        return f"the key is {key[:40]!r}: the client's variable for it was not set when the page was built"
    if "/" in key:
        return "expected the path /app/KEY and nothing after it; the client adds that to its wsPath itself"
    return "that is an app's id; a client needs its key" if key in directory.by_id else "no app has this key"


def about_app_id(directory: Directory, app_id: str | None) -> str:
    if app_id in directory.by_key:
        return "that is an app's key; the path needs its id"
    return "there is no such app"


def about_path(path: str, prefix: str) -> str:
    """For one that leads nowhere. It is empty, or starts with a semicolon."""
    if "//" in path:
        return "; the path has two slashes in a row, so remove the one at the end of the host or wsPath"
    if (found := _OURS.search(path)) and (extra := path[: found.start()][:100]):
        if prefix:
            return f"; {extra} is not this server's path_prefix, which is {prefix}"
        return f'; remove {extra} from the client or the proxy, or set path_prefix = "{extra}"'
    if path.startswith("/socket.io"):
        return "; this is a Socket.IO client, and the server speaks Pusher's protocol"
    return ""


def channels_named(target: str, body: bytes) -> Iterator[str]:
    """Those of a refused request, as far as a look can tell: it may be anyone's, and need not be JSON."""
    for found in _IN_TARGET.finditer(target):
        yield unquote(found[1])
    for field in _IN_BODY.finditer(body, 0, _SEARCHED):
        with suppress(ValueError):
            yield from json.decode(b"[%b]" % field[1], type=list[str])
