from collections.abc import Sequence
from typing import Literal, NamedTuple

MB = 1 << 20


class Finding(NamedTuple):
    """A problem does harm now, or will under load. A warning deserves a look."""

    level: Literal["ok", "warning", "problem"]
    subject: str
    found: str
    advice: str | None = None


class Answer(NamedTuple):
    """From a service that works."""

    time: float | None  # By its own clock, if it tells.
    findings: Sequence[Finding] = ()


class Refused(Exception):
    """A service does not work. The message gives the cause without the URL, which may hold a password."""

    def __init__(self, cause: str, advice: str | None = None) -> None:
        super().__init__(cause)
        self.advice = advice


def megabytes(size: float) -> str:
    return f"{size / MB:,.0f} MB"
