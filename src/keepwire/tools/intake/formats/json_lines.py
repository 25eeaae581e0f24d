"""Logs as JSON objects: one to a line, or in an array.

Values stay the bytes that they came as, and most of the work on a line is done in C.
"""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice, repeat
from typing import Any

import msgspec
from msgspec import UNSET, Raw

from keepwire.tools.intake.formats import json_text, lines
from keepwire.tools.intake.formats.json_text import Unreadable
from keepwire.tools.intake.formats.logs import MAX_STREAM_FIELDS, Lot, Options
from keepwire.tools.intake.left_out import LeftOut
from keepwire.tools.intake.refusals import Refused

Row = dict[str, Raw]
# Lines from one source have the same nested objects. By key: those seen lately, and what replaces each.
_TakenApart = dict[str, dict[bytes, Row]]

MAX_FIELDS = 1000  # VictoriaLogs skips a wider line without a word.
_NO_CHANGE: Row = {}
_ROW = msgspec.json.Decoder(dict[str, Raw])
_ARRAY = msgspec.json.Decoder(list[Raw])
_ANY = msgspec.json.Decoder()
_encode_lines = msgspec.json.Encoder().encode_lines
_NUMBER = rb"-?\d++(?:\.\d++)?(?:[eE][+-]?\d++)?"
_DATE = rb"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,9}+)?(?:Z|[+-]\d\d:?\d\d)?"
_is_readable_time = re.compile(rb'"(?:%b|%b|-|)"|null|%b|\{.*' % (_DATE, _NUMBER, _NUMBER)).fullmatch
_find_far_year = re.compile(rb'"(?!19|2[01])\d{4}-').search  # Such as Go's zero time, in the year 1.
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_is_like_an_array = re.compile(rb"\s*+\[\s*+\{.*\]\s*+", re.DOTALL).fullmatch
_EXPORTED_STREAM = re.compile(rb'"_stream":\s*"((?:[^"\\]|\\.){0,4096})')
_NAME_IN_STREAM = re.compile(rb'[{,]([\w.-]{1,128})=\\"')


def lots(body: bytes, options: Options, left_out: LeftOut, limit: int) -> Iterator[Lot]:
    body = lines.as_utf8(body)
    if re.match(rb"\s*\[", body):
        json_text.check_values(body, 4 * limit)
        try:
            body = json_text.as_lines(json_text.load(_ARRAY, body))
        except Unreadable:
            if _is_like_an_array(body):  # Or else it is a first line that is bad.
                raise
    if not options.stream_fields and b'"_stream"' in body:
        options.use_stream_fields(_exported_stream_fields(body))
    return lots_of(lines.pieces(body, limit), options, left_out)


def lots_of(pieces: Iterable[lines.Numbered], options: Options, left_out: LeftOut) -> Iterator[Lot]:
    parsed = _parsed(pieces, options, left_out)
    while some := list(islice(parsed, lines.STEP // lines.PIECE)):
        texts, streams, places = zip(*some, strict=True)
        yield Lot(b"".join(texts), list(chain(*streams)), places=chain(*places))


def _parsed(
    pieces: Iterable[lines.Numbered], options: Options, left_out: LeftOut
) -> Iterator[tuple[bytes, list[bytes], Iterable[int]]]:
    """Of each piece: its lines written afresh, their streams and their places."""
    taken_apart: _TakenApart = {}
    for numbers, texts in pieces:
        places, rows = _rows(numbers, texts, left_out)
        if sum(map(len, chain(*taken_apart.values()))) > lines.STEP // 2:
            taken_apart.clear()
        if rows:
            for name in options.time_fields:
                _set_aside_unreadable(rows, name)
            streams = _streams(rows, options, taken_apart)
            yield _encode_lines(rows), streams, places


def none_good(left_out: LeftOut) -> Refused:
    limits = f"at most {lines.MAX_LINE} bytes and {MAX_FIELDS} fields"
    first = left_out.examples["bad_line"].partition(":")[0]
    return Refused("corrupt", f"{first} is not a JSON object of {limits}, nor is any other")


def _exported_stream_fields(body: bytes) -> list[str]:
    """Lines that were read from VictoriaLogs name their stream's fields themselves."""
    names: set[bytes] = set()
    for found in _EXPORTED_STREAM.finditer(body):
        if len(names) < MAX_STREAM_FIELDS:
            names.update(_NAME_IN_STREAM.findall(found[1]))
    return [name.decode() for name in sorted(names)[:MAX_STREAM_FIELDS]]


def _rows(numbers: range | list[int], texts: list[bytes], left_out: LeftOut) -> tuple[Any, list[Row]]:
    if max(map(len, texts)) < 5 * MAX_FIELDS:
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return numbers, list(map(_ROW.decode, texts))
    places, rows = [], []
    for number, text in zip(numbers, texts, strict=True):
        if (row := _row(text)) is not None:
            places.append(number)
            rows.append(row)
        elif text.strip():
            left_out.add_line(number, text)
    return places, rows


def _row(text: bytes) -> Row | None:
    with suppress(Unreadable, RecursionError):
        if len(text) <= lines.MAX_LINE and (
            text.count(b":") <= MAX_FIELDS or _width(json_text.load(_ANY, text)) <= MAX_FIELDS
        ):
            return json_text.load(_ROW, text)
    return None


def _width(value: object) -> int:
    return sum(map(_width, value.values())) if isinstance(value, dict) else 1


def _set_aside_unreadable(rows: list[Row], name: str) -> None:
    """The store would skip the line. This way it gets the time of its arrival."""
    times = list(map(dict.get, rows, repeat(name)))
    if _are_readable(times):
        return
    for row, time in zip(rows, times, strict=True):
        with suppress(Unreadable):
            if time is None or _are_readable([json_text.load(_ANY, time)]):
                continue
        row["unreadable_time"] = row.pop(name)


def _are_readable(times: list[Any]) -> bool:
    """Without their digits, the times of many lines have a few spellings."""
    text = _encode_lines(times)
    spellings = set(text.translate(_DIGITS_TO_ZERO).split(b"\n")[:-1])
    return all(map(_is_readable_time, spellings)) and not _find_far_year(text)


def _streams(rows: list[Row], options: Options, taken_apart: _TakenApart) -> list[bytes]:
    """Also leaves each stream field in a row once, at the top, where the store would have flattened it."""
    names = tuple(name for name in options.stream_fields if name not in options.extra)
    for row in rows:
        if "_stream" in row:
            del row["_stream"]
    if not names:
        return [b"{}"] * len(rows)
    _hoist(rows, names, taken_apart)
    columns = [map(dict.get, rows, repeat(name), repeat(UNSET)) for name in names]
    return _encode_lines(map(_stream_type(names), *columns)).split(b"\n")[:-1]


def _hoist(rows: list[Row], names: Collection[str], taken_apart: _TakenApart) -> None:
    """Turns {"a": {"b": 1}} into {"a": {}, "a.b": 1}, for the name a.b."""
    inside: dict[str, list[str]] = {}
    for name in names:
        for dot in re.finditer(r"\.", name):
            inside.setdefault(name[: dot.start()], []).append(name[dot.end() :])
    for key in sorted(inside, key=len, reverse=True):
        if not any(map(dict.__contains__, rows, repeat(key))):
            continue
        texts = _encode_lines(map(dict.get, rows, repeat(key))).split(b"\n")
        changes = taken_apart.setdefault(key, {})
        unseen = set(texts).difference(changes)
        objects = {text: json_text.load(_ROW, text) for text in unseen if text[:1] == b"{"}
        _hoist(list(objects.values()), inside[key], {})
        for text, nested in objects.items():
            moved = {f"{key}.{rest}": nested.pop(rest) for rest in inside[key] if rest in nested}
            changes[text] = moved | {key: Raw(msgspec.json.encode(nested))}
        deque(map(dict.update, rows, map(changes.get, texts, repeat(_NO_CHANGE))), maxlen=0)  # A loop in C.


@lru_cache(maxsize=128)
def _stream_type(names: tuple[str, ...]) -> type[msgspec.Struct]:
    fields = {f"field_{place}": name for place, name in enumerate(names)}
    return msgspec.defstruct("Stream", list(fields), rename=fields, gc=False)
