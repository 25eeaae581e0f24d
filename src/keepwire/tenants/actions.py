"""The log of admin actions."""

import time
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select

from keepwire.tenants.schema import actions

KEPT = 10_000


class AdminAction(NamedTuple):
    id: int
    time: float
    actor: str
    action: str  # Such as "app.create".
    target: str
    account: str | None
    detail: str


def record(db: Connection, actor: str, action: str, target: str, account: str | None, detail: str) -> None:
    row = {"actor": actor, "action": action, "target": target, "detail": detail}
    row = {name: text[:1000] if text.isprintable() else ascii(text[:1000]) for name, text in row.items()}
    added = insert(actions).values(time=time.time(), account=account, **row).returning(actions.c.id)
    if db.execute(added).scalar_one() > KEPT:
        # For each actor, so that a busy tenant cannot push out what anyone else has done.
        own = actions.c.actor == row["actor"]
        newest_unwanted = select(actions.c.id).where(own).order_by(actions.c.id.desc()).offset(KEPT).limit(1)
        db.execute(delete(actions).where(own, actions.c.id <= newest_unwanted.scalar_subquery()))


def latest(db: Connection, account: str | None, limit: int, before: int | None) -> list[AdminAction]:
    query = select(actions).order_by(actions.c.id.desc()).limit(max(0, min(limit, KEPT)))
    if account is not None:
        query = query.where(actions.c.account == account)
    if before is not None:
        query = query.where(actions.c.id < before)
    return [AdminAction(*row) for row in db.execute(query)]
