"""Looks at a ClientHello before OpenSSL does: whether it is whole, and how large a record it allows."""

from collections.abc import Iterator

from keepwire.net.tls.record_layer import HANDSHAKE, HEADER, MAX_PLAINTEXT, Alert, TlsError

_MAX_RECORDS = 64
_MAX_FRAGMENT_LENGTH, _RECORD_SIZE_LIMIT = 1, 28  # Extensions: RFC 6066, 4 and RFC 8449.


def whole_records(buffer: bytes) -> Iterator[bytes]:
    at = 0
    while at + HEADER.size <= len(buffer):
        if (end := at + HEADER.size + HEADER.unpack_from(buffer, at)[2]) > len(buffer):
            return
        yield buffer[at:end]
        at = end


def first_message(buffer: bytes) -> bytes | None:
    """None until it is whole. Raises TlsError."""
    message = b""
    for number, record in enumerate(whole_records(buffer)):
        if record[0] != HANDSHAKE or number >= _MAX_RECORDS:
            raise TlsError(Alert.UNEXPECTED_MESSAGE, "expected a ClientHello")
        message += record[HEADER.size :]
        if len(message) >= (size := 4 + int.from_bytes(message[1:4])):
            return message[:size]
    return None


def max_plaintext(hello: bytes) -> int:
    """OpenSSL agrees to a client's limit, and has no call that tells it. It also judges the syntax."""
    if b"\0\x01\0\x01" not in hello and b"\0\x1c\0\x02" not in hello:  # How the two extensions begin.
        return MAX_PLAINTEXT
    at, most = 4 + 2 + 32, MAX_PLAINTEXT  # After the header, the version and the random.
    for length_size in (1, 2, 1):  # The session id, the suites and the compression methods.
        at += length_size + int.from_bytes(hello[at : at + length_size])
    at += 2
    while at + 4 <= len(hello):
        kind, size = int.from_bytes(hello[at : at + 2]), int.from_bytes(hello[at + 2 : at + 4])
        if kind == _MAX_FRAGMENT_LENGTH and size == 1:
            most = min(most, 256 << int.from_bytes(hello[at + 4 : at + 5]))
        elif kind == _RECORD_SIZE_LIMIT and size == 2:  # At least 64. TLS 1.3 counts the type's byte.
            most = min(most, max(64, int.from_bytes(hello[at + 4 : at + 6])) - 1)
        at += 4 + size
    return most
