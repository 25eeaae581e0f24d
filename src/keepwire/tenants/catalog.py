"""One kind of entry (apps, accounts or plans): those of the settings, and beside them the stored ones."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Generic

from pydantic import ValidationError
from sqlalchemy import Connection, Table, delete, insert, select, update

from keepwire.settings.errors import UNKNOWN, explain
from keepwire.settings.identity import name_in
from keepwire.tenants import used_names
from keepwire.tenants.errors import Conflict, Invalid, NotFound, ReadOnly
from keepwire.tenants.mending import mend
from keepwire.tenants.roster import Entry, parse_entry

_LARGEST_ENTRY = 64 * 1024


class Catalog(Generic[Entry]):
    """As in `Directory`, an entry of the settings hides a stored one of the same name."""

    def __init__(self, model: type[Entry], table: Table, fixed: Iterable[Entry]) -> None:
        self.noun = model.__name__.lower()
        self._model: type[Entry] = model
        self._table = table
        (self._name,) = table.primary_key
        self._has_identity = "incarnation" in model.model_fields
        self.fixed: dict[str, Entry] = {getattr(entry, self._name.name): entry for entry in fixed}

    def texts(self, db: Connection, **where: str) -> dict[str, str]:
        if not all(value.isprintable() for value in where.values()):
            return {}  # No such name is stored, and PostgreSQL would refuse to look for a NUL.
        query = select(self._name, self._table.c.settings).filter_by(**where).order_by(self._name)
        return {name: text for name, text in db.execute(query)}  # noqa: C416

    def find(self, db: Connection, **where: str) -> list[Entry]:
        found = [entry for entry in self.fixed.values() if where.items() <= vars(entry).items()]
        for name, text in self.texts(db, **where).items():
            if name not in self.fixed and (entry := parse_entry(self._model, name, text)):
                found.append(entry)
        return found

    def get(self, db: Connection, name: str) -> Entry:
        for entry in self.find(db, **{self._name.name: name}):
            return entry
        raise self._not_found(name)

    def add(self, db: Connection, values: Mapping[str, Any]) -> Entry:
        values = mend(self._model, values)
        entry, row = self._validate({}, values)
        name = row[self._name.name]
        if name in self.fixed or self.texts(db, **{self._name.name: name}):
            raise Conflict(f'the {self.noun} "{name}" already exists', self._name.name)
        self._check_key(db, row)
        if self._has_identity:
            if name_in(name) != name:
                raise Invalid((self._name.name, "cannot end in ~ and 12 hex digits, as identities do"))
            incarnation = used_names.claim(db, self.noun, name)
            if incarnation and values.get("incarnation") is None:
                entry, row = self._validate({}, {**values, "incarnation": incarnation})
        db.execute(insert(self._table).values(row))
        return entry

    def change(self, db: Connection, name: str, changes: Mapping[str, Any]) -> Entry:
        if changes.get(self._name.name, name) != name:
            raise Invalid((self._name.name, "cannot be changed"))
        if self._has_identity and changes.get("incarnation", 0) is None:
            # A script that clears every setting must not be handed what an earlier holder of the name left.
            changes = {setting: value for setting, value in changes.items() if setting != "incarnation"}
        stored = json.loads(self._own_text(db, name))
        entry, row = self._validate(stored, mend(self._model, changes, stored))
        self._check_key(db, row)
        db.execute(update(self._table).where(self._name == name).values(row))
        return entry

    def remove(self, db: Connection, name: str) -> None:
        self._own_text(db, name)
        db.execute(delete(self._table).where(self._name == name))
        if self._has_identity:
            used_names.retire(db, self.noun, name)

    def _own_text(self, db: Connection, name: str) -> str:
        if name in self.fixed:
            raise ReadOnly(
                f'the {self.noun} "{name}" comes from the settings file or variables; change it there'
            )
        for text in self.texts(db, **{self._name.name: name}).values():
            return text
        raise self._not_found(name)

    def _not_found(self, name: str) -> NotFound:
        return NotFound(f'there is no {self.noun} "{name if name.isprintable() else ascii(name)[1:-1]}"')

    def _check_key(self, db: Connection, row: dict[str, Any]) -> None:
        if "key" in row and any(getattr(e, "id") != row["id"] for e in self.find(db, key=row["key"])):  # noqa: B009
            raise Conflict(f'another app has the key "{row["key"]}"', "key")

    def _validate(self, stored: dict[str, Any], changes: Mapping[str, Any]) -> tuple[Entry, dict[str, Any]]:
        """The changed entry and its row. Whatever a later release stored, and is not changed here, stays."""
        fields = self._model.model_fields
        kept = {name: value for name, value in stored.items() if name not in changes}
        given = {name: value for name, value in changes.items() if value is not None or name not in fields}
        try:
            self._model.model_validate(kept | given)
        except ValidationError as error:
            problems = [
                explained
                for explained, problem in zip(explain(error, self._model), error.errors(), strict=True)
                if problem["type"] != UNKNOWN or problem["loc"][0] in given
            ]
            if problems:
                raise Invalid(*problems) from None
        entry = self._model.model_validate(kept | given, extra="ignore")
        text = json.dumps(kept | entry.model_dump(mode="json", include=set(given), exclude_unset=True))
        if len(text) > _LARGEST_ENTRY:
            raise Invalid(("", f"the settings of one {self.noun} may take {_LARGEST_ENTRY // 1024} KB"))
        row = {column.name: getattr(entry, column.name) for column in self._table.c if column.name in fields}
        for name, value in row.items():
            if value and not value.isprintable():
                raise Invalid((name, "expected text without control characters"))
        return entry, row | {"settings": text}
