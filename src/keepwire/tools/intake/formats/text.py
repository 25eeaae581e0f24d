"""Prometheus's text format."""

import re
from collections.abc import Iterator

from keepwire.tools.intake.formats import lines
from keepwire.tools.intake.formats.remote_write import NAME, Labels, encode_series, with_extra
from keepwire.tools.intake.left_out import LeftOut
from keepwire.tools.intake.refusals import Refused

_WORD = rb'[^\s{}=,"#]++'
_QUOTED = rb'"(?>[^"\\]++|\\.)*+"'
_SAMPLE = re.compile(
    rb'(%b)?\s*+(?:\{((?>[^"}]++|%b)*+)\})?\s*+([^\s#]++)(?:\s++([^\s#]++))?\s*+(?:#.*)?' % (_WORD, _QUOTED)
)
_LABEL = re.compile(rb"\s*+(%b|%b)\s*+(?:=\s*+(%b)\s*+)?(?:,\s*+|$)" % (_WORD, _QUOTED, _QUOTED))
_ESCAPE = re.compile(rb'\\([\\"n])')


def series(body: bytes, extra: Labels, left_out: LeftOut, now_ms: int, limit: int) -> Iterator[bytes]:
    any_good, first_bad = False, 0
    for number, line in lines.each(body, limit):
        if line.startswith(b"#"):
            continue
        try:
            yield _series_of(line, extra, now_ms)
            any_good = True
        except (ValueError, OverflowError):
            left_out.add_line(number, line)
            first_bad = first_bad or number
    if first_bad and not any_good:
        expected = 'name{label="value"} number [milliseconds]'
        raise Refused("corrupt", f"line {first_bad} is not of the form {expected}, nor is any other")


def _series_of(line: bytes, extra: Labels, now_ms: int) -> bytes:
    if len(line) > lines.MAX_LINE or not (match := _SAMPLE.fullmatch(line)):
        raise ValueError
    name, inside, value, stamp = match.groups()
    labels, at, inside = {NAME: name} if name else {}, 0, (inside or b"").strip()
    while at < len(inside):
        if not (label := _LABEL.match(inside, at)):
            raise ValueError
        # A quoted word by itself is the metric's name, where that is not a plain one.
        key, text = (label[1], label[2]) if label[2] else (NAME, label[1])
        if (key := _unquoted(key)) in labels or not text.startswith(b'"'):
            raise ValueError
        labels[key], at = _unquoted(text), label.end()
    if not labels.get(NAME):
        raise ValueError
    milliseconds = _milliseconds(float(stamp)) if stamp else now_ms
    return encode_series(with_extra(labels, extra), float(value), milliseconds)


def _unquoted(text: bytes) -> bytes:
    if not text.startswith(b'"'):
        return text
    if b"\\" not in text:
        return text[1:-1]
    return _ESCAPE.sub(lambda escape: b"\n" if escape[1] == b"n" else escape[1], text[1:-1])


def _milliseconds(stamp: float) -> int:
    if not abs(stamp) < 2**63:
        raise ValueError
    return round(stamp * 1000 if abs(stamp) < 2**31 else stamp)  # OpenMetrics counts seconds.
