"""The kinds of value that settings have, in the spellings that people write."""

import math
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from keepwire.limits.rate import Rate
from keepwire.settings.rules import After, AsText, Before, Bounds

KB = 1024
MB = 1024 * KB
_BYTES = {"": 1, "b": 1, "kb": KB, "kib": KB, "mb": MB, "mib": MB, "gb": KB * MB, "gib": KB * MB}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_LONGEST = 36500 * 86400  # Any time must fit in a date, and in Redis as milliseconds.
_MOST_STARS = 8


def _with_unit(units: dict[str, Any], expected: str) -> Callable[[object], float]:
    def parse(value: object) -> float:
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
            return value
        match = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([a-z]*)\s*", str(value).lower())
        if not match or match[2] not in units:
            raise ValueError(f"expected {expected}")
        return float(match[1]) * float(units[match[2]])

    return parse


_parse_bytes = _with_unit(_BYTES, 'a size such as 4096, "100KB" or "1MB"')
parse_seconds = _with_unit(_SECONDS, 'a time such as 30, "500ms", "5min", "1h" or "3d"')


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    return value


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _few_stars(pattern: str) -> str:
    if pattern.count("*") > _MOST_STARS:
        raise ValueError(f"expected a pattern with at most {_MOST_STARS} stars")
    return pattern


def _as_rate(value: object) -> Rate:
    return value if isinstance(value, Rate) else Rate.parse(str(value))


def _with_time_zone(moment: datetime) -> datetime:
    if moment.tzinfo is None:
        raise ValueError("expected a time with its zone, such as 2030-01-31T12:00:00Z")
    return moment


def _http_url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in value:
        raise ValueError("expected a URL that starts with http:// or https://")
    return value


WHOLE, COMMAS = Before(_not_boolean), Before(_as_list)
Size = Annotated[int, Bounds(gt=0), Before(lambda value: int(_parse_bytes(value)))]
Delay = Annotated[float, Bounds(le=_LONGEST), Before(parse_seconds)]
Seconds = Annotated[float, Bounds(gt=0, le=_LONGEST), Before(parse_seconds)]
Count = Annotated[int, Bounds(gt=0), WHOLE]
Amount = Annotated[int, Bounds(ge=0), WHOLE]
Port = Annotated[int, Bounds(ge=0, le=65535), WHOLE]
PortOrOff = Annotated[Port | None, Before(lambda value: None if value == "off" else value)]
Paths = Annotated[tuple[Path, ...], COMMAS]
Text = Annotated[str, Bounds(min_length=1, max_length=500), Before(_as_text)]
TextList = Annotated[tuple[Text, ...], COMMAS]
# Tenants write patterns, and the shared worker tries them one by one, so every list of them needs a maximum.
Pattern = Annotated[Text, After(_few_stars)]
HttpUrl = Annotated[str, After(_http_url)]
RateLimit = Annotated[Rate, AsText(_as_rate, "100/min")]
Moment = Annotated[datetime, After(_with_time_zone)]
