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
    "active_streams": "Log streams with a line in the last hour",
    "max_streams": "The budget of active log streams",
    "new_streams_today": "Log streams admitted since 00:00 UTC",
    "max_new_streams": "The budget of new log streams a day",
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


async def ask_intake(settings: Settings, request: Json, patience: float = ANSWER_TIMEOUT) -> Json:
    """A failure has "error"."""
    path, cause = settings.data_dir / "run" / "intake.sock", "it is busy"
    try:
        async with asyncio.timeout(patience):
            while True:
                try:
                    return await ask_async(path, request)
                except OSError as error:
                    cause = error.strerror or cause
                await asyncio.sleep(0.1)  # In an upgrade, its successor is about to answer.
    except TimeoutError:
        return {"error": f"the intake does not answer: {cause}"}


async def intake_quotas(settings: Settings) -> list[tuple[str, str, int, int]]:
    """The budgets that usage does not show, for the operator's webhooks. Empty while the intake is away."""
    return [tuple(quota) for quota in (await ask_intake(settings, {"command": "quotas"})).get("quotas", ())]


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
            if tables := stats.get("tables"):  # In an upgrade, the intake may be of an earlier release.
                self._gauge("tables_bytes", "Memory set aside for known series and streams", tables["used"])
                self._gauge("tables_limit_bytes", "The part of max_memory that is for them", tables["limit"])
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
                    if name in app:
                        self._gauge(name, meaning, app[name], app_id=app["app_id"])
                for agent in app.get("agents", ()):
                    self._add_agent(agent, app)
        return iter(self._families.values())

    def _add_backend(self, backend: Json) -> None:
        self._count("backend_restarts", "Its restarts", backend["restarts"], backend=backend["name"])
        for key, (name, meaning) in _BACKEND_GAUGES.items():
            if backend[key] is not None:
                self._gauge(f"backend_{name}", meaning, backend[key], backend=backend["name"])

    def _add_agent(self, agent: Json, app: Json) -> None:
        labels = {"app_id": app["app_id"], "token": agent["id"], "name": agent["name"] or agent["id"]}
        self._gauge("token_requests", "A token's requests a minute", agent["requests_per_minute"], **labels)
        refusals = agent["refusals_per_minute"]
        self._gauge(
            "token_refusals", "Its refusals a minute, but for those that are our fault", refusals, **labels
        )
        self._gauge("token_last_used_timestamp_seconds", "Its last request", agent["last_used"], **labels)
        if agent["kind"] == "write":
            due = agent["last_used"] + app["quiet_after"]
            self._gauge(
                "token_due_timestamp_seconds", "When it counts as quiet, unless it is used", due, **labels
            )

    def _add_counts(self, counts: Json, app_id: str) -> None:
        for name, (label, meaning) in _APP_COUNTERS.items():
            for key, value in counts[name].items():
                self._count(name, meaning, value, app_id=app_id, **{label: key})

    def _gauge(self, name: str, meaning: str, value: float, /, **labels: str) -> None:
        family = self._families.setdefault(name, GaugeMetricFamily(f"keepwire_intake_{name}", meaning))
        family.add_sample(family.name, labels, float(value))

    def _count(self, name: str, meaning: str, value: float, **labels: str) -> None:
        family = self._families.setdefault(name, CounterMetricFamily(f"keepwire_intake_{name}", meaning))
        family.add_sample(f"{family.name}_total", labels, value)
