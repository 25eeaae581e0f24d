"""What a drill is, and what it is given."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

from keepwire.limits.rate import Rate
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.drills.webhook_sink import WebhookSink
from keepwire.tools.bench.target import Target


class CannotRun(Exception):
    """The drill can say nothing about the server. The message says what it lacks."""


@dataclass(frozen=True)
class Setup:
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
    noisy: Target | None = None  # A second app on the same server.
    only: tuple[str, ...] = ()  # The rows to run. Empty means all.
    # These are set only when the drill started the server.
    webhook_sink: WebhookSink | None = None
    realtime: Target | None = None  # The public port beside the intake.
    stop_backends: Callable[[], Awaitable[str]] | None = None  # Returns a write token not used so far.

    @property
    def max_p99(self) -> float:
        """The highest p99 latency, in seconds, that a well-behaved client may see."""
        return self.timeout / 10


@dataclass(frozen=True)
class Drill:
    run: Callable[[Setup, Verdict], Awaitable[None]]
    seconds: float
    load: int
    needs: tuple[str, ...] = ()  # The fields of the Setup that it requires.
    # What it tests. "intake" and "backend" both send to the intake, but monitor different processes.
    subject: Literal["realtime", "intake", "backend"] = "realtime"
    app: Mapping[str, Any] = field(
        default_factory=dict
    )  # The app's settings, if the drill starts the server.
    # Starts the server, for a drill that needs more than one app. It is given fields of the Setup,
    # and whether to serve TLS.
    start: Callable[[Mapping[str, Any], bool], AbstractAsyncContextManager[Setup]] | None = None
