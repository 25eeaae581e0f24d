"""A SQLite file that the loop uses without waiting for it."""

import asyncio
import os
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def connect(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    """Opens the file for its owner alone, and runs the scripts that it has not had.

    Migrations only add, so a file from a later release opens too.
    """
    if not path.exists():
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = NORMAL")  # Survives the process's death, though not the machine's.
    (version,) = db.execute("PRAGMA user_version").fetchone()
    for number, script in enumerate(migrations[version:], version + 1):
        db.executescript(f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {number}; COMMIT")
    return db


class Disk:
    """Runs jobs in order on one thread. Callers bound their own work, by keeping one job in flight."""

    def __init__(self, path: Path, migrations: Sequence[str]) -> None:
        self.db = connect(path, migrations)  # Use it directly only while no job runs.
        self._thread = ThreadPoolExecutor(1, path.stem)

    def run(self, job: Callable[[sqlite3.Connection], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, job, self.db)

    def close(self) -> None:
        self._thread.shutdown()
        self.db.close()
