"""Raises the load step by step, until one fails."""

import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime

from keepwire.tools.bench.display import Display
from keepwire.tools.bench.pool import LoadPool, LoadProcessError
from keepwire.tools.bench.results import Figures, Report, Step
from keepwire.tools.bench.tally import Tally
from keepwire.tools.bench.target import Target
from keepwire.tools.bench.usage import usage_of

_CONNECTIONS_PER_SOURCE = 10_000  # Linux finds a free port slowly once half of the range is in use.


@dataclass(frozen=True)
class BenchOptions:
    steps: tuple[int, ...]
    step_seconds: float = 180
    connect_rate: float = 100
    publish_interval: float = 60
    fanout: int = 1
    size: int = 100
    max_error_percent: float = 5
    timeout: float = 10
    line_seconds: float = 15
    processes: int = 1
    pid: int | None = None


def run_steps(target: Target, options: BenchOptions, display: Display) -> Report:
    started = datetime.now(UTC).isoformat(timespec="seconds")
    report = Report(server=target.authority, started=started, settings=asdict(options))
    sources = -(-max(options.steps) * options.fanout // _CONNECTIONS_PER_SOURCE)
    if sources > 1 and not target.sources and (target.ip or target.host).startswith("127."):
        target = replace(target, sources=tuple(f"127.0.0.{n + 1}" for n in range(min(sources, 254))))
    try:
        with LoadPool(target, options.processes, size=options.size, timeout=options.timeout) as pool:
            runner = _StepRunner(pool, options, report, display)
            for channels in options.steps:
                report.steps.append(step := runner.step(channels))
                display.step(step)
                if step.likely_cause:
                    break
    except (KeyboardInterrupt, LoadProcessError) as error:
        report.verdict = f"Stopped early: {str(error) or 'interrupted'}. {_held(report)}"
        return report
    report.passed = not step.likely_cause
    report.verdict = f"Every step passed. {_held(report)}"
    if not report.passed:
        report.verdict = (
            f"Limit found at {step.figures.target:,} connections, with {step.error_percent:.3g}% errors. "
            f"{_held(report)}\nLikely cause: {step.likely_cause}"
        )
    return report


def _held(report: Report) -> str:
    passed = [step.figures.target for step in report.steps if not step.likely_cause]
    return f"The server held {max(passed):,} connections." if passed else "No step passed."


class _Interval:
    """The counts and the server's CPU use since this object was made."""

    def __init__(self, pid: int | None) -> None:
        self.tally, self.since, self._pid = Tally(), time.monotonic(), pid
        self._usage = usage_of(pid) if pid else None

    def add_usage(self, figures: Figures) -> Figures:
        if self._pid and self._usage and (usage := usage_of(self._pid)):
            used = max(0, usage.cpu_seconds - self._usage.cpu_seconds)
            figures.server_cpu_percent = round(100 * used / (time.monotonic() - self.since), 1)
            figures.server_memory_mb = round(usage.memory / 2**20, 1)
        return figures


class _StepRunner:
    def __init__(self, pool: LoadPool, options: BenchOptions, report: Report, display: Display) -> None:
        self._pool, self._options, self._report, self._display = pool, options, report, display
        self._start = time.monotonic()

    def step(self, channels: int) -> Step:
        options, pool = self._options, self._pool
        self._target = channels * options.fanout
        self._whole, self._recent = _Interval(options.pid), _Interval(options.pid)
        ramp = (self._target - pool.active) / options.connect_rate
        self._follow("connecting", ramp, pool.grow(channels, options.fanout, options.connect_rate))
        holding = _Interval(options.pid)
        if pool.active:
            # The tester may be busy while it connects. Only its load from here on can distort the figures.
            self._whole.tally.forget_strain()
            self._follow(
                "holding", options.step_seconds, pool.run(options.step_seconds, options.publish_interval)
            )
        if time.monotonic() - self._recent.since > options.line_seconds / 3:
            self._line()
        figures = holding.add_usage(self._figures(self._whole.tally))
        return Step.judge(channels, figures, self._whole.tally, options.max_error_percent)

    def _follow(self, phase: str, seconds: float, tallies: Iterable[Tally]) -> None:
        start = time.monotonic()
        for tally in tallies:
            self._whole.tally.add(tally)
            self._recent.tally.add(tally)
            self._display.progress(f"{phase} {self._target:,}", time.monotonic() - start, seconds)
            if time.monotonic() - self._recent.since >= self._options.line_seconds:
                self._line()

    def _line(self) -> None:
        line = self._recent.add_usage(self._figures(self._recent.tally))
        self._report.lines.append(line)
        self._display.line(line)
        self._recent = _Interval(self._options.pid)

    def _figures(self, recent: Tally) -> Figures:
        elapsed = time.monotonic() - self._start
        return Figures.of(elapsed, self._target, self._pool.active, self._whole.tally, recent)
