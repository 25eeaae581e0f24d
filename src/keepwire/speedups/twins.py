"""What `_compiled.c` must do, in Python. They serve where there is no compiler."""

import hashlib
import re
from functools import lru_cache
from hmac import compare_digest
from typing import Any

_PUBLISH = re.compile(
    rb"(/apps/([\w.~-]{1,200})/(?:batch_)?events)\?auth_key=([\w.~-]{1,200})&(?:auth_signature=([0-9a-f]{64})&)?"
    rb"(auth_timestamp=([0-9]{10})&auth_version=1\.0&body_md5=([0-9a-f]{32}))"
    rb"(?(4)|&auth_signature=([0-9a-f]{64})) "
)
_GET = re.compile(rb"GET (/[!-~]*+) HTTP/1\.1\r\n((?>[A-Za-z0-9-]++:[ -~]*+\r\n){0,40}+)\r\n")


def parse_publish(
    data: bytes, prefix: bytes, /
) -> tuple[str, str, int, bytes, bytes, bytes, bytes, bool, bool] | None:
    """A publish with the query that every SDK writes, and its whole head. The path may have the prefix.

    Returns the app's id and key, the timestamp, the text that was signed and its signature, the head after
    the target, the rest of the data, whether that has the MD5 that was signed, and whether it is a batch.
    """
    if not data.startswith(b"POST "):
        return None
    if not (found := _PUBLISH.match(data, 5 + len(prefix) if data.startswith(prefix, 5) else 5)):
        return None
    path, app_id, key, early, fields, stamp, digest, late = found.groups()
    head, is_whole, body = data[found.end() :].partition(b"\r\n\r\n")
    if not is_whole:
        return None
    text = b"POST\n%b\nauth_key=%b&%b" % (path, key, fields)
    intact = hashlib.md5(body, usedforsecurity=False).hexdigest().encode() == digest
    is_batch = path.endswith(b"/batch_events")
    return app_id.decode(), key.decode(), int(stamp), text, early or late, head, body, intact, is_batch


def parse_get(data: bytes, /) -> tuple[str, dict[bytes, bytes]] | None:
    """The target and headers, named in lower case, if the data is just one GET's head with no name twice."""
    if not (found := _GET.fullmatch(data)):
        return None
    lines = [line.partition(b":") for line in found[2].splitlines()]
    headers = {name.lower(): value.strip() for name, _, value in lines}
    return (found[1].decode(), headers) if len(headers) == len(lines) else None


def is_hmac(secret: str, text: bytes, signature: bytes, /) -> bool:
    """Whether the signature is the text's HMAC-SHA256, in lower-case hex. Its time tells nothing."""
    inner, outer = _keyed(secret)
    inner, outer = inner.copy(), outer.copy()
    inner.update(text)
    outer.update(inner.digest())
    return compare_digest(outer.hexdigest().encode(), signature)


@lru_cache(maxsize=4096)
def _keyed(secret: str) -> tuple[Any, Any]:
    """HMAC's two hashes with the key already in them (RFC 2104, 4): `hmac` takes three times as long."""
    key = secret.encode()
    key = (hashlib.sha256(key).digest() if len(key) > 64 else key).ljust(64, b"\0")
    return hashlib.sha256(bytes(b ^ 0x36 for b in key)), hashlib.sha256(bytes(b ^ 0x5C for b in key))


def parse_text_frame(data: bytes, /) -> bytes | None:
    """The payload, if the data is just one client's final text frame, with a length of 7 or 16 bits."""
    if len(data) < 6 or data[0] != 0x81 or not 0x80 <= data[1] < 0xFF:
        return None
    size, start = (data[1] - 0x80, 6) if data[1] < 0xFE else (int.from_bytes(data[2:4]), 8)
    if len(data) != start + size:
        return None
    mask = int.from_bytes((data[start - 4 : start] * (size // 4 + 1))[:size])
    return (int.from_bytes(data[start:]) ^ mask).to_bytes(size)


def text_frame(payload: bytes, /) -> bytes:
    size = len(payload)
    if size < 126:
        return b"\x81%c%b" % (size, payload)
    if size < 65536:
        return b"\x81\x7e%c%c%b" % (size >> 8, size & 255, payload)
    return b"\x81\x7f%b%b" % (size.to_bytes(8), payload)
