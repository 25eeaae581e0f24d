"""Transactions on SQLite or PostgreSQL, with the schema brought up to date before the first."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from sqlalchemy import URL, Connection, Table, create_engine, exc, text

from keepwire.settings.server import Settings
from keepwire.system import files
from keepwire.tenants import migrations
from keepwire.tenants.errors import Conflict, Invalid, StoreDown
from keepwire.tenants.locks import locked
from keepwire.tenants.postgres import choose_schema, postgres_engine
from keepwire.tenants.tables import BUSY_SECONDS, Values, store_file

_MIGRATION_LOCK = int.from_bytes(b"keepwire")


class Store:
    """Safe to share between threads. It connects at first use, so it can be made while the store is down."""

    def __init__(self, settings: Settings) -> None:
        self._file = None if settings.database else store_file(settings)
        self._lock = settings.data_dir / "run" / "store.lock"
        self._migrated = False
        self._schema: str | None = None
        if settings.database:
            self._engine = postgres_engine(settings.database)
        else:
            url = URL.create("sqlite", database=str(self._file))
            self._engine = create_engine(url, connect_args={"isolation_level": None, "timeout": BUSY_SECONDS})

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Every query in it sees the same moment."""
        with self._typed_errors():
            self.migrate()
            with self._engine.begin() as db:
                db.exec_driver_sql(
                    "BEGIN" if self._file else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
                )
                self._enter_schema(db)
                yield db

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self._typed_errors():
            self.migrate()
            with self._engine.begin() as db:
                db.exec_driver_sql("BEGIN IMMEDIATE" if self._file else "SET LOCAL lock_timeout = '5s'")
                self._enter_schema(db)
                yield db

    def rows(self, query: str, **values: object) -> Sequence[Sequence[Any]]:
        with self.read() as db:
            return db.execute(text(query), values).all()

    def change(self, statement: str, each: Sequence[Values]) -> None:
        with self.write() as db:
            db.execute(text(statement), each)

    def upsert(self, table: Table) -> Any:
        """An INSERT that has `on_conflict_do_update`, which both databases spell alike."""
        if self._file:
            from sqlalchemy.dialects import sqlite

            return sqlite.insert(table)
        from sqlalchemy.dialects import postgresql

        return postgresql.insert(table)

    def migrate(self) -> None:
        if self._migrated:
            return
        with self._typed_errors(), locked(self._lock) if self._file else nullcontext():
            if self._file:
                files.make_file(self._file)
            with self._engine.begin() as db:
                if self._file:
                    db.exec_driver_sql("PRAGMA journal_mode = WAL")
                    db.exec_driver_sql("BEGIN")
                else:
                    db.exec_driver_sql("SET LOCAL lock_timeout = '30s'")
                    db.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
                    self._schema = choose_schema(db)
                    self._enter_schema(db)
                if migrations.are_due(db):
                    migrations.run(db)
        self._migrated = True

    def close(self) -> None:
        self._engine.dispose()

    def _enter_schema(self, db: Connection) -> None:
        if self._schema:  # For this transaction only: behind a pooler, the next may be another program's.
            db.exec_driver_sql(f"SET LOCAL search_path = {self._schema}")

    @contextmanager
    def _typed_errors(self) -> Iterator[None]:
        # SQLAlchemy's own messages quote a statement's values, secrets among them.
        try:
            yield
        except exc.IntegrityError as error:
            raise Conflict(first_line(error)) from None
        except exc.DataError as error:
            raise Invalid(("", first_line(error))) from None
        except (exc.DBAPIError, exc.TimeoutError, OSError) as error:
            where = self._file or "PostgreSQL"
            raise StoreDown(f"the tenant store ({where}) cannot be used: {first_line(error)}") from None


def first_line(error: Exception) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0]
