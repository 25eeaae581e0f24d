"""WebSocket frames (RFC 6455), as pure functions."""

from binascii import b2a_base64
from hashlib import sha1

from keepwire.speedups import text_frame

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10
_OPCODES = {CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG}
_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class FrameError(Exception):
    """`code` closes the connection, and `cause` is the name under which that is counted."""

    def __init__(self, message: str, code: int = 1002, cause: str = "bad_frame") -> None:
        super().__init__(message)
        self.code = code
        self.cause = cause


def accept_key(key: bytes) -> bytes:
    return b2a_base64(sha1(key + _GUID, usedforsecurity=False).digest(), newline=False)


def encode(payload: bytes, opcode: int = TEXT) -> bytes:
    return b"%c%b" % (0x80 | opcode, text_frame(payload)[1:])


def text_header(size: int) -> bytes:
    """For a text frame whose payload follows in pieces, and has 65,536 bytes or more."""
    return b"%c\x7f%b" % (0x80 | TEXT, size.to_bytes(8))


def encode_close(code: int, reason: str) -> bytes:
    return encode(code.to_bytes(2) + reason.encode()[:123].decode(errors="ignore").encode(), CLOSE)


def parse(
    buffer: bytes | bytearray, at: int, room: int, extension_bits: int = 0
) -> tuple[bool, int, bytes, int] | None:
    """The client's frame at `at` as (final, opcode, payload, where it ends), or None if it is incomplete.

    A data frame longer than `room` is refused as soon as it declares its length. The first frame of a message
    may have `extension_bits`, which stay in its opcode.
    """
    if len(buffer) - at < 2:
        return None
    first, second = buffer[at], buffer[at + 1]
    final, opcode, size = first >= 0x80, first & 0x0F, second & 0x7F
    if first & 0x70 and (first & 0x70 & ~extension_bits or opcode not in (TEXT, BINARY)):
        raise FrameError("reserved bits are set, which no agreed extension allows there")
    if opcode not in _OPCODES:
        raise FrameError(f"opcode {opcode} is reserved")
    if second < 0x80:
        raise FrameError("a client must mask its frames")
    if opcode >= CLOSE and (size > 125 or not final):
        raise FrameError("a control frame must be whole, and at most 125 bytes")
    mask_at = at + (2 if size < 126 else 4 if size == 126 else 10)
    if len(buffer) < mask_at:
        return None
    if size >= 126:
        size = int.from_bytes(buffer[at + 2 : mask_at])
    if opcode < CLOSE and size > room:
        raise FrameError("the message is larger than max_message_size", 1009, "message_too_large")
    start = mask_at + 4
    if len(buffer) < start + size:
        return None
    mask = int.from_bytes((buffer[mask_at:start] * (size // 4 + 1))[:size])
    payload = (int.from_bytes(buffer[start : start + size]) ^ mask).to_bytes(size)
    return final, first & 0x7F, payload, start + size


def parse_close(payload: bytes) -> int:
    """The code to answer a close frame with (section 7.4)."""
    if not payload:
        return 1000
    code = int.from_bytes(payload[:2])
    if len(payload) < 2 or not (1000 <= code <= 1003 or 1007 <= code <= 1014 or 3000 <= code <= 4999):
        raise FrameError("the close code is not valid")
    check_utf8(payload[2:])
    return code


def check_utf8(payload: bytes) -> None:
    try:
        payload.decode()
    except UnicodeDecodeError:
        raise FrameError("the text is not UTF-8", 1007) from None
