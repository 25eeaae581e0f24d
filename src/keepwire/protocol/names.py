"""What channels, events and sockets may be called, and what a channel's name says about it."""

import re
from functools import lru_cache
from typing import NamedTuple

MAX_NAME = 200
USER_CHANNEL = "#server-to-user-"
_CHANNEL = re.compile(r"(?:#server-to-user-[^\x00-\x1f]{1,184}|[A-Za-z0-9_\-=@,.;]{1,200})")
_SOCKET_ID = re.compile(r"[0-9]{1,30}\.[0-9]{1,30}")


class Invalid(ValueError):
    """A client's or a back end's mistake. The message is for them."""


class Kind(NamedTuple):
    signed: bool = False
    presence: bool = False
    cache: bool = False


_PUBLIC = Kind()
_KINDS = (
    ("private-encrypted-cache-", Kind(signed=True, cache=True)),
    ("private-cache-", Kind(signed=True, cache=True)),
    ("private-", Kind(signed=True)),
    ("presence-cache-", Kind(signed=True, presence=True, cache=True)),
    ("presence-", Kind(signed=True, presence=True)),
    ("cache-", Kind(cache=True)),
)
_PREFIXES = tuple(prefix for prefix, _ in _KINDS)
CACHE_PREFIXES = tuple(prefix for prefix, kind in _KINDS if kind.cache)


def kind_of(channel: str) -> Kind:
    if channel.startswith(_PREFIXES):
        for prefix, kind in _KINDS:
            if channel.startswith(prefix):
                return kind
    return _PUBLIC


def check_channel(name: str) -> None:
    if not _CHANNEL.fullmatch(name):
        raise Invalid(
            f"{name[:MAX_NAME]!r} is not a channel name: "
            f"expected 1 to {MAX_NAME} letters, digits or any of _ - = @ , . ;"
        )


@lru_cache(maxsize=256)
def check_event(name: str) -> None:
    if not 0 < len(name) <= MAX_NAME:
        raise Invalid(f"an event's name must have 1 to {MAX_NAME} characters")
    if name.startswith(("pusher:", "pusher_internal:")):
        raise Invalid("event names that start with pusher: or pusher_internal: are reserved")


def check_socket_id(socket_id: str) -> None:
    if not _SOCKET_ID.fullmatch(socket_id):
        raise Invalid(f"{socket_id[:70]!r} is not a socket id: expected digits.digits")
