"""Usage in the store, and its report."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date
from itertools import chain, islice
from typing import NamedTuple

from sqlalchemy import delete, func, select

from keepwire.settings.identity import name_in
from keepwire.settings.intake import DAILY_BUDGETS
from keepwire.tenants.meter import MESSAGES, PEAK_CONNECTIONS, Line, Sheet
from keepwire.tenants.schema import usage
from keepwire.tenants.store import Store
from keepwire.tenants.used_names import Holder

DAYS_KEPT = 400
_ALWAYS = MESSAGES, PEAK_CONNECTIONS
_BATCH = 500


class Usage(NamedTuple):
    """One app's day. `amounts` always has "messages" and "peak_connections"."""

    day: date
    account: str | None
    app: str
    amounts: dict[str, int]


def record(store: Store, sheet: Sheet, lines: Iterable[tuple[Line, int]]) -> None:
    rows = [
        {
            "day": sheet.day,
            "run": sheet.run,
            "metric": metric,
            "account": account,
            "app": app,
            "amount": amount,
        }
        for (metric, account, app), amount in lines
    ]
    if rows:
        insert = store.upsert(usage)
        amount = insert.excluded.amount
        upsert = insert.on_conflict_do_update(
            index_elements=list(usage.primary_key), set_={"amount": amount}, where=usage.c.amount < amount
        )
        with store.write() as db:
            db.execute(upsert, rows)


def messages_by_account(store: Store, day: str, except_runs: Collection[str]) -> list[tuple[Line, int]]:
    query = (
        select(usage.c.account, func.sum(usage.c.amount))
        .where(usage.c.day == day, usage.c.metric == MESSAGES, usage.c.run.not_in(except_runs))
        .group_by(usage.c.account)
        .order_by(usage.c.account)
    )
    with store.read() as db:
        return [((MESSAGES, account, ""), int(amount)) for account, amount in db.execute(query) if account]


def telemetry_by_app(store: Store, day: str, except_runs: Collection[str]) -> list[tuple[Line, int]]:
    line = usage.c.metric, usage.c.account, usage.c.app
    query = (
        select(*line, func.sum(usage.c.amount))
        .where(usage.c.day == day, usage.c.metric.in_(DAILY_BUDGETS), usage.c.run.not_in(except_runs))
        .group_by(*line)
        .order_by(*line)
    )
    with store.read() as db:
        return [((metric, account, app), int(amount)) for metric, account, app, amount in db.execute(query)]


def totals(store: Store, day: str, account: str | None = None) -> list[tuple[Line, int]]:
    """Of what adds up, so without the peaks. `account` is an identity."""
    line = usage.c.metric, usage.c.account, usage.c.app
    query = select(*line, func.sum(usage.c.amount)).filter_by(day=day).group_by(*line)
    query = query.where(
        ~usage.c.metric.startswith("peak_"), *([usage.c.account == account] if account else [])
    )
    with store.read() as db:
        return [((metric, owner, app), int(amount)) for metric, owner, app, amount in db.execute(query)]


def forget_old(store: Store, today: str) -> None:
    """Counts the days that have usage, not the calendar's, so that a clock far ahead cannot erase them."""
    earlier = select(usage.c.day).distinct().where(usage.c.day < today).order_by(usage.c.day.desc())
    with store.read() as db:
        newest_unwanted = db.scalar(earlier.offset(DAYS_KEPT).limit(1))
    if newest_unwanted:
        with store.write() as db:
            db.execute(delete(usage).where(usage.c.day <= newest_unwanted))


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


def in_batches(rows: Iterable[Usage]) -> Iterator[list[Usage]]:
    rest = iter(rows)
    while batch := list(islice(rest, _BATCH)):
        yield batch


def as_csv(rows: Iterable[Usage], metrics: Sequence[str]) -> Iterator[str]:
    yield _csv_lines([["day", "account", "app", *metrics]])
    for batch in in_batches(rows):
        yield _csv_lines(
            [row.day, _not_a_formula(row.account or ""), _not_a_formula(row.app)]
            + [row.amounts.get(metric, 0) for metric in metrics]
            for row in batch
        )


def _csv_lines(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue()


def _not_a_formula(cell: str) -> str:
    """Where the comma is the decimal mark, a spreadsheet starts a new cell at a semicolon too."""
    return re.sub(r'(^|;)(?=[\s"]*[-=+@])', r"\1'", cell)
