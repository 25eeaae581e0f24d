"""Holds a query to the app's longest time range.

Times are written out afresh, so that the back end cannot read one differently from us.
"""

import re
import time
from datetime import UTC, datetime
from decimal import Decimal

import msgspec

from keepwire.tools.intake.refusals import Refused
from keepwire.tools.intake.routes import Read, Signal

_NANO = 10**9
_NO_START = 1700
_SLACK = 60  # The store reads "now" a little later than we do, and by its own clock.
_MAX_STEPS = 11_000  # VictoriaLogs fills in empty steps in quadratic time, and no timeout stops it.
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400, "": 1}
_NUMBER = re.compile(r"[0-9]{1,20}(\.[0-9]{1,20})?")
_PIECE = re.compile(r"([0-9]{1,20}+(?:\.[0-9]{1,20}+)?)(ms|[smhdwyi]|$)")
_TEXT_OR_COMMENT = re.compile(r""""(?>[^"\\]|\\.)*+"?|'(?>[^'\\]|\\.)*+'?|`[^`]*+`?|#[^\n]*|\\.""", re.DOTALL)
_WINDOW = re.compile(r"\[([^\]:]*+)(:?)")


def bounded(route: Read, given: list[tuple[str, str]], longest: float) -> list[tuple[str, str]]:
    """The parameters, with a start and an end where the route takes them."""
    single = dict(reversed(given))  # Of a repeated parameter, the back end reads the first.
    times = {
        name: _parse_time(name, single[name], route) for name in ("start", "end", "time") if name in single
    }
    if "start" in route.parameters:
        end = times.setdefault("end", times.get("time", time.time_ns()))
        start = times.setdefault("start", max(end - int(longest * _NANO), _NANO))
        _check("the time range", (end - start) // _NANO, longest)
    if "start_offset" in route.parameters:
        offsets = [_parse_duration(name, single.get(name, "5s"), 0) for name in ("start_offset", "offset")]
        _check("the offset", sum(offsets), longest)
    if route.signal == "metrics":
        step = _parse_duration("step", single.get("step", "5m"), 0)
        if "step" in single:
            _check("the step", step, longest)
        _check("the query's window", _reach(single.get("query", ""), step), longest)
    elif "step" in single:
        step = _parse_duration("step", single["step"], 0)
        _check("the step", step, longest)  # VictoriaLogs widens the range to whole steps.
        if route.target.endswith("/hits") and times["end"] - times["start"] > _MAX_STEPS * step * _NANO:
            raise Refused("query_range", f"the time range may have {_MAX_STEPS} steps; use a longer step")
    others = [(name, value) for name, value in given if name not in times]
    return others + [(name, _format_time(value, route.signal)) for name, value in times.items()]


class FilterRange(msgspec.Struct):
    """What VictoriaLogs makes of a query's `_time` filter. An open side is centuries away."""

    start: datetime
    end: datetime


def check_filter(found: FilterRange, given_start: str, longest: float) -> None:
    end = min(found.end.timestamp(), time.time())
    start = end if found.start.year < _NO_START else found.start.timestamp()
    if end - start > longest + _SLACK:
        _check("the range of the _time filter", end - start, longest)
    if start < datetime.fromisoformat(given_start).timestamp() - _SLACK:
        reach = f"the last {longest / 3600:.6g} h"
        raise Refused("query_range", f"the _time filter begins before {reach}; give start and end too")


def _check(what: str, seconds: float, longest: float) -> None:
    if seconds > longest:
        raise Refused("query_range", f"{what} is {seconds / 3600:.6g} h, and may be {longest / 3600:.6g} h")


def _reach(query: str, step: float) -> float:
    """How far PromQL's square brackets look back, at most. Subqueries may be nested, so they add up."""
    plain = nested = 0.0
    for window, subquery in _WINDOW.findall(_TEXT_OR_COMMENT.sub(" ", query)):
        seconds = _parse_duration("a window", window, step) if window.strip() else step
        plain, nested = (plain, nested + seconds) if subquery else (max(plain, seconds), nested)
    return plain + nested


def _parse_duration(name: str, text: str, step: float) -> float:
    text, at, seconds = text.strip().lower(), 0, 0.0
    while piece := _PIECE.match(text, at):
        seconds += float(piece[1]) * _UNITS.get(piece[2], step)
        at = piece.end()
    if not text or at < len(text):
        raise Refused("bad_query", f"{name} must be a duration such as 30, 5m or 1h30m")
    return seconds


def _parse_time(name: str, text: str, route: Read) -> int:
    """In Unix nanoseconds."""
    try:
        if _NUMBER.fullmatch(text):
            value = Decimal(text)
            if route.signal == "traces":
                value /= 10**6
            while value > 10**11:  # Milliseconds, or finer.
                value /= 1000
        elif text == "now" or re.fullmatch(r"(now-|-)?[0-9.]+[a-z][0-9a-z.]*", text):
            ago = 0 if text == "now" else _parse_duration(name, text.rpartition("-")[2], 0)
            value = Decimal(time.time() - ago)
        else:
            fraction = re.search(r"\.[0-9]+", text)
            moment = datetime.fromisoformat(text).replace(microsecond=0)
            value = Decimal(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
            value += Decimal(fraction[0]) if fraction else 0
    except (ValueError, OverflowError):
        raise Refused(
            "bad_query", f"{name} must be a Unix time, or one such as 2026-01-31T12:00:00Z"
        ) from None
    return min(max(int(value * _NANO), _NANO), 2**63 - 1)  # To VictoriaMetrics an end of 0 means now.


def _format_time(nanoseconds: int, signal: Signal) -> str:
    if signal == "traces":
        return str(nanoseconds // 1000)
    seconds, fraction = divmod(nanoseconds, _NANO)
    digits = f"{fraction:09}" if signal == "logs" else f"{fraction // 10**6:03}"
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{digits}Z"
