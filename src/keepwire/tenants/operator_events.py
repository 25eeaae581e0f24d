"""What the operator is told about tenants, and the queue in the store from which it is sent.

An event's id follows from its cause. So it is queued once, however many consoles see that, and however often.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from sqlalchemy import delete, func, select, update

from keepwire.settings.server import Settings
from keepwire.tenants.errors import NotFound
from keepwire.tenants.meter import day_of
from keepwire.tenants.schema import operator_webhooks as table
from keepwire.tenants.standing import CONNECTIONS, Quota, Standing, billing_url, grace_end, state_of
from keepwire.tenants.store import Store

Status = Literal["pending", "delivered", "failed"]

_DAY = 86400
RETRY_FOR = 3 * _DAY
LONGEST_BACKOFF = 3600
MOST_A_DAY = 50  # About one tenant's apps, of which it can make any number.
_KEPT = 30 * _DAY  # After the cause has passed.
_LEASE = 30  # No other console sends an event for this long after one has taken it.
_THRESHOLDS = {"quota.warning": 80, "quota.spent": 100}


class Event(NamedTuple):
    id: str
    owner: str
    fields: dict[str, Any]
    holds_until: float  # While its cause lasts, it must be remembered.


class Delivery(NamedTuple):
    id: str
    created: float
    event: dict[str, Any]
    status: Status
    attempts: int
    answer: str | None


def events_of(
    owner: str, standing: Standing, refused: Collection[tuple[str, str]], settings: Settings, now: float
) -> Iterator[Event]:
    """All that hold now. `refused` has the app ids and causes of recent refusals, which show a brief peak."""
    for name, quota, period, until in _causes(standing, refused, settings.expiry_warning, now):
        cause = (name, owner, period, quota and (quota.name, quota.limit, quota.app))
        fields = {
            "name": name,
            "account": _describe(standing, settings, now),
            "quota": quota and quota._asdict(),
        }
        yield Event(hashlib.sha256(json.dumps(cause).encode()).hexdigest()[:24], owner, fields, until)


def _causes(
    standing: Standing, refused: Collection[tuple[str, str]], warning: float, now: float
) -> Iterator[tuple[str, Quota | None, str, float]]:
    for quota in standing.quotas:
        if quota.name != CONNECTIONS:
            names = [
                name for name, share in _THRESHOLDS.items() if 0 < 100 * quota.used >= share * quota.limit
            ]
        else:
            apps, cause = (
                ([quota.app], "app_connections") if quota.app else (standing.apps, "plan_connections")
            )
            is_full = 0 < quota.used >= quota.limit or any((app, cause) in refused for app in apps)
            names, quota = ["connections.full"] * is_full, quota._replace(used=max(quota.used, quota.limit))
        yield from ((name, quota, day_of(now), now + _DAY) for name in names)
    terms = standing.terms
    if (account := terms.account) and not account.suspended:
        for name, start, end in (
            ("account.expiring", terms.expires_at - warning, terms.expires_at),
            ("account.grace", terms.expires_at, terms.cut_off_at),
            ("account.expired", terms.cut_off_at, terms.cut_off_at + _KEPT),
        ):
            if start <= now < end:
                yield name, None, str(account.expires), end


def _describe(standing: Standing, settings: Settings, now: float) -> dict[str, Any] | None:
    if (account := standing.terms.account) is None:
        return None
    ends = grace_end(account)
    return account.model_dump(mode="json", include={"name", "plan", "expires", "contact", "metadata"}) | {
        "state": state_of(account, now),
        "grace_ends": ends and f"{ends:%Y-%m-%dT%H:%M:%SZ}",
        "billing_url": billing_url(settings, account),
    }


class Queue:
    """Every method blocks, and raises StoreError."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.left_out = 0  # For being over MOST_A_DAY.

    def add(self, events: Iterable[Event], now: float) -> None:
        left_out = 0
        with self._store.write() as db:
            db.execute(delete(table).where(table.c.keep_until < now))
            for place, event in enumerate(events):
                if db.scalar(select(table.c.id).filter_by(id=event.id)):
                    continue
                lately = select(func.count()).where(
                    table.c.owner == event.owner, table.c.created > now - _DAY
                )
                if (event.fields["quota"] or {}).get("app") and (db.scalar(lately) or 0) >= MOST_A_DAY:
                    left_out += 1
                    continue
                row = self._store.upsert(table).values(
                    id=event.id,
                    created=now + place / 1e6,  # So that they leave in this order.
                    owner=event.owner,
                    event=json.dumps(event.fields),
                    status="pending",
                    attempts=0,
                    due=now,
                    retry_until=now + RETRY_FOR,
                    keep_until=event.holds_until + _KEPT,
                )
                db.execute(row.on_conflict_do_nothing())
        self.left_out += left_out

    def take(self, now: float) -> Delivery | None:
        """The one that has been due longest. If no `settle` follows, it becomes due again."""
        query = select(table).where(table.c.due <= now).order_by(table.c.due, table.c.created).limit(1)
        with self._store.read() as db:
            row = db.execute(query).first()
        if row is None:
            return None
        untaken = update(table).filter_by(id=row.id, attempts=row.attempts)
        with self._store.write() as db:
            taken = db.execute(untaken.values(due=now + _LEASE, attempts=row.attempts + 1)).rowcount
        return _delivery(row)._replace(attempts=row.attempts + 1) if taken else None

    def settle(self, delivery: Delivery, delivered: bool, answer: str, now: float) -> None:
        own = update(table).filter_by(id=delivery.id)
        with self._store.write() as db:
            if delivered:
                db.execute(own.values(status="delivered", answer=answer, due=None))
                return
            own = own.filter_by(status="pending")
            backoff = min(2 ** min(delivery.attempts - 1, 20), LONGEST_BACKOFF)
            db.execute(own.values(answer=answer, due=now + backoff))
            db.execute(own.where(table.c.retry_until <= now).values(status="failed", due=None))

    def retry(self, delivery_id: str, now: float) -> None:
        """Sends it next, whatever became of it."""
        again = {"status": "pending", "due": now, "retry_until": now + RETRY_FOR}
        with self._store.write() as db:
            if not (
                delivery_id.isalnum()
                and db.execute(update(table).filter_by(id=delivery_id).values(again)).rowcount
            ):
                raise NotFound("there is no such delivery")

    def latest(self, limit: int, status: Status | None = None) -> list[Delivery]:
        query = select(table).order_by(table.c.created.desc()).limit(limit)
        with self._store.read() as db:
            return list(map(_delivery, db.execute(query.filter_by(status=status) if status else query)))

    def undelivered(self) -> Counter[str]:
        """By status."""
        query = (
            select(table.c.status, func.count()).where(table.c.status != "delivered").group_by(table.c.status)
        )
        with self._store.read() as db:
            return Counter({status: count for status, count in db.execute(query)})  # noqa: C416


def _delivery(row: Any) -> Delivery:
    return Delivery(row.id, row.created, json.loads(row.event), row.status, row.attempts, row.answer)
