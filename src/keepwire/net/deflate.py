"""permessage-deflate (RFC 7692), as pure functions.

Neither side keeps its context from one message to the next. So a broadcast is compressed once for all
subscribers, and a connection has no state that an upgrade would have to carry.
"""

import re
import zlib

from keepwire.net import frames
from keepwire.net.frames import TEXT, FrameError

COMPRESSED = 0x40  # RSV1.
_WORTH_TRYING = 200  # Bytes.
_LEVEL = 3
_TAIL = b"\0\0\xff\xff"  # Of every flush, and left off the wire (section 7.2.1).
# A smaller window for the server would need frames of its own, so such an offer is passed over.
_OFFER = re.compile(
    rb"permessage-deflate(?:;(?:(?:client|server)_no_context_takeover"
    rb'|client_max_window_bits(?:="?(?:[89]|1[0-5])"?)?'
    rb'|(server_max_window_bits="?15"?)))*'
)
_AGREED = (
    b"Sec-WebSocket-Extensions: permessage-deflate; server_no_context_takeover; client_no_context_takeover"
)


def agree(offers: bytes) -> bytes:
    """The line for the handshake's answer, or nothing."""
    for offer in offers.translate(None, b" \t").split(b","):
        if found := _OFFER.fullmatch(offer):
            return _AGREED + (b"; server_max_window_bits=15\r\n" if found[1] else b"\r\n")
    return b""


def encode(message: bytes) -> bytes:
    if len(message) >= _WORTH_TRYING:
        # Setting up the tables for a whole window would take longer than a short message does.
        bits = min(15, max(9, len(message).bit_length() + 1))
        compressor = zlib.compressobj(_LEVEL, wbits=-bits, memLevel=bits - 7)
        packed = (compressor.compress(message) + compressor.flush(zlib.Z_SYNC_FLUSH)).removesuffix(_TAIL)
        if len(packed) < len(message):
            return frames.encode(packed, TEXT | COMPRESSED)
    return frames.encode(message)


def inflate(payload: bytes, limit: int) -> bytes:
    try:
        message = zlib.decompressobj(-15).decompress(payload + _TAIL, limit + 1)
    except zlib.error as error:
        raise FrameError(f"the message cannot be inflated: {error}", 1007) from None
    if len(message) > limit:
        raise FrameError("the message is larger than max_message_size", 1009, "message_too_large")
    return message
