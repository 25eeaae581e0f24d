"""Connection quotas across nodes.

A node first adds a new connection to its count in Redis, and only then learns the others' counts. So of
two nodes that race for the last place, the second sees the first.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from keepwire.broker.redis.registration import Registration
from keepwire.broker.redis.wire import Failed, ignore
from keepwire.hub.state import AppState
from keepwire.net.scheduler import Scheduler


class ConnectionQuotas:
    def __init__(self, redis: Registration, scheduler: Scheduler) -> None:
        self._redis = redis
        self._scheduler = scheduler
        self._reserved: Counter[AppState] = Counter()  # Handshakes under way.
        self._changed: set[AppState] = set()

    def reserve(self, app: AppState, done: Callable[[None], None]) -> None:
        self._reserved[app] += 1
        self._exchange_counts(app, done)

    def release(self, app: AppState) -> None:
        self._reserved[app] -= 1
        if not self._reserved[app]:
            del self._reserved[app]
        self.changed(app)

    def changed(self, app: AppState) -> None:
        if not self._changed:
            self._scheduler.soon(self._flush)
        self._changed.add(app)

    def _flush(self) -> None:
        changed, self._changed = self._changed, set()
        for app in changed:
            self._exchange_counts(app, ignore)

    def _exchange_counts(self, app: AppState, done: Callable[[None], None]) -> None:
        redis = self._redis
        if not redis.registered:
            done(None)  # What the others had when we last heard is the best that we know.
            return
        own = app.id, app.policy.quota.identity, len(app.clients) + self._reserved[app]
        redis.lanes[app.id].call(partial(self._counted, app, done), *redis.nodes_command("connections", *own))

    def _counted(self, app: AppState, done: Callable[[None], None], others: Any) -> None:
        self._redis.drop_on_failure(others)
        if not isinstance(others, Failed):
            app.policy.count_elsewhere(*others)
        done(None)
