"""What became of deliveries: counters, recent reports, and the lost ones that can be retried by hand."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import asdict

from keepwire.webhooks.client import AttemptResult
from keepwire.webhooks.records import Delivery, Lost, Report, Status, Tally

COUNTERS = ("delivered", "failed_attempts", "failed", "refused", "dropped", "abandoned", "unjournaled")
MAX_REPORTS = 50  # For each app.
MAX_REPORTED_APPS = 200
MAX_LOST_BYTES = 1024 * 1024
_NO_ATTEMPT = AttemptResult()


class DeliveryLog:
    def __init__(self) -> None:
        self._counters: dict[str, dict[str, int]] = {}
        # These are in order of last change, and lose their oldest.
        self._reports: OrderedDict[str, OrderedDict[str, Report]] = OrderedDict()
        self._lost: OrderedDict[str, Delivery] = OrderedDict()
        self._lost_bytes = 0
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
        self._lost_bytes -= delivery.size
        return self._lost.pop(delivery_id)

    def counters(self, app_id: str) -> dict[str, int]:
        return dict.fromkeys(COUNTERS, 0) | self._counters.get(app_id, {})

    def reports(self, app_id: str) -> list[dict[str, Any]]:
        reports = self._reports.get(app_id) or OrderedDict()
        return [asdict(report) | {"events": list(report.events)} for report in reversed(reports.values())]

    def capture(self) -> Iterator[tuple[str, Tally | Lost]]:
        yield "webhook-lost", Lost(tuple(self._lost.values()))
        for app_id in self._counters:
            if app_id not in self._captured:
                reports = tuple(self._reports[app_id].values()) if app_id in self._reports else ()
                self._captured[app_id] = Tally(app_id, self._counters[app_id].copy(), reports)
            yield f"webhook-tally:{app_id}", self._captured[app_id]

    def restore(self, record: Tally | Lost) -> None:
        if isinstance(record, Lost):
            for delivery in record.deliveries:
                self._keep(delivery)
            return
        self._counters[record.app] = record.counters.copy()
        if record.reports:
            self._reports[record.app] = OrderedDict([(report.id, report) for report in record.reports])

    def _reports_of(self, app_id: str) -> OrderedDict[str, Report]:
        self._captured.pop(app_id, None)
        if app_id not in self._reports:
            self._counters.setdefault(app_id, {})
            self._reports[app_id] = OrderedDict()
            if len(self._reports) > MAX_REPORTED_APPS:
                self._captured.pop(self._reports.popitem(last=False)[0], None)
        self._reports.move_to_end(app_id)
        return self._reports[app_id]

    def _keep(self, delivery: Delivery) -> None:
        self._lost[delivery.id] = delivery
        self._lost_bytes += delivery.size
        while self._lost_bytes > MAX_LOST_BYTES:
            self._lost_bytes -= self._lost.popitem(last=False)[1].size
