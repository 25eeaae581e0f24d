"""The JSON that clients receive. `data` is a string except in two frames, as the strictest SDK wants it."""

from collections.abc import Collection
from typing import Any, NamedTuple

from msgspec import Raw, Struct
from msgspec.json import Decoder, Encoder, decode

SUBSCRIBED = "pusher_internal:subscription_succeeded"
DELETED = "pusher_internal:deleted"  # Stands in history for an event that was deleted.
_encode = Encoder().encode


class Position(NamedTuple):
    """A place in a channel's history."""

    epoch: str
    seq: int


class _Message(Struct, omit_defaults=True, gc=False):
    event: str
    channel: str | None = None
    data: Any = None
    user_id: str | None = None
    epoch: str | None = None
    seq: int | None = None


class Start(NamedTuple):
    """Where a subscription begins, if the client asked for anything but live events."""

    recovered: bool | None = None  # For a resume.
    after: int | None = None  # For a rewind: the number before its first event,
    trimmed: bool | None = None  # and whether events that were asked for may be gone.


class Fields(_Message, omit_defaults=True, gc=False):
    """All that any message has."""

    recovered: bool | None = None
    after: int | None = None
    trimmed: bool | None = None


fields_of = Decoder(Fields).decode


def _with_text(name: str, channel: str | None, data: object) -> bytes:
    return _encode(_Message(name, channel, _encode(data).decode()))


PONG = _with_text("pusher:pong", None, {})
_ESTABLISHED = _encode(
    _Message("pusher:connection_established", None, '{"socket_id":"%b","activity_timeout":%d}')
)


def event(name: str, channel: str, data: str, epoch: str | None = None, seq: int | None = None) -> bytes:
    return _encode(_Message(name, channel, data, None, epoch, seq))


def client_event(name: str, channel: str, data: str, user_id: str | None) -> bytes:
    return _encode(_Message(name, channel, data, user_id))


def established(socket_id: str, activity_timeout: int) -> bytes:
    return _ESTABLISHED % (socket_id.encode(), activity_timeout)


def error(code: int | None, message: str) -> bytes:
    return _encode(_Message("pusher:error", data={"code": code, "message": message}))


def subscription_error(channel: str, kind: str, message: str, status: int) -> bytes:
    return _with_text(
        "pusher:subscription_error", channel, {"type": kind, "error": message, "status": status}
    )


def subscribed(channel: str, position: Position | None, start: Start, data: str = "") -> bytes:
    """A stock client's handler sees only `data`."""
    epoch, seq = position or (None, None)
    data = data or ("{}" if start.trimmed is None else _encode({"trimmed": start.trimmed}).decode())
    return _encode(Fields(SUBSCRIBED, channel, data, None, epoch, seq, *start))


def member_pieces(user_id: str, info: bytes) -> tuple[bytes, bytes]:
    """A member as it stands in `ids` and in `hash`: after a comma, and escaped for the string `data`."""
    quoted = b",%b" % _encode(user_id)
    return _encode(quoted.decode())[1:-1], _encode((b"%b:%b" % (quoted, info)).decode())[1:-1]


def info_in(id_piece: bytes, entry: bytes) -> bytes:
    return decode(b'"%b"' % entry[len(id_piece) + 1 :], type=str).encode()


def subscribed_to_presence(
    channel: str,
    ids: Collection[bytes],
    entries: Collection[bytes],
    position: Position | None,
    start: Start,
) -> list[bytes]:
    """In pieces. `ids` and `entries` are from `member_pieces`."""
    data = f'{{"presence":{{"ids":[\0],"hash":{{\0}},"count":{len(ids)}}}}}'
    head, middle, end = subscribed(channel, position, start, data).rsplit(rb"\u0000", 2)
    pieces = [head, b"".join(ids)[1:], middle, *entries, end]
    if entries:
        pieces[3] = pieces[3][1:]
    return pieces


def member_added(channel: str, user_id: str, info: bytes) -> bytes:
    return _with_text("pusher_internal:member_added", channel, {"user_id": user_id, "user_info": Raw(info)})


def member_updated(channel: str, user_id: str, info: bytes) -> bytes:
    """Not a second member_added, after which many pages would list the member twice."""
    return _with_text("pusher_internal:member_updated", channel, {"user_id": user_id, "user_info": Raw(info)})


def member_removed(channel: str, user_id: str) -> bytes:
    return _with_text("pusher_internal:member_removed", channel, {"user_id": user_id})


def subscription_count(channel: str, count: int) -> bytes:
    return _with_text("pusher_internal:subscription_count", channel, {"subscription_count": count})


def cache_miss(channel: str) -> bytes:
    return _with_text("pusher:cache_miss", channel, {})


def gap(channel: str, position: Position | None) -> bytes:
    return event("pusher_internal:gap", channel, "{}", *position or ())


def signed_in(user_data: str) -> bytes:
    return _encode(_Message("pusher:signin_success", data={"user_data": user_data}))


def watchlist(online: list[str], offline: list[str]) -> bytes:
    states = (("online", online), ("offline", offline))
    events = [{"name": name, "user_ids": ids} for name, ids in states if ids]
    return _with_text("pusher_internal:watchlist_events", None, {"events": events})
