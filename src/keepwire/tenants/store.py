"""Transactions on SQLite or PostgreSQL, with the schema brought up to date before the first."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

from sqlalchemy import URL, Connection, Engine, Table, create_engine, exc, make_url

from keepwire.settings.server import Settings
from keepwire.system import files
from keepwire.tenants import migrations
from keepwire.tenants.errors import Conflict, Invalid, StoreDown
from keepwire.tenants.locks import locked

_MIGRATION_LOCK = int.from_bytes(b"keepwire")
_POSTGRES_DEFAULTS = {"connect_timeout": "3", "tcp_user_timeout": "10000", "application_name": "keepwire"}


class Store:
    """Safe to share between threads. It connects at first use, so it can be made while the store is down."""

    def __init__(self, settings: Settings) -> None:
        self._file = None if settings.database else settings.data_dir / "tenants.db"
        self._lock = settings.data_dir / "run" / "store.lock"
        self._migrated = False
        if settings.database:
            self._engine = postgres_engine(settings.database)
        else:
            url = URL.create("sqlite", database=str(self._file))
            self._engine = create_engine(url, connect_args={"isolation_level": None, "timeout": 5})

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Every query in it sees the same moment."""
        with self._typed_errors():
            self.migrate()
            with self._engine.begin() as db:
                db.exec_driver_sql(
                    "BEGIN" if self._file else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
                )
                yield db

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self._typed_errors():
            self.migrate()
            with self._engine.begin() as db:
                db.exec_driver_sql("BEGIN IMMEDIATE" if self._file else "SET LOCAL lock_timeout = '5s'")
                yield db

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
                if migrations.are_due(db):
                    migrations.run(db)
        self._migrated = True

    def close(self) -> None:
        self._engine.dispose()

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


def postgres_engine(address: str) -> Engine:
    try:
        url = make_url(address)
    except (exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgres", "postgresql"):
        raise Invalid(("database", "expected a URL such as postgresql://user:password@host/name"))
    if "@" in (url.host or ""):
        raise Invalid(("database", "write an @ in the password as %40"))
    if not find_spec("psycopg"):
        raise Invalid(("database", 'PostgreSQL needs a driver: pip install ".[postgres]" in a checkout'))
    url = url.set(drivername="postgresql+psycopg", query={**_POSTGRES_DEFAULTS, **url.query})
    # Prepared statements do not survive a pooler such as PgBouncer.
    return create_engine(url, pool_pre_ping=True, pool_size=2, connect_args={"prepare_threshold": None})
