"""PostgreSQL as it is rented, or shared with the program that keepwire replaces."""

import os
import subprocess
import sys
import uuid

import psycopg
import pytest

from keepwire.settings.server import Settings
from keepwire.tenants.errors import Invalid
from keepwire.tools.doctor.services import check_services
from tests.support.api import App
from tests.support.postgres import Postgres
from tests.support.services import free_port, require, wait_for_port
from tests.support.tls import certificate

pytestmark = pytest.mark.slow

OTHER_PROGRAMS = {
    "a later Alembic revision": ("alembic_version", "version_num", "ae1027a6acf"),
    "an earlier Alembic revision": ("alembic_version", "version_num", "0001"),
    "Soketi": ("apps", "id", "theirs"),
    "a table called state": ("state", "name", "Ohio"),
}


def execute(url, *statements):
    """The rows of the last."""
    with psycopg.connect(url, autocommit=True) as db:
        cursor = [db.execute(statement) for statement in statements][-1]
        return cursor.fetchall() if cursor.description else None


def round_trip(open_registry, url):
    app = open_registry(database=url).create_app({"name": "Zoë 🎈"}, actor="test")
    assert open_registry("another node", database=url).apps() == [app]
    return app


@pytest.mark.parametrize(("table", "column", "value"), OTHER_PROGRAMS.values(), ids=OTHER_PROGRAMS)
def test_another_programs_tables_are_left_alone(open_registry, database_url, table, column, value):
    execute(database_url, f"CREATE TABLE {table} AS SELECT '{value}'::text AS {column}")
    app = round_trip(open_registry, database_url)
    assert execute(database_url, f"SELECT * FROM {table}") == [(value,)]
    assert execute(database_url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [(table,)]
    execute(database_url, f"DROP TABLE {table}")
    assert open_registry("afterwards", database=database_url).apps() == [app]


def test_without_a_clash_the_tables_are_where_every_release_looks(open_registry, database_url):
    execute(database_url, "CREATE TABLE orders (id int)")
    app = round_trip(open_registry, database_url)
    assert execute(database_url, "SELECT id FROM public.apps") == [(app.id,)]


def test_a_user_who_may_not_make_a_schema_is_told_what_to_ask_for(open_registry, database_url):
    user = f"user_{uuid.uuid4().hex}"
    execute(database_url, "CREATE TABLE apps (id int)", f"CREATE USER {user}")
    url = database_url.replace("//keepwire:", f"//{user}:")
    with pytest.raises(Invalid, match="have its owner run: ") as error:
        open_registry(database=url).apps()
    execute(database_url, str(error.value).rpartition("run: ")[2])
    round_trip(open_registry, url)


def test_a_sql_ascii_database(open_registry, postgres):
    postgres.start()
    execute(postgres.url(), "CREATE DATABASE ascii ENCODING 'SQL_ASCII' TEMPLATE template0")
    round_trip(open_registry, postgres.url("ascii"))


def test_a_list_of_hosts_leads_to_the_one_that_answers(open_registry, database_url):
    round_trip(open_registry, database_url.replace("@", f"@127.0.0.1:{free_port()},"))
    for hosts in ("127.0.0.1:1,127.0.0.1:port", "127.0.0.1:1,[::1"):
        with pytest.raises(Invalid, match="expected a URL") as error:
            open_registry(database=f"postgresql://user:hunter2@{hosts}/name")
        assert "hunter2" not in str(error.value)


async def test_the_doctor_knows_a_database_that_cannot_be_written(database_url, tmp_path):
    url = f"{database_url}?options=-cdefault_transaction_read_only%3Don"
    (finding,) = await check_services(Settings(data_dir=tmp_path, database=url))
    assert finding.level == "problem" and "read-only" in finding.found


@pytest.fixture
def pgbouncer(postgres, database_url):
    """Every client takes turns at one connection, a transaction at a time."""
    config, port = postgres.folder / "pgbouncer.ini", free_port()
    config.write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=keepwire\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        "pool_mode = transaction\ndefault_pool_size = 1\n"
    )
    with subprocess.Popen([require("pgbouncer"), config, *["-u", "nobody"] * (os.geteuid() == 0)]) as process:
        try:
            wait_for_port(port, process)
            yield database_url.replace(f":{postgres.port}/", f":{port}/")
        finally:
            process.kill()


async def test_it_serves_behind_pgbouncer_beside_soketi(pgbouncer, serve, connect):
    execute(pgbouncer, "CREATE TABLE apps AS SELECT '7' AS id, 'key-7' AS key, 'secret-7' AS secret")
    server = serve({"database": pgbouncer, "apps": None})
    assert "created" in server.cli("import", pgbouncer).stdout
    await (await connect(server, App("7", "key-7", "secret-7"))).subscribe("news")
    assert server.stats()["console"]["store_failures"] == 0
    # The connection that they share is left as it was found.
    assert execute(pgbouncer, "SELECT *, current_setting('lock_timeout') FROM apps") == [
        ("7", "key-7", "secret-7", "0")
    ]


IS_ENCRYPTED = """
import os, sys
from keepwire.tenants.postgres import postgres_engine
postgres_engine(sys.argv[1]).connect().close()  # Imports all that it needs while it may.
if os.geteuid() == 0:
    os.setuid(65534)
os.environ["HOME"] = sys.argv[2]
for mode in ("prefer", "require"):
    with postgres_engine(f"{sys.argv[1]}?sslmode={mode}").connect() as db:
        print(db.connection.driver_connection.pgconn.ssl_in_use)
"""


def test_tls_is_used_although_home_cannot_be_read(tmp_path):
    (home := tmp_path / "home").mkdir(mode=0)
    with Postgres() as postgres:
        data = postgres.folder / "data"
        certificate(data)
        os.chown(data / "server.key", data.stat().st_uid, -1)
        (data / "server.key").chmod(0o600)
        execute(postgres.url(), "ALTER SYSTEM SET ssl = on")
        postgres.stop()
        postgres.start()
        printed = subprocess.check_output(
            [sys.executable, "-c", IS_ENCRYPTED, postgres.url(), home], text=True
        )
    assert printed.split() == ["True", "True"]
