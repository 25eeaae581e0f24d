"""The log of admin actions."""

import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from keepwire.settings.identity import name_in
from keepwire.tenants.schema import actions
from keepwire.tenants.used_names import Holder

KEPT = 10_000
_LABELLED_AT_ONCE = 200
_TOKEN = re.compile(r" \(token \w+\)$")
RESET = " reset"  # After a setting that was put back to its default.
_RESET_IN_0_1_0 = re.compile(r"=None(?=, |$)")


class AdminAction(NamedTuple):
    id: int
    time: float
    actor: str
    action: str  # Such as "app.create".
    target: str
    account: str | None
    detail: str


def record(db: Connection, actor: str, action: str, target: str, account: str | None, detail: str) -> None:
    """`account` is an identity."""
    row = {"actor": actor, "action": action, "target": target, "detail": detail}
    row = {name: text[:1000] if text.isprintable() else ascii(text[:1000]) for name, text in row.items()}
    # The log is trimmed per actor, so that a busy tenant cannot push out what anyone else has done.
    # An actor's tokens share its limit; otherwise each new token would get a limit of its own.
    owner = _TOKEN.sub("", row["actor"])
    added = insert(actions).values(time=time.time(), account=account, trimmed_with=owner, **row)
    if db.execute(added.returning(actions.c.id)).scalar_one() > KEPT:
        _label_older_rows(db)
        own = actions.c.trimmed_with == owner
        newest_unwanted = select(actions.c.id).where(own).order_by(actions.c.id.desc()).offset(KEPT).limit(1)
        db.execute(delete(actions).where(own, actions.c.id <= newest_unwanted.scalar_subquery()))


def _label_older_rows(db: Connection) -> None:
    """Not done once in a migration, because 0.1.0 may write to the store again."""
    unlabelled = select(actions.c.id, actions.c.actor).where(actions.c.trimmed_with.is_(None))
    rows = db.execute(unlabelled.limit(_LABELLED_AT_ONCE))
    if labels := [{"row": number, "trimmed_with": _TOKEN.sub("", actor)} for number, actor in rows]:
        db.execute(update(actions).where(actions.c.id == bindparam("row")), labels)


def describe(values: Mapping[str, Any]) -> str:
    """The settings' names, with their values where those cannot hold a secret."""

    def shown(name: str, value: object) -> str:
        if value is None:
            return name + RESET
        if isinstance(value, list | tuple | dict) or "secret" in name or "token" in name:
            return name
        return f"{name}={str(value).lower() if isinstance(value, bool) else value}"

    return ", ".join(map(shown, values, values.values()))


def latest(db: Connection, account: Holder | None, limit: int, before: int | None) -> list[AdminAction]:
    columns = (actions.c[name] for name in AdminAction._fields)
    query = select(*columns).order_by(actions.c.id.desc()).limit(max(0, min(limit, KEPT)))
    if account is not None:
        query = query.where(account.is_in(actions.c.account))
    if before is not None:
        query = query.where(actions.c.id < before)
    return [
        AdminAction(*row)._replace(
            account=row.account and name_in(row.account), detail=_RESET_IN_0_1_0.sub(RESET, row.detail)
        )
        for row in db.execute(query)
    ]
