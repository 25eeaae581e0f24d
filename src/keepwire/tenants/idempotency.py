"""Idempotency keys of the REST API. Every method blocks, and raises StoreError.

A request claims its key, runs, and leaves its answer. Its change marks the claim as applied in the same
transaction. So whenever a console dies, the next one knows whether the request may run again.
"""

import secrets
import time
from contextvars import ContextVar
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, select, update

from keepwire.tenants.errors import Conflict
from keepwire.tenants.schema import idempotency_keys as table
from keepwire.tenants.store import Store

KEPT = 7 * 86400
ABANDONED_AFTER = 30
OPERATOR = ""
_MOST_BYTES, _MOST_OPERATOR_BYTES = 4 * 1024 * 1024, 64 * 1024 * 1024
_ROW_BYTES = 500


class Claim(NamedTuple):
    id: str
    owner: str
    attempt: str


class Earlier(NamedTuple):
    """A request that has the key already."""

    request: str
    is_abandoned: bool  # Its change was made, but it never answered.
    answer: bytes | None


current_claim: ContextVar[Claim | None] = ContextVar("current_claim", default=None)


def mark_applied(db: Connection) -> None:
    """Call it in each transaction that makes a request's change."""
    if claim := current_claim.get():
        own = update(table).filter_by(id=claim.id, attempt=claim.attempt)
        if not db.execute(own.values(applied=True)).rowcount:
            raise Conflict("this request took too long, and a repeat of it has taken its place")


class Keys:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.evictions = 0

    def claim(self, key_id: str, owner: str, request: str) -> Claim | Earlier:
        now, attempt = time.time(), secrets.token_hex(8)
        row = {"id": key_id, "owner": owner, "request": request, "attempt": attempt, "applied": False}
        unfinished = table.c.answer.is_(None) & ~table.c.applied & (table.c.created < now - ABANDONED_AFTER)
        with self._store.write() as db:
            db.execute(delete(table).where(table.c.created < now - KEPT))
            db.execute(delete(table).where(table.c.id == key_id, unfinished))
            insert = self._store.upsert(table).values(created=now, size=_ROW_BYTES, **row)
            db.execute(insert.on_conflict_do_nothing())
            found = db.execute(select(table).filter_by(id=key_id)).first()
        if found is None:  # Its holder has just given it up.
            return Earlier(request, False, None)
        if found.attempt == attempt:
            return Claim(key_id, owner, attempt)
        return Earlier(found.request, found.created < now - ABANDONED_AFTER, found.answer)

    def finish(self, claim: Claim, answer: bytes, succeeded: bool) -> None:
        """A request that failed and changed nothing leaves its key free."""
        own = (table.c.id == claim.id) & (table.c.attempt == claim.attempt)
        with self._store.write() as db:
            if not succeeded:
                db.execute(delete(table).where(own, ~table.c.applied))
            db.execute(update(table).where(own).values(answer=answer, size=_ROW_BYTES + len(answer)))
            self._make_room(db, claim.owner)

    def _make_room(self, db: Connection, owner: str) -> None:
        own = table.c.owner == owner
        count, size = db.execute(select(func.count(), func.sum(table.c.size)).where(own)).one()
        if (size or 0) > (_MOST_OPERATOR_BYTES if owner == OPERATOR else _MOST_BYTES):
            oldest = select(table.c.id).where(own).order_by(table.c.created).limit(1 + count // 10)
            self.evictions += db.execute(delete(table).where(table.c.id.in_(oldest))).rowcount
