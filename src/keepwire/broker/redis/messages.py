"""What nodes tell each other, as MessagePack arrays that begin with a kind and its version.

Two releases run side by side, so a message may only gain fields at its end, with defaults. Anything
else is a new version; a node counts a message that it does not know, and passes over it.
"""

from typing import Any

from msgspec import DecodeError, Struct, msgpack


class _Message(Struct, array_like=True, gc=False):
    pass


class Plain(_Message, tag="event/1"):
    name: str
    sender: str
    payload: str


class Numbered(_Message, tag="numbered/1"):
    epoch: str
    seq: int
    sender: str
    payload: str  # Without its number.


class MemberAdded(_Message, tag="added/1"):
    user_id: str
    info: str


class MemberUpdated(_Message, tag="updated/1"):
    user_id: str
    info: str


class MemberRemoved(_Message, tag="removed/1"):
    user_id: str


class Count(_Message, tag="count/1"):
    count: int
    joined_on: str  # The node whose join changed it, which has the count from that join's reply.


class UserStatus(_Message, tag="user/1"):
    user_id: str
    online: bool


class Terminate(_Message, tag="terminate/1"):
    user_id: str


class Question(_Message, tag="question/1"):
    """From a console on another machine."""

    reply_to: str
    id: int
    request: dict[str, Any]


class Marker(_Message, tag="marker/1"):
    """In an upgrade: messages before it are the old worker's, and those after it the new one's."""

    attempt: str


encode = msgpack.Encoder().encode
_OnChannel = Plain | Numbered | MemberAdded | MemberUpdated | MemberRemoved | Count
decode = msgpack.Decoder(_OnChannel | UserStatus | Terminate | Question | Marker).decode


def is_marker(data: bytes, attempt: str) -> bool:
    try:
        return bool(decode(data) == Marker(attempt))
    except (DecodeError, UnicodeDecodeError):
        return False


def numbered_payload(payload: bytes, epoch: str, seq: int) -> bytes:
    return b'%b,"epoch":"%b","seq":%d}' % (payload[:-1], epoch.encode(), seq)
