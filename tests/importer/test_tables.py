"""App tables in real databases, and the dumps that their own tools make of them."""

import gzip
import json
import os
import sqlite3
import subprocess
from contextlib import closing

import psycopg
import pymysql
import pytest

from tests.support.services import free_port, require, wait_for_port

SECRET = 'it\'s; a \\ "secret"\t-- /* é */ (1),(2) 100%'
HOOKS = json.dumps([{"url": "https://example.com/a?b='c'", "event_types": ["client_event"]}])
SOKETI_ROWS = [
    ("1", "one", SECRET, 500, 1, 1, 20, None, HOOKS),
    ("02", "two", "plain", -1, 0, 0, -1, 0.5, None),
]
SOKETI_TABLE = """
    CREATE TABLE apps (
        id varchar(255) PRIMARY KEY, "key" varchar(255) NOT NULL, secret varchar(255) NOT NULL,
        max_connections integer NOT NULL, enabled smallint NOT NULL, enable_client_messages smallint NOT NULL,
        max_backend_events_per_sec integer, max_event_payload_in_kb decimal(6, 2), webhooks json
    )"""
DECOY = "x');\nINSERT INTO apps VALUES ('3');\n"


def fill(cursor, mark="%s", quote='"'):
    cursor.execute(SOKETI_TABLE.replace('"', quote))
    cursor.executemany(f"INSERT INTO apps VALUES ({', '.join([mark] * 9)})", SOKETI_ROWS)
    cursor.execute("CREATE TABLE a_blog (body text)")
    cursor.execute(f"INSERT INTO a_blog VALUES ({mark})", [DECOY])


def check_import(keepwire, source, *options):
    report = keepwire.json("import", source, *options)
    assert sorted(app["id"] for app in report["apps"]) == ["02", "1"]
    assert {app["result"] for app in report["apps"]} <= {"created", "unchanged"}
    one, two = (keepwire.json("apps", "show", name) for name in ("1", "02"))
    assert (one["secret"], one["max_connections"], one["publish_rate"]) == (SECRET, 500, "20/s")
    assert one["enabled"] and one["client_events"] and one["webhooks"][0]["url"].endswith("b='c'")
    assert (two["enabled"], two["max_connections"], two["max_event_size"]) == (False, None, 512)


def dump(path, program, *args):
    path.write_bytes(subprocess.run([require(program), *args], check=True, capture_output=True).stdout)
    return path


@pytest.fixture
def sqlite_file(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "old apps #1.sqlite")) as db, db:
        fill(db, "?")
    return path


@pytest.fixture
def sqlite_dump(sqlite_file):
    with closing(sqlite3.connect(sqlite_file)) as db:
        return "\n".join(db.iterdump())


def test_a_sqlite_file_and_its_dump(keepwire, sqlite_file, sqlite_dump, tmp_path):
    before = sqlite_file.read_bytes()
    check_import(keepwire, sqlite_file)
    check_import(keepwire, f"sqlite:///{sqlite_file}")
    assert sqlite_file.read_bytes() == before
    (tmp_path / "dump.gz").write_bytes(gzip.compress(sqlite_dump.encode()))
    check_import(keepwire, tmp_path / "dump.gz")


def test_a_table_of_another_name_must_be_named(keepwire, sqlite_file):
    with closing(sqlite3.connect(sqlite_file)) as db:
        db.execute('ALTER TABLE apps RENAME TO "socket apps"')
    assert "--table (it has: a_blog, socket apps)" in keepwire.fails("import", sqlite_file)
    check_import(keepwire, sqlite_file, "--table", "socket apps")


def test_a_dump_that_is_cut_short_imports_nothing(keepwire, sqlite_dump, tmp_path):
    path = tmp_path / "dump.sql"
    path.write_text(sqlite_dump[: sqlite_dump.index("plain")])
    assert "cut short" in keepwire.fails("import", path)
    path.write_text("COPY public.apps (id, key, secret) FROM stdin;\n1\tk\ts")
    assert "cut short" in keepwire.fails("import", path)
    path.write_text("INSERT INTO `apps` VALUES ('1','k','s');")
    assert "not named" in keepwire.fails("import", path)


@pytest.mark.slow
def test_postgresql_and_its_dumps(keepwire, database_url, tmp_path):
    with psycopg.connect(database_url) as db:
        fill(db.cursor())
        db.execute(
            "CREATE FUNCTION f() RETURNS void LANGUAGE sql AS $$ SELECT 1; INSERT INTO apps VALUES ('9') $$"
        )
    check_import(keepwire, database_url)
    for options in ([], ["--inserts"], ["--column-inserts", "--data-only", "--quote-all-identifiers"]):
        check_import(keepwire, dump(tmp_path / "dump", "pg_dump", *options, database_url))


@pytest.mark.slow
def test_sockudos_table_where_a_policy_replaces_the_columns(keepwire, database_url, tmp_path):
    policy = {"limits": {"max_connections": 9}, "features": {"enable_watchlist_events": True}}
    with psycopg.connect(database_url) as db:
        db.execute(
            "CREATE TABLE applications (id text, key text, secret text, enabled boolean, max_connections int,"
            " max_client_events_per_second int, allowed_origins jsonb, policy jsonb, created_at timestamp)"
        )
        rows = [("new", "k1", json.dumps(policy)), ("old", "k2", None)]
        insert = """INSERT INTO applications VALUES (%s, %s, 's', true, 5, 50, '["a.example"]', %s, now())"""
        db.cursor().executemany(insert, rows)
    assert not any(note["action"] for note in keepwire.json("import", database_url)["not_carried_over"])
    new, old = (keepwire.json("apps", "show", name) for name in ("new", "old"))
    assert (new["max_connections"], new["watchlists"], new["allowed_origins"]) == (9, True, [])
    assert (old["max_connections"], old["frame_rate"], old["allowed_origins"]) == (5, "50/s", ["a.example"])
    repeat = keepwire.json("import", dump(tmp_path / "dump.sql", "pg_dump", database_url))
    assert [app["result"] for app in repeat["apps"]] == ["unchanged", "unchanged"]


@pytest.fixture
def mariadb_port(tmp_path):
    (folder := tmp_path / "mariadb").mkdir()
    port = free_port()
    command = [
        require("mariadbd"),
        "--no-defaults",
        f"--datadir={folder}",
        "--socket=s",
        "--skip-grant-tables",
    ]
    command += ["--bind-address=127.0.0.1", f"--port={port}", "--innodb-log-file-size=4M"]
    with subprocess.Popen(command + ["--user=root"] * (os.geteuid() == 0)) as process:
        try:
            wait_for_port(port, process)
            yield port
        finally:
            process.kill()


@pytest.mark.slow
def test_mariadb_and_its_dumps(keepwire, mariadb_port, tmp_path):
    with pymysql.connect(host="127.0.0.1", port=mariadb_port, user="root", autocommit=True) as db:
        db.query("CREATE DATABASE main CHARACTER SET utf8mb4")
        db.select_db("main")
        fill(db.cursor(), quote="`")
        db.query("CREATE TABLE photos (content blob)")
        db.cursor().execute("INSERT INTO photos VALUES (%s)", [bytes(range(256))])
    check_import(keepwire, f"mysql://root@127.0.0.1:{mariadb_port}/main")
    server = "--no-defaults", "--host=127.0.0.1", f"--port={mariadb_port}"
    for options in ([], ["--skip-extended-insert", "--compact"], ["--complete-insert", "-t", "--replace"]):
        check_import(keepwire, dump(tmp_path / "dump", "mysqldump", *server, *options, "main"))


def test_a_database_that_cannot_be_reached_is_named_without_its_password(keepwire):
    for scheme in ("mysql", "postgresql"):
        error = keepwire.fails("import", f"{scheme}://root:hunter2@127.0.0.1:{free_port()}/main")
        assert "refused" in error and "hunter2" not in error
