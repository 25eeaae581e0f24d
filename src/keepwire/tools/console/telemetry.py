"""The console's questions to this machine's intake, and the intake's figures in Prometheus's format."""

import asyncio
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from keepwire.settings.server import Settings
from keepwire.system.control import ask_async
from keepwire.tools.console.workers import ANSWER_TIMEOUT, Json

_APP_GAUGES = {
    "active_series": "Series with a sample in the last hour",
    "max_series": "The budget of active series",
    "new_series_today": "Series admitted since 00:00 UTC",
    "max_new_series": "The budget of new series a day",
}
_APP_COUNTERS = {
    "taken": ("unit", "What the back ends took"),
    "left_out": ("cause", "Series and lines left out of requests that succeeded"),
    "refusals": ("cause", "Refused requests"),
    "refused_bytes": ("cause", "Bytes of refused requests"),
}
_BACKEND_GAUGES = {
    "up": ("up", "Whether its /metrics answered"),
    "memory": ("memory_bytes", "Its resident memory"),
    "memory_limit": ("memory_limit_bytes", "The memory that it may use"),
    "unfiltered_labels": ("unfiltered_labels", "Whether a flag makes it ignore tenants on label queries"),
}


async def ask_intake(settings: Settings, request: Json) -> Json:
    """A failure has "error"."""
    path, cause = settings.data_dir / "run" / "intake.sock", "it is busy"
    try:
        async with asyncio.timeout(ANSWER_TIMEOUT):
            while True:
                try:
                    return await ask_async(path, request)
                except OSError as error:
                    cause = error.strerror or cause
                await asyncio.sleep(0.1)  # In an upgrade, its successor is about to answer.
    except TimeoutError:
        return {"error": f"the intake does not answer: {cause}"}


async def intake_metrics(settings: Settings) -> bytes:
    if not settings.intake:
        return b""
    stats = await ask_intake(settings, {"command": "stats"})
    return await asyncio.to_thread(generate_latest, _Families(stats))


class _Families(Collector):
    def __init__(self, stats: Json) -> None:
        self._stats = stats
        self._families: dict[str, Metric] = {}

    def collect(self) -> Iterator[Metric]:
        stats, self._families = self._stats, {}
        self._gauge("up", "Whether the intake answered", "error" not in stats)
        if "error" not in stats:
            self._gauge("connections", "Open connections", stats["connections"])
            self._gauge("held_bytes", "Bodies in memory", stats["held_bytes"])
            self._count("save_failures", "Failures to save or read known series", stats["save_failures"])
            if redis := stats["redis"]:
                self._gauge("redis_up", "Whether series and rates are shared", redis["up"])
                self._count("redis_failures", "Decisions made without Redis", redis["failures"])
            for backend in stats["backends"]:
                self._add_backend(backend)
            self._add_counts(stats["without_token"], "")
            for app in stats["apps"]:
                self._add_counts(app, app["app_id"])
                for name, meaning in _APP_GAUGES.items():
                    self._gauge(name, meaning, app[name], app_id=app["app_id"])
        return iter(self._families.values())

    def _add_backend(self, backend: Json) -> None:
        self._count("backend_restarts", "Its restarts", backend["restarts"], backend=backend["name"])
        for key, (name, meaning) in _BACKEND_GAUGES.items():
            if backend[key] is not None:
                self._gauge(f"backend_{name}", meaning, backend[key], backend=backend["name"])

    def _add_counts(self, counts: Json, app_id: str) -> None:
        for name, (label, meaning) in _APP_COUNTERS.items():
            for key, value in counts[name].items():
                self._count(name, meaning, value, app_id=app_id, **{label: key})

    def _gauge(self, name: str, meaning: str, value: float, **labels: str) -> None:
        family = self._families.setdefault(name, GaugeMetricFamily(f"keepwire_intake_{name}", meaning))
        family.add_sample(family.name, labels, float(value))

    def _count(self, name: str, meaning: str, value: float, **labels: str) -> None:
        family = self._families.setdefault(name, CounterMetricFamily(f"keepwire_intake_{name}", meaning))
        family.add_sample(f"{family.name}_total", labels, value)
