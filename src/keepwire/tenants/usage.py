"""Usage in the store, and its report."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence
from datetime import date, timedelta
from typing import NamedTuple

from sqlalchemy import delete, func, select

from keepwire.tenants.meter import MESSAGES, PEAK_CONNECTIONS, Line, Sheet
from keepwire.tenants.schema import usage
from keepwire.tenants.store import Store

KEPT = timedelta(days=400)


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


def forget_old(store: Store, today: str) -> None:
    with store.write() as db:
        db.execute(delete(usage).where(usage.c.day < str(date.fromisoformat(today) - KEPT)))


def report(
    store: Store, account: str | None, app: str | None, since: date | None, until: date | None
) -> list[Usage]:
    if not f"{account}{app}".isprintable():
        return []  # PostgreSQL would refuse to look for a NUL.
    line = usage.c.day, usage.c.account, usage.c.app, usage.c.metric
    query = select(*line, func.sum(usage.c.amount), func.max(usage.c.amount)).group_by(*line).order_by(*line)
    query = query.where(usage.c.day.between(str(since or date.min), str(until or date.max)))
    if account is not None:
        query = query.where(usage.c.account == account)
    if app is not None:
        query = query.where(usage.c.app == app)
    days: dict[tuple[str, str, str], dict[str, int]] = {}
    with store.read() as db:
        for day, owner, app_id, metric, total, highest in db.execute(query):
            amounts = days.setdefault((day, owner, app_id), {MESSAGES: 0, PEAK_CONNECTIONS: 0})
            # Every worker sees the whole cluster's connections, so peaks do not add up.
            amounts[metric] = int(highest if metric.startswith("peak_") else total)
    return [
        Usage(date.fromisoformat(day), owner or None, app_id, amounts)
        for (day, owner, app_id), amounts in days.items()
    ]


def metrics_in(rows: Iterable[Usage]) -> list[str]:
    always = [MESSAGES, PEAK_CONNECTIONS]
    return always + sorted({metric for row in rows for metric in row.amounts}.difference(always))


def as_csv(rows: Sequence[Usage]) -> str:
    metrics, text = metrics_in(rows), io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["day", "account", "app", *metrics])
    for row in rows:
        amounts = (row.amounts.get(metric, 0) for metric in metrics)
        writer.writerow([row.day, _not_a_formula(row.account or ""), _not_a_formula(row.app), *amounts])
    return text.getvalue()


def _not_a_formula(cell: str) -> str:
    """Where the comma is the decimal mark, a spreadsheet starts a new cell at a semicolon too."""
    return re.sub(r'(^|;)(?=[\s"]*[-=+@])', r"\1'", cell)
