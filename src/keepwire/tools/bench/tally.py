"""What a load has counted. Tallies add up, over time and over processes."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from hdrh.histogram import HdrHistogram  # type: ignore[import-untyped]

Stage = Literal["connect", "dropped", "publish", "delivery"]
_HOUR_US = 3_600_000_000
_MAX_CAUSES = 100


class Latencies:
    """An HDR histogram of microseconds, good to 1%."""

    def __init__(self) -> None:
        self._histogram = HdrHistogram(1, _HOUR_US, 2)

    def record(self, microseconds: int, times: int = 1) -> None:
        self._histogram.record_value(max(0, min(microseconds, _HOUR_US)), times)

    def add(self, other: "Latencies") -> None:
        if other._histogram.total_count:
            self._histogram.add(other._histogram)

    def ms(self, percentile: float) -> float | None:
        if not self._histogram.total_count:
            return None
        return float(self._histogram.get_value_at_percentile(percentile)) / 1000

    def __getstate__(self) -> Any:
        return self._histogram.encode()

    def __setstate__(self, state: Any) -> None:
        self._histogram = HdrHistogram.decode(state)


@dataclass
class Tally:
    connected: int = 0
    published: int = 0  # Accepted by the server.
    expected: int = 0  # The deliveries that those publishes should cause.
    received: int = 0
    latency: Latencies = field(default_factory=Latencies)
    failures: Counter[tuple[Stage, str]] = field(default_factory=Counter)
    samples: dict[tuple[Stage, str], str] = field(default_factory=dict)
    # The tester's own health: time summed over its processes, and how much of that they were behind.
    seconds: float = 0
    cpu_seconds: float = 0
    late_seconds: float = 0
    queued_seconds: float = 0  # While publishes waited for a free connection.

    def fail(self, stage: Stage, cause: str, sample: str, times: int = 1) -> None:
        cause = _clip(cause, 60)
        if (stage, cause) not in self.failures and len(self.failures) >= _MAX_CAUSES:
            cause = "other"
        self.failures[stage, cause] += times
        self.samples.setdefault((stage, cause), _clip(sample, 300))

    def failed(self, stage: Stage, cause: str | None = None) -> int:
        """Deliveries fail as "lost", "repeated", "reordered" or "misrouted"."""
        return sum(n for key, n in self.failures.items() if key[0] == stage and cause in (None, key[1]))

    def add(self, other: "Tally") -> None:
        self.connected += other.connected
        self.published += other.published
        self.expected += other.expected
        self.received += other.received
        self.latency.add(other.latency)
        for key, times in other.failures.items():
            self.fail(*key, other.samples[key], times)
        self.seconds += other.seconds
        self.cpu_seconds += other.cpu_seconds
        self.late_seconds += other.late_seconds
        self.queued_seconds += other.queued_seconds

    def forget_strain(self) -> None:
        self.seconds = self.cpu_seconds = self.late_seconds = self.queued_seconds = 0

    @property
    def strain(self) -> str | None:
        """Why the tester, and not the server, may have limited these figures. None if it kept up."""
        if self.seconds and self.cpu_seconds / self.seconds > 0.9:
            return f"the load tester used {self.cpu_seconds / self.seconds:.0%} of its CPU"
        if self.seconds and self.late_seconds / self.seconds > 0.05:
            return (
                f"the load tester ran behind its schedule {self.late_seconds / self.seconds:.0%} of the time"
            )
        return None


def _clip(text: str, length: int) -> str:
    """Also replaces lone surrogates, which a server's JSON may hold but UTF-8 cannot encode."""
    return text[:length].encode(errors="replace").decode()
