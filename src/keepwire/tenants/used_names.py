"""The ids and names that apps and accounts have had, so that the next to have one gets another identity."""

import secrets
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, false, func, insert, select, update

from keepwire.settings.identity import INCARNATIONS, identity_of
from keepwire.tenants.schema import used_names
from keepwire.tenants.store import Store


class Holder(NamedTuple):
    """Whose records a name stands for: its present holder's, or while it has none, every earlier one's."""

    name: str
    identity: str | None

    def is_in(self, column: ColumnElement[str]) -> ColumnElement[bool]:
        if not self.name.isprintable():
            return false()  # PostgreSQL would refuse to look for a NUL.
        if self.identity is not None:
            return column == self.identity
        prefix, length = f"{self.name}~", len(identity_of(self.name, 1))
        later = (func.substr(column, 1, len(prefix)) == prefix) & (func.length(column) == length)
        return (column == self.name) | later


def claim(db: Connection, kind: str, name: str) -> int:
    """Returns the incarnation of a new entry. It is random, so that a restored store cannot repeat it."""
    return 1 + secrets.randbelow(INCARNATIONS - 1) if _note(db, kind, name, deleted=False) else 0


def retire(db: Connection, kind: str, name: str) -> None:
    _note(db, kind, name, deleted=True)


def note_fixed(store: Store, db: Connection, kind: str, names: Collection[str]) -> list[str]:
    """Notes the names in the settings. Returns, once, those that were last a deleted entry's."""
    query = select(used_names.c.name, used_names.c.deleted).filter_by(kind=kind)
    known = {name: deleted for name, deleted in db.execute(query) if name in names}
    for name in sorted(names):  # Another node may be noting them too, and must not deadlock with us.
        if name not in known and name.isprintable():  # No stored entry can have any other.
            db.execute(
                store.upsert(used_names).values(kind=kind, name=name, deleted=False).on_conflict_do_nothing()
            )
    inherited = [name for name, deleted in known.items() if deleted]
    for name in inherited:
        db.execute(update(used_names).filter_by(kind=kind, name=name).values(deleted=False))
    return inherited


def _note(db: Connection, kind: str, name: str, *, deleted: bool) -> bool:
    """Returns whether the name was known."""
    known = db.execute(delete(used_names).filter_by(kind=kind, name=name)).rowcount
    db.execute(insert(used_names).values(kind=kind, name=name, deleted=deleted))
    return bool(known)
