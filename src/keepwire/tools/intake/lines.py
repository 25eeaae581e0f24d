"""The two formats made of lines: Prometheus's text, and logs as JSON lines."""

import io
import re
from collections.abc import Iterator

import msgspec
import webencodings

from keepwire.tools.intake.protobuf import too_many
from keepwire.tools.intake.refusals import Refused
from keepwire.tools.intake.remote_write import NAME, encode_series

# VictoriaLogs skips longer or wider lines without a word.
MAX_LINE = 256 * 1024
MAX_FIELDS = 1000

_WORD = rb'[^\s{}=,"#]++'
_QUOTED = rb'"(?:[^"\\]++|\\.)*+"'
_SAMPLE = re.compile(
    rb'(%b)?\s*+(?:\{((?:[^"}]++|%b)*+)\})?\s*+([^\s#]++)(?:\s++([^\s#]++))?\s*+(?:#.*)?' % (_WORD, _QUOTED)
)
_LABEL = re.compile(rb"\s*+(%b|%b)\s*+(?:=\s*+(%b)\s*+)?(?:,\s*+|$)" % (_WORD, _QUOTED, _QUOTED))
_ESCAPE = re.compile(rb'\\([\\"n])')
_json_object = msgspec.json.Decoder(dict[str, msgspec.Raw])


def text_series(body: bytes, now_ms: int, max_lines: int) -> Iterator[bytes]:
    for number, line in _lines(body, max_lines):
        if line.startswith(b"#"):
            continue
        try:
            yield _series_of(line, now_ms)
        except (ValueError, OverflowError):
            expected = 'name{label="value"} number [milliseconds]'
            raise Refused("corrupt", f"line {number} is not of the form {expected}") from None


def json_lines(body: bytes, max_lines: int) -> tuple[list[bytes], int]:
    """The lines that the back end will store, and the number of those that it would not."""
    good, bad, first_bad = [], 0, 0
    for number, line in _lines(body, max_lines):
        if _is_log_entry(line):
            good.append(line)
        else:
            bad, first_bad = bad + 1, first_bad or number
    if bad and not good:
        limits = f"at most {MAX_LINE} bytes and {MAX_FIELDS} fields"
        raise Refused("corrupt", f"line {first_bad} is not a JSON object of {limits}, nor is any other")
    return good, bad


def _lines(body: bytes, limit: int) -> Iterator[tuple[int, bytes]]:
    body = _as_utf8(body)
    if b"\n" not in body:  # Not universal newlines: a label's value may hold a bare carriage return.
        body = body.replace(b"\r", b"\n")
    for number, line in enumerate(io.BytesIO(body), 1):
        if number > limit:
            raise too_many(limit)
        if line := line.strip():
            yield number, line


def _as_utf8(body: bytes) -> bytes:
    """In pieces, because a whole body could take four times its size as a str."""
    pieces = (body[start : start + MAX_LINE] for start in range(0, len(body), MAX_LINE))
    try:
        texts, _ = webencodings.iter_decode(pieces, "utf-8", "surrogateescape")
        return b"".join(text.encode(errors="surrogateescape") for text in texts)
    except UnicodeError:
        raise Refused("corrupt", "the body is not in the encoding that its byte-order mark names") from None


def _is_log_entry(line: bytes) -> bool:
    try:
        return len(line) <= MAX_LINE and len(_json_object.decode(line)) <= MAX_FIELDS
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False


def _series_of(line: bytes, now_ms: int) -> bytes:
    if len(line) > MAX_LINE or not (match := _SAMPLE.fullmatch(line)):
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
    return encode_series(labels, float(value), _milliseconds(float(stamp)) if stamp else now_ms)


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
