"""History on disk. Each function that takes the database runs on its thread."""

import json
import secrets
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keepwire.tenants.policy import Refusal

MIGRATIONS = [
    """
    CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE events (
        id INTEGER PRIMARY KEY, app TEXT NOT NULL, channel TEXT NOT NULL, generation INTEGER NOT NULL,
        seq INTEGER NOT NULL, at REAL NOT NULL, size INTEGER NOT NULL, key BLOB, sender TEXT,
        name TEXT NOT NULL, data TEXT NOT NULL
    );
    -- The last number of each channel whose events have all been trimmed.
    CREATE TABLE heads (
        app TEXT NOT NULL, channel TEXT NOT NULL, generation INTEGER NOT NULL, seq INTEGER NOT NULL,
        at REAL NOT NULL, PRIMARY KEY (app, channel)
    ) WITHOUT ROWID;
    CREATE TABLE generations (app TEXT PRIMARY KEY, generation INTEGER NOT NULL, rules TEXT NOT NULL);
    -- A key must outlive an event that is trimmed early. The trigger keeps a commit to one statement.
    CREATE TABLE keys (key BLOB NOT NULL, at REAL NOT NULL);
    CREATE INDEX keys_by_age ON keys (at);
    CREATE TRIGGER keep_key AFTER INSERT ON events WHEN new.key IS NOT NULL
    BEGIN INSERT INTO keys (key, at) VALUES (new.key, new.at); END
    """
]
_NAMES = "id, app, channel, generation, seq, at, size, key, sender, name, data"
COLUMNS = 11
MAX_ROWS = 32766 // COLUMNS  # SQLite's limit on parameters.
_ROW = f"({','.join('?' * COLUMNS)})"
UNAVAILABLE = Refusal("history_unavailable", "history cannot be stored or read; see the server's log", 503, 5)


class Job(NamedTuple):
    work: Callable[[sqlite3.Connection], Any]
    then: Callable[[bool, Any], None]  # On the loop: whether the work succeeded, and its result.


class Cleanup(NamedTuple):
    heads: list[tuple[str, str, int, int, float]]
    rows: list[int]
    forgotten: list[tuple[str, str]]
    generations: list[tuple[str, int, str]]
    keys_before: float


def begin(db: sqlite3.Connection) -> str:
    """Marks the file as in use, and returns its epoch.

    Commits are not synced, so a machine that stopped under us may have lost some, whose numbers clients
    have seen. A file that was open during another boot therefore gets a new epoch.
    """
    meta, boot = dict(db.execute("SELECT name, value FROM meta")), _boot_id()
    if "epoch" not in meta or meta["open_during_boot"] not in ("", boot):
        meta["epoch"] = secrets.token_hex(4)
    _write_meta(db, epoch=meta["epoch"], open_during_boot=boot)
    return str(meta["epoch"])


def end(db: sqlite3.Connection) -> None:
    _write_meta(db, open_during_boot="")


def epoch(db: sqlite3.Connection) -> str:
    return str(dict(db.execute("SELECT name, value FROM meta")).get("epoch", ""))


def append(values: Sequence[Any], db: sqlite3.Connection) -> None:
    if values:
        db.execute(
            f"INSERT INTO events ({_NAMES}) VALUES {','.join([_ROW] * (len(values) // COLUMNS))}", values
        )


def read(rows: Sequence[int], db: sqlite3.Connection) -> list[list[Any]]:
    """As one value, because the thread must win back the GIL for every row that SQLite returns."""
    query = """SELECT json_group_array(
        json_array(id, channel, generation, seq, at, sender, hex(name), hex(data)))
        FROM events WHERE id IN (SELECT value FROM json_each(?))"""
    found = json.loads(db.execute(query, (json.dumps(rows),)).fetchone()[0])
    # In hex, since SQLite's JSON ends a text at its first NUL.
    return [[*row[:6], bytes.fromhex(row[6]).decode(), bytes.fromhex(row[7]).decode()] for row in found]


def clean(cleanup: Cleanup, db: sqlite3.Connection) -> None:
    each = "SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]')"
    with db:
        db.execute("BEGIN IMMEDIATE")
        db.execute(
            f"""REPLACE INTO heads (app, channel, generation, seq, at)
            {each}, json_extract(value, '$[2]'), json_extract(value, '$[3]'),
            json_extract(value, '$[4]') FROM json_each(?)""",
            (json.dumps(cleanup.heads),),
        )
        db.execute(
            "DELETE FROM events WHERE id IN (SELECT value FROM json_each(?))", (json.dumps(cleanup.rows),)
        )
        db.execute("DELETE FROM keys WHERE at < ?", (cleanup.keys_before,))
        if cleanup.generations:
            forgotten, generations = json.dumps(cleanup.forgotten), json.dumps(cleanup.generations)
            db.execute(f"DELETE FROM heads WHERE (app, channel) IN ({each} FROM json_each(?))", (forgotten,))
            db.execute(
                f"""REPLACE INTO generations (app, generation, rules)
                {each}, json_extract(value, '$[2]') FROM json_each(?)""",
                (generations,),
            )


def _write_meta(db: sqlite3.Connection, **values: str) -> None:
    """Synced, together with everything before it."""
    db.execute("PRAGMA synchronous = FULL")
    try:
        with db:
            db.execute("BEGIN IMMEDIATE")
            db.executemany("REPLACE INTO meta (name, value) VALUES (?, ?)", values.items())
    finally:
        db.execute("PRAGMA synchronous = NORMAL")


def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return secrets.token_hex(8)  # Unknown, so every unclean stop counts as a power cut.
