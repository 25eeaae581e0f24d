"""What a drill is, and what it is given."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from keepwire.limits.rate import Rate
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.target import Target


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
    stats_url: str | None = None
    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    refused_token: str | None = field(default=None, repr=False)
    # Only a server of its own has these two.
    realtime: Target | None = None  # The public port beside the intake.
    stop_backends: Callable[[], Awaitable[str]] | None = None  # Returns a write token whose rate is unspent.

    @property
    def bearable(self) -> float:
        """The p99, in seconds, beyond which a bystander has suffered."""
        return self.timeout / 10


@dataclass(frozen=True)
class Drill:
    run: Callable[[Scene, Verdict], Awaitable[None]]
    seconds: float
    load: int
    needs: tuple[str, ...] = ()  # Fields of the Scene.
    # What it tries. The last two are reached through the intake, and differ in which process is watched.
    subject: Literal["realtime", "intake", "backend"] = "realtime"
    app: Mapping[str, Any] = field(default_factory=dict)  # Its app's settings, on a server of its own.
