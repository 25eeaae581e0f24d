"""Usage by the day, for the operator and for tenants."""

from collections.abc import Iterator
from datetime import date
from itertools import chain

from sqlalchemy import func, select

from keepwire.settings.identity import name_in
from keepwire.tenants.meter import MESSAGES, PEAK_CONNECTIONS
from keepwire.tenants.schema import usage
from keepwire.tenants.store import Store
from keepwire.tenants.usage import Usage
from keepwire.tenants.used_names import Holder

_ALWAYS = MESSAGES, PEAK_CONNECTIONS


class Report:
    """Usage, oldest first. Each day is a query of its own, so a slow reader holds little and no lock."""

    def __init__(
        self, store: Store, account: Holder | None, app: Holder | None, since: date | None, until: date | None
    ) -> None:
        self._store = store
        whose = (usage.c.account, account), (usage.c.app, app)
        self._filters = [holder.is_in(column) for column, holder in whose if holder]
        in_time = usage.c.day.between(str(since or date.min), str(until or date.max))
        with store.read() as db:
            found = db.execute(
                select(usage.c.day, usage.c.metric).distinct().where(in_time, *self._filters)
            ).all()
        self.days = sorted({day for day, _ in found})
        self.metrics = [*_ALWAYS, *sorted({metric for _, metric in found}.difference(_ALWAYS))]

    def __iter__(self) -> Iterator[Usage]:
        return chain.from_iterable(map(self._of_day, self.days))

    def _of_day(self, day: str) -> list[Usage]:
        line = usage.c.account, usage.c.app, usage.c.metric
        query = (
            select(*line, func.sum(usage.c.amount), func.max(usage.c.amount)).group_by(*line).order_by(*line)
        )
        apps: dict[tuple[str, str], dict[str, int]] = {}
        with self._store.read() as db:
            for account, app, metric, total, highest in db.execute(
                query.where(usage.c.day == day, *self._filters)
            ):
                amounts = apps.setdefault((account, app), dict.fromkeys(_ALWAYS, 0))
                # Every worker sees the whole cluster's connections, so peaks do not add up.
                amounts[metric] = int(highest if metric.startswith("peak_") else total)
        return [
            Usage(date.fromisoformat(day), name_in(account) or None, name_in(app), amounts)
            for (account, app), amounts in apps.items()
        ]
