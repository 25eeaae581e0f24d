"""What became of deliveries: counters, recent reports, and the lost ones that can be retried by hand."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, KeysView
from typing import Any, Generic, TypeVar

from msgspec.structs import asdict

from keepwire.limits.budget import Budget
from keepwire.webhooks.client import AttemptResult
from keepwire.webhooks.records import Delivery, Lost, Report, Status, Tally

COUNTERS = (
    "delivered",
    "failed_attempts",
    "failed",
    "refused",
    "dropped",
    "abandoned",
    "unjournaled",
    "undelayed",
)
MAX_REPORTS = 50  # For each app.
MAX_REPORTED_APPS = 200
_NO_ATTEMPT = AttemptResult()
T = TypeVar("T")


class _Recent(Generic[T]):
    """A table in which, when it is full, whoever holds most loses its oldest."""

    def __init__(self, budget: Budget[str]) -> None:
        self._budget = budget
        self._entries: dict[str, tuple[T, str, int]] = {}  # With the owner and the size.
        self._keys: dict[str, dict[str, None]] = {}  # By owner, oldest first.

    def get(self, key: str) -> T | None:
        return self._entries[key][0] if key in self._entries else None

    def values(self) -> Iterator[T]:
        return (entry[0] for entry in self._entries.values())

    def put(self, owner: str, key: str, value: T, size: int) -> list[str]:
        """Returns the keys that had to go."""
        self.remove(key)
        self._entries[key] = value, owner, size
        self._keys.setdefault(owner, {})[key] = None
        self._budget.add(owner, size)
        evicted = []
        while self._budget.over:
            evicted.append(next(iter(self._keys[self._budget.largest()])))
            self.remove(evicted[-1])
        return evicted

    def remove(self, key: str) -> None:
        if key in self._entries:
            _, owner, size = self._entries.pop(key)
            self._budget.add(owner, -size)
            del self._keys[owner][key]
            if not self._keys[owner]:
                del self._keys[owner]


class DeliveryLog:
    def __init__(self, owner_of: Callable[[str], str], lost_bytes: Budget[str]) -> None:
        self._owner_of = owner_of
        self._counters: dict[str, dict[str, int]] = {}
        self._reports: _Recent[OrderedDict[str, Report]] = _Recent(Budget(MAX_REPORTED_APPS))  # By app.
        self._lost: _Recent[Delivery] = _Recent(lost_bytes)
        self._captured: dict[str, Tally] = {}

    def count(self, app_id: str, counter: str) -> None:
        counters = self._counters.setdefault(app_id, {})
        counters[counter] = counters.get(counter, 0) + 1
        self._captured.pop(app_id, None)

    def count_unjournaled(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            self.count(delivery.app, "unjournaled")

    def report(self, delivery: Delivery, status: Status, outcome: AttemptResult = _NO_ATTEMPT) -> None:
        names = tuple(dict.fromkeys(event.name for event in delivery.events))
        reports = self._reports_of(delivery.app)
        reports[delivery.id] = Report(
            id=delivery.id,
            url=delivery.url,
            events=names,
            status=status,
            http_status=outcome.http_status,
            error=outcome.error,
            attempts=delivery.attempts,
            time=time.time(),
        )
        reports.move_to_end(delivery.id)
        if len(reports) > MAX_REPORTS:
            reports.popitem(last=False)

    def close(self, delivery: Delivery, status: Status, outcome: AttemptResult) -> None:
        self.report(delivery, status, outcome)
        self.count(delivery.app, status)
        if status != "delivered":
            self._keep(delivery)

    def take_lost(self, app_id: str, delivery_id: str) -> Delivery | None:
        delivery = self._lost.get(delivery_id)
        if delivery is None or delivery.app != app_id:
            return None
        self._lost.remove(delivery_id)
        return delivery

    def keep_only(self, app_ids: KeysView[str]) -> None:
        if not (deleted := self._counters.keys() - app_ids):
            return
        for app_id in deleted:
            del self._counters[app_id]
            self._reports.remove(app_id)
            self._captured.pop(app_id, None)
        for delivery in [each for each in self._lost.values() if each.app in deleted]:
            self._lost.remove(delivery.id)

    def counters(self, app_id: str) -> dict[str, int]:
        return dict.fromkeys(COUNTERS, 0) | self._counters.get(app_id, {})

    def reports(self, app_id: str) -> list[dict[str, Any]]:
        reports = self._reports.get(app_id) or OrderedDict()
        return [asdict(report) | {"events": list(report.events)} for report in reversed(reports.values())]

    def capture(self) -> Iterator[tuple[str, Tally | Lost]]:
        yield "webhook-lost", Lost(tuple(self._lost.values()))
        for app_id in self._counters:
            if app_id not in self._captured:
                reports = tuple((self._reports.get(app_id) or {}).values())
                self._captured[app_id] = Tally(app_id, self._counters[app_id].copy(), reports)
            yield f"webhook-tally:{app_id}", self._captured[app_id]

    def restore(self, record: Tally | Lost) -> None:
        if isinstance(record, Lost):
            for delivery in record.deliveries:
                self._keep(delivery)
            return
        self._counters[record.app] = record.counters.copy()
        if record.reports:
            self._reports_of(record.app).update((report.id, report) for report in record.reports)

    def _reports_of(self, app_id: str) -> OrderedDict[str, Report]:
        self._counters.setdefault(app_id, {})
        reports = self._reports.get(app_id) or OrderedDict()
        for changed in (app_id, *self._reports.put(self._owner_of(app_id), app_id, reports, 1)):
            self._captured.pop(changed, None)
        return reports

    def _keep(self, delivery: Delivery) -> None:
        self._lost.put(self._owner_of(delivery.app), delivery.id, delivery, delivery.size)
