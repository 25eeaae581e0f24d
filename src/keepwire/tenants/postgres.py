"""Reaching PostgreSQL, and finding the store's place in a database that may be another program's too."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, exc, inspect, make_url, text

from keepwire.tenants import schema
from keepwire.tenants.errors import Invalid

OWN_SCHEMA = "keepwire_store"
_DEFAULTS = {
    "connect_timeout": "3",
    "tcp_user_timeout": "10000",
    "application_name": "keepwire",
    "client_encoding": "utf8",  # From a SQL_ASCII database, text would come as bytes.
}
_SEVERAL_HOSTS = re.compile(r"postgres(?:ql)?://(?:[^@/]*@)?[^@/?]*,[^@/?]*(?:[/?]|$)")
_EXPECTED = "database", "expected a URL such as postgresql://user:password@host/name"
_HAS_STORE = text(
    "SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass(:state) AND attname = 'had_app')"
)


def postgres_engine(address: str) -> Engine:
    if not find_spec("psycopg"):
        raise Invalid(("database", 'PostgreSQL needs a driver: pip install ".[postgres]" in a checkout'))
    url = _with_several_hosts(address) if _SEVERAL_HOSTS.match(address) else _with_one_host(address)
    url = url.set(drivername="postgresql+psycopg", query={**_DEFAULTS, **_without_home(), **url.query})
    # Prepared statements do not survive a pooler such as PgBouncer.
    return create_engine(url, pool_pre_ping=True, pool_size=2, connect_args={"prepare_threshold": None})


def _with_one_host(address: str) -> URL:
    try:
        url = make_url(address)
    except (exc.ArgumentError, ValueError):
        raise Invalid(_EXPECTED) from None
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise Invalid(_EXPECTED)
    if "@" in (url.host or ""):
        raise Invalid(("database", "write an @ in the password as %40"))
    return url


def _with_several_hosts(address: str) -> URL:
    """libpq reads these, and SQLAlchemy does not. A standby is of no use to the store."""
    from psycopg import Error
    from psycopg.conninfo import conninfo_to_dict

    try:
        options = {name: str(value) for name, value in conninfo_to_dict(address).items()}
    except Error:  # It may quote the password.
        raise Invalid(_EXPECTED) from None
    ports = options.pop("port", "").split(",")
    if not all(port.isdecimal() for port in ports if port):
        raise Invalid(_EXPECTED)
    if any(ports):
        options["port"] = ",".join(port or "5432" for port in ports)
    return URL.create("postgresql", query={"target_session_attrs": "read-write"} | options)


def _without_home() -> dict[str, str]:
    """If libpq may not look for a client certificate, it gives up on TLS, and by default says nothing."""
    try:
        Path("~/.postgresql/postgresql.crt").expanduser().stat()
    except PermissionError:
        if "PGSSLCERT" not in os.environ:
            return {"sslcert": f"{os.devnull}/none"}  # One that is not there is no error.
    except (OSError, RuntimeError):
        pass
    return {}


def choose_schema(db: Connection) -> str | None:
    """None for the usual one, where every release looks. OWN_SCHEMA if a table's name is taken there."""
    if db.scalar(_HAS_STORE, {"state": "state"}):
        return None
    catalog = inspect(db)
    if catalog.has_schema(OWN_SCHEMA):
        return OWN_SCHEMA
    if not any(map(catalog.has_table, ("alembic_version", *schema.metadata.tables))):
        return None
    if not db.scalar(text("SELECT has_database_privilege(current_database(), 'CREATE')")):
        why = f"another program's tables have the names of ours, and this user may not create {OWN_SCHEMA}"
        fix = (
            f"CREATE SCHEMA {OWN_SCHEMA} AUTHORIZATION {db.scalar(text('SELECT quote_ident(current_user)'))}"
        )
        raise Invalid(("database", f"{why}; use another database, or have its owner run: {fix}"))
    db.exec_driver_sql(f"CREATE SCHEMA {OWN_SCHEMA}")
    return OWN_SCHEMA
