"""A SQLite file that the loop uses without waiting for it."""

import os
import sqlite3
import threading
from asyncio import Future, get_running_loop
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def connect(path: Path, migrations: Sequence[str], *, alone: bool = False) -> sqlite3.Connection:
    """Opens the file for its owner alone, and runs the scripts that it has not had.

    Migrations only add, so a file from a later release opens too. A connection that is `alone` locks out
    all others, and in return needs no room on the disk to read.
    """
    if not path.exists():
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        if alone:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")  # Survives the process's death, though not the machine's.
        db.execute("PRAGMA wal_autocheckpoint = 4000")  # Each checkpoint syncs, and commits wait for it.
        (version,) = db.execute("PRAGMA user_version").fetchone()
        for number, script in enumerate(migrations[version:], version + 1):
            db.executescript(f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {number}; COMMIT")
    except BaseException:
        db.close()  # Left to the garbage collector, it would keep its locks from the next attempt.
        raise
    return db


def is_damage(error: BaseException) -> bool:
    """Whether the file itself is bad, and not just the disk full, busy or out of reach."""
    return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class Disk:
    """Runs jobs in order on one thread. Callers bound their own work, by keeping one job in flight.

    An executor would do, but its bookkeeping costs more than a small commit.
    """

    def __init__(self, path: Path, migrations: Sequence[str]) -> None:
        self.db = connect(path, migrations)  # Use it directly only while no job runs.
        self._jobs: SimpleQueue[tuple[Callable[[sqlite3.Connection], Any], Future[Any]] | None] = (
            SimpleQueue()
        )
        self._thread = threading.Thread(target=self._work, name=path.stem, daemon=True)
        self._thread.start()

    def run(self, job: Callable[[sqlite3.Connection], T]) -> "Future[T]":
        future: Future[T] = get_running_loop().create_future()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()
        self.db.close()

    def _work(self) -> None:
        # At the loop's own priority. Any lower, and on one core a busy loop can delay a commit by 100 ms.
        for job, future in iter(self._jobs.get, None):
            try:
                outcome = future.set_result, job(self.db)
            except Exception as error:  # noqa: BLE001 - it is the caller's
                outcome = future.set_exception, error
                self._recover(error)
            with suppress(RuntimeError):  # The loop has closed.
                future.get_loop().call_soon_threadsafe(_settle, future, *outcome)

    def _recover(self, error: Exception) -> None:
        with suppress(sqlite3.Error):
            self.db.rollback()
            if _code(error) == sqlite3.SQLITE_FULL:
                # The log may be what filled the disk, before it was long enough for its own checkpoint.
                # It never waits for readers, as TRUNCATE would. The next commit writes over the old log.
                self.db.execute("PRAGMA wal_checkpoint(PASSIVE)")


def _settle(future: "Future[Any]", setter: Callable[[Any], None], value: Any) -> None:
    if not future.cancelled():
        setter(value)
