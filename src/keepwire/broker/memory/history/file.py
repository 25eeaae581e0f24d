"""History on disk. Each function that takes the database runs on its thread."""

import json
import secrets
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keepwire.broker.memory.history.witness import Mark, Witness
from keepwire.protocol.outbound import DELETED
from keepwire.tenants.policy import Refusal

MIGRATIONS = [
    """
    CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE events (
        id INTEGER PRIMARY KEY, app TEXT NOT NULL, channel TEXT NOT NULL, generation INTEGER NOT NULL,
        seq INTEGER NOT NULL, at REAL NOT NULL, size INTEGER NOT NULL, key BLOB, sender TEXT,
        name TEXT NOT NULL, data TEXT NOT NULL
    );
    -- The last number that was trimmed from each channel.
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
_INSERT = "INSERT INTO events (id, app, channel, generation, seq, at, size, key, sender, name, data) VALUES"
COLUMNS = 11
_ROW = f"({','.join('?' * COLUMNS)})"
UNAVAILABLE = Refusal("history_unavailable", "history cannot be stored or read; see the server's log", 503, 5)
Key = tuple[bytes, float, str | None]  # An idempotency key, when it was used, and by which app.


class Job(NamedTuple):
    work: Callable[[sqlite3.Connection], Any]
    then: Callable[[bool, Any], None]  # On the loop: whether the work succeeded, and its result.


class Cleanup(NamedTuple):
    revision: int
    rows: list[int]
    forgotten: list[tuple[str, str]]
    generations: list[tuple[str, int, str]]
    keys_between: tuple[float, float]  # Those from other times go. A clock may have been ahead.


def begin(witness: Witness, missed_events: bool, db: sqlite3.Connection) -> None:
    """Marks the file as in use. It gets a new epoch unless it is sure to have every number that was shown.

    Commits are not synced, so a file that was open during another boot may have lost some.
    """
    meta, boot = dict(db.execute("SELECT name, value FROM meta")), _boot_id()
    (last_row,) = db.execute("SELECT coalesce(max(id), 0) FROM events").fetchone()
    revision, closed = int(meta.get("revision", 0)), meta.get("open_during_boot") == ""
    if revision or witness.exists:
        unbroken = witness.vouches_for(Mark(revision, last_row), closed=closed)
    else:
        unbroken = closed  # Release 0.1.0 kept no witness.
    if missed_events or not unbroken or meta.get("open_during_boot") not in ("", boot):
        meta["epoch"] = secrets.token_hex(4)
    _write_meta(db, epoch=meta["epoch"], open_during_boot=boot, revision=str(revision + 1))


def end(db: sqlite3.Connection) -> None:
    _write_meta(db, open_during_boot="")


def version(db: sqlite3.Connection) -> tuple[str, int]:
    """The epoch and the revision. While they stay, the file only gains events."""
    meta = dict(db.execute("SELECT name, value FROM meta"))
    return meta.get("epoch", ""), int(meta.get("revision", 0))


def keys(since: float, db: sqlite3.Connection) -> list[Key]:
    """The app is known only while the key's event is kept."""
    apps = dict(db.execute("SELECT key, app FROM events WHERE key IS NOT NULL AND at > ?", (since,)))
    return [
        (key, at, apps.get(key)) for key, at in db.execute("SELECT key, at FROM keys WHERE at > ?", (since,))
    ]


def append(values: Sequence[Any], db: sqlite3.Connection) -> None:
    db.execute(f"{_INSERT} {','.join([_ROW] * (len(values) // COLUMNS))}", values)


def read(rows: Sequence[int], db: sqlite3.Connection) -> list[list[Any]]:
    """As one value, because the thread must win back the GIL for every row that SQLite returns."""
    query = """SELECT json_group_array(
        json_array(id, channel, generation, seq, at, sender, hex(name), hex(data)))
        FROM events WHERE id IN (SELECT value FROM json_each(?))"""
    found = json.loads(db.execute(query, (json.dumps(rows),)).fetchone()[0])
    # In hex, since SQLite's JSON ends a text at its first NUL.
    return [[*row[:6], bytes.fromhex(row[6]).decode(), bytes.fromhex(row[7]).decode()] for row in found]


def erase(rows: Sequence[int], db: sqlite3.Connection) -> None:
    """Each row keeps its number and its size, so no index of the file changes."""
    query = (
        "UPDATE events SET name = ?, data = '{}', sender = NULL WHERE id IN (SELECT value FROM json_each(?))"
    )
    db.execute(query, (DELETED, json.dumps(rows)))


def clean(cleanup: Cleanup, db: sqlite3.Connection) -> None:
    rows, each = json.dumps(cleanup.rows), "SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]')"
    with db:
        db.execute("BEGIN IMMEDIATE")
        db.execute("REPLACE INTO meta (name, value) VALUES ('revision', ?)", (str(cleanup.revision),))
        db.execute(
            """REPLACE INTO heads (app, channel, generation, seq, at)
            SELECT app, channel, generation, max(seq), at FROM events
            WHERE id IN (SELECT value FROM json_each(?)) GROUP BY app, channel""",
            (rows,),
        )
        db.execute("DELETE FROM events WHERE id IN (SELECT value FROM json_each(?))", (rows,))
        db.execute(
            "DELETE FROM keys WHERE rowid IN (SELECT rowid FROM keys WHERE at < ? OR at > ? LIMIT 2000)",
            cleanup.keys_between,
        )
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
