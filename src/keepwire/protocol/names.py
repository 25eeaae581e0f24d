"""What channels, events and sockets may be called, and what a channel's name says about it."""

import re
from functools import lru_cache
from typing import NamedTuple

MAX_NAME = 200
USER_CHANNEL = "#server-to-user-"
# What is signed may be `SOCKET:CHANNEL:` or `SOCKET:CHANNEL:{...}`, so no name may end like those.
# To Sockudo a # restricts who may join, which must not come to mean nothing.
_CHANNEL = re.compile(r'#server-to-user-[^\x00-\x1f]{1,184}|[^\s\x00-\x1f\x7f-\x9f"{}#]{1,200}(?<!:)')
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
            f"expected 1 to {MAX_NAME} characters, without spaces, quotes, braces, # or a final colon"
        )


@lru_cache(maxsize=256)
def check_event(name: str) -> None:
    if not 0 < len(name) <= MAX_NAME:
        raise Invalid(f"an event's name must have 1 to {MAX_NAME} characters")
    if name.startswith(("pusher:", "pusher_internal:")):
        raise Invalid("event names that start with pusher: or pusher_internal: are reserved")


def is_channel(name: str) -> bool:
    return _CHANNEL.fullmatch(name) is not None


def socket_id(given: object) -> str | None:
    """Echo sends "undefined" until it has connected. That is no reason to lose an event."""
    return given if isinstance(given, str) and _SOCKET_ID.fullmatch(given) else None
