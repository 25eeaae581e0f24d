"""Cuts a body of text into lines, a few at a time."""

import codecs
import io
from collections.abc import Iterator

import webencodings

from keepwire.tools.intake.formats.protobuf import too_many
from keepwire.tools.intake.refusals import Refused

MAX_LINE = 256 * 1024  # VictoriaLogs skips longer ones without a word.
STEP = 256 * 1024  # About how much a decode takes on before it looks whether others wait.
PIECE = 32 * 1024  # About how much is parsed at once. What that becomes still fits in the CPU's cache.
Numbered = tuple[range | list[int], list[bytes]]


def as_utf8(body: bytes) -> bytes:
    """In pieces, because a whole body could take four times its size as a str."""
    if not body.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return body
    try:
        slices = (body[start : start + STEP] for start in range(0, len(body), STEP))
        texts, _ = webencodings.iter_decode(slices, "utf-8", "surrogateescape")
        return b"".join(text.encode(errors="surrogateescape") for text in texts)
    except UnicodeError:
        raise Refused("corrupt", "the body is not in the encoding that its byte-order mark names") from None


def pieces(body: bytes, limit: int) -> Iterator[Numbered]:
    """Lines with their ends, and their numbers from 1."""
    if b"\n" not in body:  # Not universal newlines: a label's value may hold a bare carriage return.
        body = body.replace(b"\r", b"\n")
    file, first = io.BytesIO(body), 1
    while lines := file.readlines(PIECE):
        if first + len(lines) - 1 > limit:
            raise too_many(limit)
        yield range(first, first + len(lines)), lines
        first += len(lines)


def each(body: bytes, limit: int) -> Iterator[tuple[int, bytes]]:
    """Stripped, and without the blank ones."""
    for numbers, lines in pieces(as_utf8(body), limit):
        for number, line in zip(numbers, map(bytes.strip, lines), strict=True):
            if line:
                yield number, line
