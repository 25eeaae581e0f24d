"""The store in plain SQL, for the jobs that never stop. On SQLite they so do without SQLAlchemy's 13 MB."""

import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from keepwire.settings.server import Settings
from keepwire.tenants.errors import StoreDown

BUSY_SECONDS = 5
Values = Mapping[str, object]


class Tables(Protocol):
    """Takes SQL that both databases read alike, with values as `:name`. Blocks, and raises StoreError."""

    def rows(self, query: str, **values: object) -> Sequence[Sequence[Any]]: ...

    def change(self, statement: str, each: Sequence[Values]) -> None:
        """In one transaction."""


def store_file(settings: Settings) -> Path:
    return settings.data_dir / "tenants.db"


class SqliteTables:
    """Of a store that `Store` has made."""

    def __init__(self, file: Path) -> None:
        self._file = file.absolute()
        self._thread = threading.local()

    def rows(self, query: str, **values: object) -> Sequence[Sequence[Any]]:
        with self._connection() as db:
            return db.execute(query, values).fetchall()

    def change(self, statement: str, each: Sequence[Values]) -> None:
        with self._connection() as db, db:
            db.executemany(statement, each)

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        db: sqlite3.Connection | None = getattr(self._thread, "db", None)
        try:
            if db is None:
                address = f"{self._file.as_uri()}?mode=rw"
                db = self._thread.db = sqlite3.connect(address, BUSY_SECONDS, 0, "IMMEDIATE", uri=True)
            yield db
        except sqlite3.Error as error:
            if db:  # The file may be replaced by a good one.
                db.close()
                self._thread.db = None
            raise StoreDown(f"the tenant store ({self._file}) cannot be used: {error}") from None
