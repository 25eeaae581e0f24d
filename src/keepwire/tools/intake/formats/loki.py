"""Loki's push, in JSON and in protobuf. A stream is a set of labels.

PushRequest {1 streams}    Stream {1 labels, as text; 2 entries}
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Raw

from keepwire.tools.intake.formats import json_text, lines
from keepwire.tools.intake.formats.json_text import Unreadable
from keepwire.tools.intake.formats.logs import Item, Lot, Options, in_lots, is_field_name
from keepwire.tools.intake.formats.protobuf import Walker, field
from keepwire.tools.intake.left_out import LeftOut

Labels = list[tuple[str, str]]
_Nanoseconds = (  # The store reads them into 63 bits.
    Annotated[int, msgspec.Meta(le=9 * 10**18)]
    | Annotated[str, msgspec.Meta(pattern=r"\A[0-8]?[0-9]{0,18}\Z")]
)
_MAX_LABELS_SIZE = 64 * 1024
_LABEL = re.compile(rb'\s*+([^=\s]++)\s*+=\s*+"((?>[^"\\]++|\\.)*+)"\s*+(?:,\s*+|$)', re.DOTALL)


class _Push(msgspec.Struct):
    streams: list[Raw]


class _Stream(msgspec.Struct):
    values: list[Raw]
    stream: Raw = Raw(b"{}")


class _Entry(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    time: _Nanoseconds
    line: str
    metadata: dict[str, Raw] | None = None


_PUSH = msgspec.json.Decoder(_Push)
_STREAM = msgspec.json.Decoder(_Stream)
_ENTRY = msgspec.json.Decoder(_Entry)
_TEXT = msgspec.json.Decoder(str)
_LABELS = msgspec.json.Decoder(dict[str, str | int | float | bool])


def json_body(items: list[bytes]) -> list[bytes]:
    """Each item starts with a comma."""
    return [b'{"streams":[', items[0][1:], *items[1:], b"]}"]


def json_lots(body: bytes, options: Options, left_out: LeftOut, limit: int) -> Iterator[Lot]:
    json_text.check_values(body, 4 * limit)
    body = json_text.as_lines(json_text.load(_PUSH, lines.as_utf8(body)).streams)
    streams = (_from_json(text, options, left_out) for _, text in lines.each(body, limit))
    return in_lots(filter(None, streams), limit)


def protobuf_lots(body: bytes, options: Options, left_out: LeftOut, limit: int) -> Iterator[Lot]:
    walker = Walker(limit)
    streams = (_from_protobuf(each, walker, options, left_out) for each in walker.each(memoryview(body), 1))
    return in_lots(filter(None, streams), limit)


def _from_json(text: bytes, options: Options, left_out: LeftOut) -> Item | None:
    try:
        stream = json_text.load(_STREAM, text)
    except Unreadable:
        left_out.add("bad_line", text)
        return None
    key = None
    with suppress(Unreadable):
        if len(stream.stream) <= _MAX_LABELS_SIZE:
            labels = json_text.load(_LABELS, stream.stream)
            key = options.stream_of([(name, _as_text(value)) for name, value in labels.items()])
    if key is None:
        left_out.add("bad_labels", bytes(stream.stream), len(stream.values) or 1)
        return None
    entries = list(filter(None, (_entry(value, left_out) for value in stream.values)))
    return (
        (b',{"stream":%b,"values":[%b]}' % (key, b",".join(entries)), key, len(entries)) if entries else None
    )


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _entry(text: Raw, left_out: LeftOut) -> bytes | None:
    """The store would stop at a bad one, and keep those before it."""
    try:
        entry = json_text.load(_ENTRY, text)
    except Unreadable:
        left_out.add("bad_line", bytes(text))
        return None
    metadata = [entry.metadata] if entry.metadata else []
    return msgspec.json.encode([str(entry.time), entry.line, *metadata])


def _from_protobuf(stream: memoryview, walker: Walker, options: Options, left_out: LeftOut) -> Item | None:
    text, entries, count = b"", bytearray(), 0
    for number, start, end in walker.spans(stream):
        if number == 1:
            text = bytes(stream[start:end])
        elif number == 2:
            entries += field(2, bytes(stream[start:end]))
            count += 1
    if not count:
        return None
    labels = _labels_in(text)
    if labels is None or (key := options.stream_of(labels)) is None:
        left_out.add("bad_labels", text, count)
        return None
    written = b",".join(name.encode() + b"=" + msgspec.json.encode(value) for name, value in labels if value)
    return field(1, field(1, b"{%b}" % written) + entries), key, count


def _labels_in(text: bytes) -> Labels | None:
    """Of `{name="value", ...}`. Values are quoted as Go quotes them, or as they are."""
    text = text.strip()
    if len(text) > _MAX_LABELS_SIZE or not (text.startswith(b"{") and text.endswith(b"}")):
        return None
    inside, at, labels = text[1:-1].strip(), 0, []
    while at < len(inside):
        label = _LABEL.match(inside, at)
        if not label or not is_field_name(name := label[1].decode(errors="replace")):
            return None
        labels.append((name, _unquoted(label[2])))
        at = label.end()
    return labels


def _unquoted(value: bytes) -> str:
    with suppress(Unreadable):
        return json_text.load(_TEXT, b'"%b"' % value)
    return value.decode(errors="replace")  # It has an escape that JSON lacks, which then stays as text.
