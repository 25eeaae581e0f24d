"""What a drill is, and what it is given."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from keepwire.bench.drills.verdict import Verdict
from keepwire.bench.target import Target
from keepwire.limits.rate import Rate


class CannotRun(Exception):
    """The drill can say nothing about the server. The message says what it lacks."""


@dataclass(frozen=True)
class Scene:
    target: Target
    seconds: float
    load: int
    timeout: float = 10
    pid: int | None = None
    command: str | None = None
    rate: Rate | None = None


@dataclass(frozen=True)
class Drill:
    run: Callable[[Scene, Verdict], Awaitable[None]]
    seconds: float
    load: int
    app: Mapping[str, Any] = field(default_factory=dict)  # Its app's settings, on a server of its own.
