"""Decompression that stops at a limit. The libraries' own size arguments are hints, not limits."""

import mmap
import zlib

import cramjam

from keepwire.tools.intake.refusals import Refused

ENCODINGS = ("identity", "gzip", "deflate", "zstd", "snappy")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MAX_GZIP_MEMBERS = 100


def remote_write_encoding(body: bytes) -> str:
    """By its first bytes, since older vmagents mislabel blocks that they spooled."""
    return "zstd" if body.startswith(_ZSTD_MAGIC) else "snappy"


def snappy(data: bytes) -> bytes:
    return bytes(cramjam.snappy.compress_raw(data))


def zstd(data: bytes) -> bytes:
    return bytes(cramjam.zstd.compress(data, level=1))


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    try:
        data = _DECODERS[encoding](body, limit) if body and encoding != "identity" else body
    except (cramjam.DecompressionError, zlib.error):
        raise Refused("corrupt", f"the body is not valid {encoding}") from None
    if data is None or len(data) > limit:
        raise Refused("too_large", f"the body unpacks to more than {limit} bytes; send smaller batches")
    return data


def _unsnappy(body: bytes, limit: int) -> bytes | None:
    if cramjam.snappy.decompress_raw_len(body) > limit:
        return None
    return bytes(cramjam.snappy.decompress_raw(body))


def _unzstd(body: bytes, limit: int) -> bytes | None:
    with mmap.mmap(-1, limit + 1, mmap.MAP_PRIVATE) as room:  # Pages cost nothing until they are written.
        try:
            return room[: cramjam.zstd.decompress_into(body, room)]
        except cramjam.DecompressionError as error:
            if "whole buffer" in str(error):
                return None
            raise


def _inflate(body: bytes, limit: int) -> bytes | None:
    data = b""
    for _ in range(_MAX_GZIP_MEMBERS):
        member = zlib.decompressobj(32 + zlib.MAX_WBITS)  # With gzip's header or zlib's.
        data += member.decompress(body, limit + 1 - len(data))
        if len(data) > limit:
            return None
        if not member.eof:
            break
        if not (body := member.unused_data):
            return data
    raise zlib.error


_DECODERS = {"snappy": _unsnappy, "zstd": _unzstd, "gzip": _inflate, "deflate": _inflate}
