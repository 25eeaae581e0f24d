"""What `keepwire bench` prints: plain lines, and a progress bar on a terminal."""

import sys
from typing import Self

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from keepwire.tools.bench.results import Figures, Step


class Display:
    def __init__(self) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
        self._bar = Progress(*columns, transient=True, auto_refresh=False, disable=not sys.stdout.isatty())
        self._task = self._bar.add_task("starting")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def progress(self, label: str, done: float, whole: float) -> None:
        self._bar.update(self._task, description=label, completed=done, total=max(whole, done), refresh=True)

    def say(self, text: str) -> None:
        # The text may quote a server's answer, so control characters are removed.
        text = "".join(letter if letter.isprintable() else " " for letter in text)
        self._bar.console.out(text, highlight=False)

    def line(self, figures: Figures) -> None:
        self.say(f"{figures.elapsed:5.0f}s  {describe(figures)}")

    def step(self, step: Step) -> None:
        outcome = "FAILED" if step.likely_cause else "passed"
        self.say(
            f"Step {step.channels:,} {outcome}, {step.error_percent:.3g}% errors: {describe(step.figures)}"
        )
        for failure in step.failures:
            self.say(f"  {failure.count:,} x {failure.stage}, {failure.cause}: {failure.sample}")
        if step.warning:
            self.say(f"  Warning: {step.warning}")


def describe(figures: Figures) -> str:
    return "  ".join(f"{name} {value}" for name, value in columns_of(figures).items())


def columns_of(figures: Figures) -> dict[str, str]:
    share = "-"
    if figures.expected:  # Rounded down, so that 100% means all.
        share = f"{min(1000, 1000 * figures.received // figures.expected) / 10:.1f}%"
    columns = {
        "target": f"{figures.target:,}",
        "active": f"{figures.active:,}",
        "dropped": f"{figures.dropped:,}",
        "published": f"{figures.published:,}",
        "publish errors": f"{figures.publish_errors:,}",
        "received": f"{figures.received:,} ({share})",
    }
    for name, value in (("p50", figures.p50_ms), ("p95", figures.p95_ms), ("p99", figures.p99_ms)):
        columns[name] = "-" if value is None else f"{value:,.1f} ms"
    if figures.server_memory_mb is not None:
        columns["server"] = f"{figures.server_cpu_percent:.0f}% CPU, {figures.server_memory_mb:,.0f} MB"
    return columns
