"""Opens the history file, and gives its thread one job at a time: a commit, a load or a cleanup."""

import sqlite3
import time
from asyncio import Future
from pathlib import Path
from typing import Any

from keepwire.broker.idempotency import KEEP_SECONDS, Keys
from keepwire.broker.memory.history import file
from keepwire.broker.memory.history.file import UNAVAILABLE, Job
from keepwire.broker.memory.history.index import Index
from keepwire.broker.memory.history.reader import Reader
from keepwire.broker.memory.history.retention import Retention
from keepwire.broker.memory.history.tail import Tail
from keepwire.broker.memory.history.writer import Numbered, Writer
from keepwire.hub.broker import Done, Event, Page, Window
from keepwire.hub.state import Apps
from keepwire.logs import log
from keepwire.net.scheduler import Scheduler
from keepwire.system.sqlite import Disk
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import AppPolicy

_REOPEN_SECONDS = 5.0


class History:
    def __init__(
        self, path: Path, scheduler: Scheduler, directory: Directory, apps: Apps, keys: Keys
    ) -> None:
        self._path, self._scheduler, self._keys = path, scheduler, keys
        self._disk: Disk | None = None
        self.index, tail = Index(), Tail()
        self.retention = Retention(self.index, directory, apps)
        self._writer = Writer(self.index, tail, keys, self.retention)
        self._reader = Reader(self.index, tail, scheduler, self._wake)
        self._reopen_at = 0.0
        self._loaded_last = False
        self.busy = False

    @property
    def usable(self) -> bool:
        return self._disk is not None

    def open(self, *, taking_over: bool = False) -> None:
        """Blocks. A worker that is taking over only reads, and calls `catch_up` for what comes later."""
        try:
            self._disk = Disk(self._path, file.MIGRATIONS)
            db = self._disk.db
            self.index.epoch = (file.epoch if taking_over else file.begin)(db)
            self.index.load(db)
            for key, at in db.execute("SELECT key, at FROM keys WHERE at > ?", (time.time() - KEEP_SECONDS,)):
                self._keys.add(key, at)
        except (sqlite3.Error, OSError) as error:  # Channels without history must work all the same.
            self._count_failure(error)
            self.give_up()

    def catch_up(self) -> None:
        if self._disk:
            self.index.load_new_events(self._disk.db)

    def give_up(self) -> None:
        """Until `sweep` can open the file again."""
        if self._disk:
            self._disk.close()
        self._disk, self._reopen_at = None, time.monotonic() + _REOPEN_SECONDS
        self.index.clear()

    async def close(self) -> None:
        if disk := self._disk:
            self._disk = None
            try:
                await disk.run(file.end)
            except sqlite3.Error as error:
                self._count_failure(error)
            disk.close()

    def size(self, app_id: str) -> int:
        return self.index.apps[app_id].size if app_id in self.index.apps else 0

    def recoverable(self, policy: AppPolicy, channel: str) -> Window | None:
        if self._disk is None:
            return None
        window = self.index.window(policy, channel)
        # The rules have changed and the generation is about to. Until then, "no events yet" proves nothing.
        if self.index.app(policy.identity).rules not in ("", policy.history_rules):
            return window._replace(first=max(window.first, 2))
        return window

    def append(
        self, policy: AppPolicy, events: list[Event], key: bytes | None, done: Done[list[Numbered]]
    ) -> None:
        """Answers with no events if `key` has been seen."""
        if self._disk is None:
            done(UNAVAILABLE)
        else:
            self._writer.append(policy, events, key, done)
            self._wake()

    def read(self, policy: AppPolicy, channel: str, after: int, limit: int, done: Done[Page]) -> None:
        if self._disk is None:
            done(UNAVAILABLE)
        else:
            self._reader.read(policy, channel, after, limit, done)

    def tick(self) -> None:
        if self._disk:
            self.retention.visit_some()
            if self.retention.due:
                self._wake()

    def sweep(self) -> None:
        self.retention.notice_new_rules()
        if self._disk is None and time.monotonic() >= self._reopen_at:
            self.open()

    def _wake(self) -> None:
        if not self.busy:
            self.busy = True
            self._scheduler.loop.call_soon(self._next_job)  # By then the turn's other publishes are here.

    def _next_job(self) -> None:
        self.busy = False  # Until a job is really running, so that a fault here cannot stop all later ones.
        if self._disk is None:
            return
        if self.retention.due:
            self._run(self._disk, self.retention.next_job())
        elif self._reader.waiting and not (self._writer.waiting and self._loaded_last):  # They take turns.
            self._loaded_last = True
            self._run(self._disk, self._reader.next_job())
        elif self._writer.waiting:
            self._loaded_last = False
            self._run(self._disk, self._writer.next_job())

    def _run(self, disk: Disk, job: Job) -> None:
        def finished(future: Future[Any]) -> None:
            if error := future.exception():
                self._count_failure(error)
            try:
                job.then(error is None, None if error else future.result())
            finally:
                self._scheduler.soon(self._next_job)  # After the answers, which bring the next publishes.

        disk.run(job.work).add_done_callback(finished)
        self.busy = True

    def _count_failure(self, error: BaseException) -> None:
        self._scheduler.counters["history_failures"] += 1
        log.occasionally("history cannot use its file", file=str(self._path), error=str(error))
