"""A few apps each tick: has Redis do what has come due for them, and reports their figures to it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from math import inf
from time import monotonic
from typing import Any

from msgspec import json

from keepwire.broker.redis import timings
from keepwire.broker.redis.quotas import ConnectionQuotas
from keepwire.broker.redis.registration import Registration
from keepwire.broker.redis.replies import Json
from keepwire.broker.redis.wire import Failed
from keepwire.hub.state import Apps, AppState
from keepwire.tenants.directory import Directory

_APPS_A_TICK = 100


class Upkeep:
    def __init__(
        self,
        redis: Registration,
        directory: Directory,
        apps: Apps,
        quotas: ConnectionQuotas,
        figures: Callable[[AppState], Json],
    ) -> None:
        self._redis, self._directory, self._apps = redis, directory, apps
        self._quotas, self._figures = quotas, figures
        self._round: Iterator[AppState] = iter(())
        self._reported: dict[AppState, tuple[str, Json]] = {}

    def tick(self, now: float) -> None:
        due = self._redis.due
        for app_id in list(islice((app_id for app_id in due if due[app_id] <= now), _APPS_A_TICK)):
            del due[app_id]
            self._sweep(app_id, now)
        some = list(islice(self._round, _APPS_A_TICK))
        if len(some) < _APPS_A_TICK:
            self._round = iter(tuple(self._apps.values()))
        for app in some:
            self._report(app)
        if len(self._reported) > len(self._apps):
            self._reported.clear()

    def _sweep(self, app_id: str, now: float) -> None:
        redis = self._redis
        if (policy := self._directory.by_identity.get(app_id)) is None:
            redis.leaves.reported(app_id, inf)
            return
        redis.due[app_id] = now + timings.SWEEP
        redis.attach(app_id)
        cache_ttl = max(1, int(policy.settings.cache_ttl * 1000))
        redis.run(partial(self._swept, app_id), app_id, "sweep", policy.history_size, cache_ttl)
        if app := self._apps.get(app_id):
            self._quotas.changed(app)  # To learn the other nodes' counts, and to follow a new account.

    def _swept(self, app_id: str, until: Any) -> None:
        self._redis.drop_on_failure(until)
        if not isinstance(until, Failed):
            self._redis.leaves.reported(app_id, until)

    def _report(self, app: AppState) -> None:
        redis, report = self._redis, (self._redis.name, self._figures(app))
        if report != self._reported.get(app):
            self._reported[app] = report
            redis.attach(app.id)
            redis.due.setdefault(app.id, monotonic() + timings.SWEEP)
            redis.run(redis.drop_on_failure, app.id, "report", json.encode(report[1]))
