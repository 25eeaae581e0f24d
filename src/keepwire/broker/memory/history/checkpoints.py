"""Moves SQLite's log into the file on a thread of its own, since that syncs and commits would wait for it.

Meanwhile only those who filled the log wait. So the log can be emptied, and others' commits go on.
"""

import asyncio
import sqlite3
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

_LOG_SIZE = 4 * 1024 * 1024  # Well below the size at which a commit makes a checkpoint itself.
_COMMIT_COST = 8192


class Checkpoints:
    def __init__(self, path: Path, on_end: Callable[[], None]) -> None:
        self._uri, self._on_end = f"{path.absolute().as_uri()}?mode=rw", on_end
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._written: Counter[str] = Counter()
        self._size = 0
        self._running: asyncio.Future[None] | None = None
        self.waiting: set[str] = set()  # Owners.

    def note_commit(self, sizes: dict[str, int]) -> None:
        self._written.update(sizes)
        self._size += sum(sizes.values()) + _COMMIT_COST
        if self._size >= _LOG_SIZE and not self._running:
            self.waiting = {owner for owner, size in self._written.items() if size >= _LOG_SIZE // 16}
            self._written, self._size = Counter(), 0
            self._running = asyncio.get_running_loop().run_in_executor(self._thread, self._checkpoint)
            self._running.add_done_callback(self._ended)

    async def close(self) -> None:
        if self._running:
            await self._running
        self._thread.shutdown()

    def _checkpoint(self) -> None:
        # A failure shows in the commits, which report it.
        with suppress(sqlite3.Error), closing(sqlite3.connect(self._uri, uri=True)) as db:
            for _ in range(2):  # The log starts again only if nothing was added during the last one.
                db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def _ended(self, _: object) -> None:
        self._running, self.waiting = None, set()
        self._on_end()
