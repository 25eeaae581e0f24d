from typing import Literal, NamedTuple

MB = 1 << 20


class Finding(NamedTuple):
    """A problem does harm now, or will under load. A warning deserves a look."""

    level: Literal["ok", "warning", "problem"]
    subject: str
    found: str
    advice: str | None = None


def megabytes(size: float) -> str:
    return f"{size / MB:,.0f} MB"
