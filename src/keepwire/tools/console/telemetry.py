"""The console's questions to this machine's intake, and the intake's figures in Prometheus's format."""

import asyncio

from keepwire.settings.server import Settings
from keepwire.system.control import ask_async
from keepwire.tools.console.exposition import Exposition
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


async def intake_metrics(settings: Settings) -> str:
    if not settings.intake:
        return ""
    stats = await ask_intake(settings, {"command": "stats"})
    return await asyncio.to_thread(lambda: _Families(stats).text())


class _Families(Exposition):
    def __init__(self, stats: Json) -> None:
        super().__init__("intake_")
        self.gauge("up", "Whether the intake answered", "error" not in stats)
        if "error" not in stats:
            self.gauge("connections", "Open connections", stats["connections"])
            self.gauge("held_bytes", "Bodies in memory", stats["held_bytes"])
            if tables := stats.get("tables"):  # In an upgrade, the intake may be of an earlier release.
                self.gauge("tables_bytes", "Memory set aside for known series and streams", tables["used"])
                self.gauge("tables_limit_bytes", "The part of max_memory that is for them", tables["limit"])
            self.count("save_failures", "Failures to save or read known series", stats["save_failures"])
            if redis := stats["redis"]:
                self.gauge("redis_up", "Whether series and rates are shared", redis["up"])
                self.count("redis_failures", "Decisions made without Redis", redis["failures"])
            for backend in stats["backends"]:
                self._add_backend(backend)
            self._add_counts(stats["without_token"], "")
            for app in stats["apps"]:
                self._add_counts(app, app["app_id"])
                for name, meaning in _APP_GAUGES.items():
                    if name in app:
                        self.gauge(name, meaning, app[name], app_id=app["app_id"])
                for agent in app.get("agents", ()):
                    self._add_agent(agent, app)

    def _add_backend(self, backend: Json) -> None:
        self.count("backend_restarts", "Its restarts", backend["restarts"], backend=backend["name"])
        for key, (name, meaning) in _BACKEND_GAUGES.items():
            if backend[key] is not None:
                self.gauge(f"backend_{name}", meaning, backend[key], backend=backend["name"])

    def _add_agent(self, agent: Json, app: Json) -> None:
        labels = {"app_id": app["app_id"], "token": agent["id"], "name": agent["name"] or agent["id"]}
        self.gauge("token_requests", "A token's requests a minute", agent["requests_per_minute"], **labels)
        refusals = agent["refusals_per_minute"]
        self.gauge(
            "token_refusals", "Its refusals a minute, but for those that are our fault", refusals, **labels
        )
        self.gauge("token_last_used_timestamp_seconds", "Its last request", agent["last_used"], **labels)
        if agent["kind"] == "write":
            due = agent["last_used"] + app["quiet_after"]
            self.gauge(
                "token_due_timestamp_seconds", "When it counts as quiet, unless it is used", due, **labels
            )

    def _add_counts(self, counts: Json, app_id: str) -> None:
        for name, (label, meaning) in _APP_COUNTERS.items():
            for key, value in counts[name].items():
                self.count(name, meaning, value, app_id=app_id, **{label: key})
