"""Usage in the store, and as CSV."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date
from itertools import islice
from typing import NamedTuple

from keepwire.settings.intake import DAILY_BUDGETS
from keepwire.tenants.meter import MESSAGES, Line, Sheet
from keepwire.tenants.tables import Tables

DAYS_KEPT = 400
_BATCH = 500
_RECORD = """
INSERT INTO usage (day, run, metric, account, app, amount)
VALUES (:day, :run, :metric, :account, :app, :amount)
ON CONFLICT (day, metric, account, app, run) DO UPDATE SET amount = excluded.amount
WHERE usage.amount < excluded.amount
"""


class Usage(NamedTuple):
    """One app's day. `amounts` always has "messages" and "peak_connections"."""

    day: date
    account: str | None
    app: str
    amounts: dict[str, int]


def record(tables: Tables, sheet: Sheet, lines: Iterable[tuple[Line, int]]) -> None:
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
        tables.change(_RECORD, rows)


def messages_by_account(tables: Tables, day: str, except_runs: Collection[str]) -> list[tuple[Line, int]]:
    runs, values = _listed("run", except_runs)
    query = f"""
        SELECT account, sum(amount) FROM usage WHERE day = :day AND metric = :metric AND run NOT IN {runs}
        GROUP BY account ORDER BY account
    """
    rows = tables.rows(query, **values, day=day, metric=MESSAGES)
    return [((MESSAGES, account, ""), int(amount)) for account, amount in rows if account]


def telemetry_by_app(tables: Tables, day: str, except_runs: Collection[str]) -> list[tuple[Line, int]]:
    (runs, values), (metrics, more) = _listed("run", except_runs), _listed("metric", DAILY_BUDGETS)
    return _sums(tables, f"metric IN {metrics} AND run NOT IN {runs}", values | more | {"day": day})


def totals(tables: Tables, day: str, account: str | None = None) -> list[tuple[Line, int]]:
    """Of what adds up, so without the peaks. `account` is an identity."""
    condition = "substr(metric, 1, 5) <> 'peak_'" + (" AND account = :account" if account else "")
    return _sums(tables, condition, {"day": day, "account": account or ""})


def forget_old(tables: Tables, today: str) -> None:
    """Counts the days that have usage, not the calendar's, so that a clock far ahead cannot erase them."""
    query = f"SELECT DISTINCT day FROM usage WHERE day < :today ORDER BY day DESC LIMIT 1 OFFSET {DAYS_KEPT}"
    for (newest_unwanted,) in tables.rows(query, today=today):
        tables.change("DELETE FROM usage WHERE day <= :day", [{"day": newest_unwanted}])


def _sums(tables: Tables, condition: str, values: dict[str, str]) -> list[tuple[Line, int]]:
    query = f"""
        SELECT metric, account, app, sum(amount) FROM usage WHERE day = :day AND {condition}
        GROUP BY metric, account, app ORDER BY metric, account, app
    """
    return [
        ((metric, account, app), int(amount)) for metric, account, app, amount in tables.rows(query, **values)
    ]


def _listed(name: str, items: Iterable[str]) -> tuple[str, dict[str, str]]:
    """A list for IN, and its values. PostgreSQL takes no empty list, and nothing here has an empty name."""
    values = {f"{name}{place}": item for place, item in enumerate(["", *items])}
    return f"(:{', :'.join(values)})", values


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
