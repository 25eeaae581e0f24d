"""What became of deliveries: counters, recent reports, and the lost ones that can be retried by hand."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, KeysView
from typing import Any, Generic, TypeVar

from msgspec.structs import asdict, replace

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
    "evicted_reports",
    "evicted_retries",
)
MAX_REPORTS = 50  # For each app.
MAX_REPORTED_APPS = 200
MAX_LISTED_LOST = 500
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

    def put(self, owner: str, key: str, value: T, size: int) -> dict[str, T]:
        """Returns the entries that had to go."""
        self.remove(key)
        self._entries[key] = value, owner, size
        self._keys.setdefault(owner, {})[key] = None
        self._budget.add(owner, size)
        evicted = {}
        while self._budget.over:
            oldest = next(iter(self._keys[self._budget.largest()]))
            evicted[oldest] = self._entries[oldest][0]
            self.remove(oldest)
        return evicted

    def remove(self, key: str) -> None:
        if key in self._entries:
            _, owner, size = self._entries.pop(key)
            self._budget.add(owner, -size)
            del self._keys[owner][key]
            if not self._keys[owner]:
                del self._keys[owner]


class DeliveryLog:
    def __init__(
        self,
        owner_of: Callable[[str], str],
        lost_bytes: Budget[str],
        save: Callable[[str, str, Delivery | None], None],
    ) -> None:
        """`save` is given the owner, the id and the copy of a lost delivery, or None once it is gone."""
        self._owner_of, self._save = owner_of, save
        self._counters: dict[str, dict[str, int]] = {}
        self._reports: _Recent[OrderedDict[str, Report]] = _Recent(Budget(MAX_REPORTED_APPS))  # By app.
        self._lost: _Recent[Delivery] = _Recent(lost_bytes)
        self._captured: dict[str, Tally] = {}

    def count(self, app_id: str, counter: str, times: int = 1) -> None:
        counters = self._counters.setdefault(app_id, {})
        counters[counter] = counters.get(counter, 0) + times
        self._captured.pop(app_id, None)

    def count_unjournaled(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            self.count(delivery.app, "unjournaled")

    def report(self, delivery: Delivery, status: Status, outcome: AttemptResult | None = None) -> Report:
        """Without an outcome the last one stays, or a receiver that hangs would seldom show its cause."""
        reports = self._reports_of(delivery.app)
        if outcome is None:
            last = reports.get(delivery.id) or delivery.ending
            outcome = AttemptResult(last.http_status, last.error) if last else _NO_ATTEMPT
        report = reports[delivery.id] = _report(delivery, status, outcome)
        reports.move_to_end(delivery.id)
        if len(reports) > MAX_REPORTS:
            reports.popitem(last=False)
            self.count(delivery.app, "evicted_reports")
        return report

    def close(self, delivery: Delivery, status: Status, outcome: AttemptResult) -> None:
        ending = self.report(delivery, status, outcome)
        self.count(delivery.app, status)
        if status != "delivered":
            self.keep(replace(delivery, ending=ending))

    def keep(self, delivery: Delivery, *, is_saved: bool = False) -> None:
        owner = self._owner_of(delivery.app)
        self._counters.setdefault(delivery.app, {})
        if not is_saved:
            self._save(owner, delivery.id, delivery)
        for evicted in self._lost.put(owner, delivery.id, delivery, delivery.size).values():
            self.release(evicted)
            self.count(evicted.app, "evicted_retries")

    def release(self, delivery: Delivery) -> None:
        self._lost.remove(delivery.id)
        self._save(self._owner_of(delivery.app), delivery.id, None)

    def find_lost(self, app_id: str, delivery_id: str) -> Delivery | None:
        delivery = self._lost.get(delivery_id)
        return delivery if delivery and delivery.app == app_id else None

    def lost(self, app_id: str) -> list[Delivery]:
        """Oldest first."""
        return [each for each in self._lost.values() if each.app == app_id]

    def keep_only(self, app_ids: KeysView[str]) -> None:
        if not (deleted := self._counters.keys() - app_ids):
            return
        for app_id in deleted:
            del self._counters[app_id]
            self._reports.remove(app_id)
            self._captured.pop(app_id, None)
        for delivery in [each for each in self._lost.values() if each.app in deleted]:
            self.release(delivery)

    def counters(self, app_id: str) -> dict[str, int]:
        return dict.fromkeys(COUNTERS, 0) | self._counters.get(app_id, {})

    def reports(self, app_id: str) -> list[dict[str, Any]]:
        """Newest first: the recent ones, and then older ones that can still be retried."""
        recent = self._reports.get(app_id) or OrderedDict()
        older = [each.ending for each in self.lost(app_id) if each.ending and each.id not in recent]
        return [
            asdict(report)
            | {
                "events": list(report.events),
                "retryable": report.status == "retrying" or bool(self._lost.get(report.id)),
            }
            for report in reversed([*older[-MAX_LISTED_LOST:], *recent.values()])
        ]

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
                ending = delivery.ending or _report(delivery, "failed", _NO_ATTEMPT)  # 0.1.0 kept none.
                self.keep(replace(delivery, ending=ending), is_saved=delivery.ending is not None)
            return
        self._counters[record.app] = record.counters.copy()
        if record.reports:
            self._reports_of(record.app).update((report.id, report) for report in record.reports)

    def _reports_of(self, app_id: str) -> OrderedDict[str, Report]:
        self._counters.setdefault(app_id, {})
        reports = self._reports.get(app_id) or OrderedDict()
        self._captured.pop(app_id, None)
        for other, evicted in self._reports.put(self._owner_of(app_id), app_id, reports, 1).items():
            self.count(other, "evicted_reports", len(evicted))
        return reports


def _report(delivery: Delivery, status: Status, outcome: AttemptResult) -> Report:
    return Report(
        id=delivery.id,
        url=delivery.url,
        events=tuple(dict.fromkeys(event.name for event in delivery.events)),
        status=status,
        http_status=outcome.http_status,
        error=outcome.error,
        attempts=delivery.attempts,
        time=time.time(),
    )
