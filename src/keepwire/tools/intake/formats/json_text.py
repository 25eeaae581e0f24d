"""Reads JSON as loggers write it, and bounds what a whole document can become in memory."""

import re
from typing import TypeVar

import msgspec

from keepwire.tools.intake.refusals import Refused

_T = TypeVar("_T")
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_A_PAIR = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_MOST_MENDED = 100_000


class Unreadable(Refused):
    def __init__(self, why: str) -> None:
        super().__init__("corrupt", f"the body is not the JSON that this path takes: {why[:200]}")


def load(decoder: "msgspec.json.Decoder[_T]", text: bytes | msgspec.Raw) -> _T:
    """Half an emoji, as from a message that was cut short, or a byte that is not UTF-8, becomes U+FFFD."""
    try:
        try:
            return decoder.decode(text)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeError):
            return decoder.decode(_mended(bytes(text)))
    except (msgspec.DecodeError, RecursionError) as error:
        raise Unreadable(str(error)) from None


def _mended(text: bytes) -> bytes:
    # An escaped backslash is set aside as a byte that UTF-8 lacks, so that it cannot start an escape.
    text = text.decode(errors="replace").encode().replace(b"\\\\", b"\xff")
    return _HALF_A_PAIR.sub(rb"\\ufffd", text, _MOST_MENDED).replace(b"\xff", b"\\\\")


def check_values(document: bytes, limit: int) -> None:
    """Counts those in strings too, since telling them apart would take the parser that this protects."""
    if sum(map(document.count, (b",", b"[", b"{"))) > limit:
        raise Refused("too_large", f"a JSON document may hold {limit} values; send smaller batches")


def as_lines(values: list[msgspec.Raw]) -> bytes:
    """One to a line, which takes far less memory than the list."""
    # Neither a line's end nor a NUL can stand in a JSON string, and a NUL nowhere else.
    text = bytearray()
    for value in values:
        text += value
        text.append(0)
    return bytes(text.translate(bytes.maketrans(b"\n\0", b" \n")))
