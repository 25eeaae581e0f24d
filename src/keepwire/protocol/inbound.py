"""The JSON that clients and back ends send. Every mistake in it raises `Invalid`."""

import re
from itertools import accumulate
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import DecodeError, Meta, Raw, Struct
from msgspec.json import Decoder, encode

from keepwire.protocol.names import Invalid

T = TypeVar("T")
MAX_DEPTH = 64
MAX_USER_ID = 128
MAX_WATCHLIST = 100
NULL = Raw(b"null")
# Before Python 3.11.5, a possessive repeat loses its place unless its group is atomic.
_STRING = re.compile(rb'"[^"\\]*+(?>\\.[^"\\]*+)*+"')
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_REWIND = re.compile(rf"([0-9]{{1,9}})({'|'.join(_SECONDS)})?")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
# A run of JSON that is whole, and then perhaps half of a pair of surrogates.
_ESCAPES = re.compile(
    rb"(?i)((?>[^\\]++|\\ud[89ab]..\\ud[c-f]..|\\(?!ud[89a-f]).?)*+)(\\ud[89a-f].{0,2})?", re.DOTALL
)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class Message(Struct, gc=False):
    event: str
    channel: str | None = None
    data: Raw = Raw(b"{}")


class Resume(Struct, frozen=True, gc=False):
    epoch: str
    seq: Annotated[int, Meta(ge=0, lt=2**53)]
    socket_ids: Annotated[tuple[Annotated[str, Meta(max_length=64)], ...], Meta(max_length=16)] = ()


class Rewind(NamedTuple):
    """The last so many events, or those of the last so many seconds. Neither means none."""

    events: int = 0
    seconds: float = 0.0


class Subscribe(Struct, gc=False):
    channel: str
    auth: str | None = None
    channel_data: str | None = None
    resume: Resume | None = None
    rewind: int | str | None = None


class SignIn(Struct, gc=False):
    auth: str
    user_data: str


class _MemberUpdate(Struct, gc=False):
    user_info: Raw


class Publish(Struct, gc=False):
    name: str
    data: Any = ""  # Anything but a string is sent as its JSON.
    channel: str | None = None
    channels: list[str] | None = None
    socket_id: str | float | None = None
    info: str | None = None
    idempotency_key: str | None = None


class Batch(Struct, gc=False):
    batch: list[Publish]


class _MemberData(Struct):
    user_id: str | int
    user_info: Raw = NULL


class _UserData(Struct):
    id: str | int
    user_info: Raw = NULL
    watchlist: list[str | int] | None = None


class Member(NamedTuple):
    id: str
    info: bytes  # JSON.


class User(NamedTuple):
    member: Member
    watchlist: list[str]
    data: str  # As the client should get it back.


_UPDATE = Decoder(_MemberUpdate)
MESSAGE, SUBSCRIBE, SIGN_IN = Decoder(Message), Decoder(Subscribe), Decoder(SignIn)
PUBLISH, BATCH = Decoder(Publish), Decoder(Batch)
_MEMBER, _USER, _TEXT, _OBJECT = (
    Decoder(_MemberData),
    Decoder(_UserData),
    Decoder(str),
    Decoder(dict[str, Raw]),
)


def decode(decoder: "Decoder[T]", text: bytes | str | Raw, what: str) -> T:
    try:
        return decoder.decode(text)
    except (DecodeError, UnicodeError) as error:
        given = text.encode(errors="replace") if isinstance(text, str) else bytes(text)
        if _SURROGATE.search(given) and (mended := _ESCAPES.sub(_without_halves, given)) != given:
            return decode(decoder, mended, what)
        raise Invalid(f"{what} is not valid: {error}") from None
    except RecursionError:
        raise _too_deep(what) from None


def check_utf8(payload: bytes) -> None:
    try:
        payload.decode()
    except UnicodeDecodeError:
        raise Invalid("the message is not UTF-8") from None


def message(payload: bytes) -> Message:
    return _decode_shallow(MESSAGE, payload, "the message")


def data_of(message: Message, decoder: "Decoder[T]") -> T:
    """Some clients send the object as a string of JSON."""
    try:
        return decoder.decode(message.data)
    except (DecodeError, UnicodeError, RecursionError):
        return decode(decoder, data_as_text(message), f"the data of {message.event}")


def data_as_text(message: Message) -> str:
    raw = bytes(message.data)
    return decode(_TEXT, raw, "the data") if raw.startswith(b'"') else raw.decode()


def rewind(given: int | str) -> Rewind:
    if not (found := _REWIND.fullmatch(str(given))):
        raise Invalid('rewind must be a number of events, or an age such as "30s", "5m", "2h" or "1d"')
    return Rewind(seconds=int(found[1]) * _SECONDS[found[2]]) if found[2] else Rewind(int(found[1]))


def user_info(body: bytes) -> bytes:
    return bytes(_decode_shallow(_UPDATE, body, "the body").user_info)


def member(channel_data: str) -> Member:
    data = _decode_shallow(_MEMBER, channel_data.encode(), "channel_data")
    return Member(_user_id(data.user_id), bytes(data.user_info))


def user(user_data: str) -> User:
    data = _decode_shallow(_USER, user_data.encode(), "user_data")
    user_id = _user_id(data.id)
    if isinstance(data.id, int):  # Clients refuse a sign-in whose id is not a string.
        user_data = encode({**decode(_OBJECT, user_data, "user_data"), "id": user_id}).decode()
    watchlist = list(dict.fromkeys(map(_user_id, data.watchlist or ())))
    return User(Member(user_id, bytes(data.user_info)), watchlist, user_data)


def _without_halves(found: re.Match[bytes]) -> bytes:
    """JavaScript can cut a text inside an emoji. Many clients' parsers would fail on the half."""
    return found[1] + rb"\ufffd" if found[2] else found[1]


def _user_id(given: str | int) -> str:
    user_id = str(given)
    if not 0 < len(user_id) <= MAX_USER_ID or min(user_id) < " ":
        raise Invalid(f"a user id must have 1 to {MAX_USER_ID} characters, none of them a control character")
    return user_id


def _decode_shallow(decoder: "Decoder[T]", text: bytes, what: str) -> T:
    """What clients send is passed on to other clients, whose parsers may recurse."""
    value = decode(decoder, text, what)
    if len(text) > 2 * MAX_DEPTH and text.count(b"{") + text.count(b"[") > MAX_DEPTH:
        brackets = _STRING.sub(b"", text).translate(None, _NOT_BRACKETS)
        if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)) > MAX_DEPTH:
            raise _too_deep(what)
    return value


def _too_deep(what: str) -> Invalid:
    return Invalid(f"{what} is nested too deeply; JSON may have {MAX_DEPTH} levels")
