"""The one interface of limits that several connections, or several nodes, share."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

_SECONDS = {"s": 1, "min": 60, "h": 3600}
_ALIASES = {"sec": "s", "second": "s", "m": "min", "minute": "min", "hour": "h"}


class Rate(NamedTuple):
    """At most `limit` requests in any span of `seconds`."""

    limit: int
    seconds: int

    @classmethod
    def parse(cls, text: str) -> "Rate":
        if match := re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([a-z]+)\s*", text.lower()):
            unit = _ALIASES.get(match[2], match[2])
            if unit in _SECONDS and int(match[1]) > 0:
                return cls(int(match[1]), _SECONDS[unit])
        raise ValueError('expected a rate such as "20/s", "100/min" or "5000/h"')

    def __str__(self) -> str:
        unit = next(name for name, seconds in _SECONDS.items() if seconds == self.seconds)
        return f"{self.limit}/{unit}"


class Check(NamedTuple):
    key: str
    rate: Rate
    owner: str = ""  # Who pays for the key, if it is of a kind that a tenant can have any number of.


class Verdict(NamedTuple):
    """`check` is the one that refused, or else the one with the least room left."""

    allowed: bool
    check: Check
    remaining: int
    retry_after: float


class Limiter(Protocol):
    def take(self, checks: Sequence[Check], done: Callable[[Verdict], None], app_id: str = "") -> None:
        """Counts one request against every check, or against none if any is full.

        Calls `done` exactly once, perhaps before returning.
        """
