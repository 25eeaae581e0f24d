"""Opens the history file, and gives its thread one job at a time, of each kind in turn."""

import asyncio
import sqlite3
import time
from asyncio import Future
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from keepwire.broker.idempotency import KEEP_SECONDS, Keys
from keepwire.broker.memory.history import file
from keepwire.broker.memory.history.checkpoints import Checkpoints
from keepwire.broker.memory.history.cleaner import Cleaner
from keepwire.broker.memory.history.eraser import Eraser
from keepwire.broker.memory.history.file import UNAVAILABLE, Job
from keepwire.broker.memory.history.index import AppIndex, Index
from keepwire.broker.memory.history.reader import Reader
from keepwire.broker.memory.history.retention import Retention
from keepwire.broker.memory.history.tail import Tail
from keepwire.broker.memory.history.witness import Mark, Witness
from keepwire.broker.memory.history.writer import Writer
from keepwire.broker.records import Doubts
from keepwire.hub.broker import Done, Event, Page, Window
from keepwire.hub.state import Apps
from keepwire.limits.budget import Budget
from keepwire.logs import log
from keepwire.net.scheduler import Scheduler
from keepwire.settings.memory import MemoryParts
from keepwire.system.sqlite import Disk
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import AppPolicy

_REOPEN_SECONDS = 1.0
_KEYS_A_SLICE = 2000
_GATHERING_TURNS = 6


class _Opened(NamedTuple):
    disk: Disk
    loaded: Index
    keys: list[file.Key]


class History:
    def __init__(
        self,
        path: Path,
        scheduler: Scheduler,
        directory: Directory,
        apps: Apps,
        keys: Keys,
        memory: MemoryParts,
    ) -> None:
        self._path, self._scheduler, self._directory, self._apps = path, scheduler, directory, apps
        self._keys = keys
        self.queue_budget: Budget[str] = Budget(memory.history_queue)  # Publishes that wait for their commit.
        self.tail_budget: Budget[str] = Budget(memory.history_tail)
        self.index_budget: Budget[str] = Budget(memory.history_index)
        self._witness, self._tail = Witness(path), Tail(self.tail_budget)
        self._checkpoints = Checkpoints(path, self._wake)
        self._disk: Disk | None = None
        self._reopening: asyncio.Task[None] | None = None
        self._reopen_at = 0.0
        self._missed_events = False  # Whether any has passed without a number while the file was not open.
        self._inherited: Doubts = {}
        self._suspended = False
        self._working = False
        self._build(Index())

    @property
    def usable(self) -> bool:
        return self._disk is not None

    @property
    def busy(self) -> bool:
        waiting = bool(self._disk and (self._writer.waiting or self._eraser.rows))
        return self._working or self._reopening is not None or waiting

    def open(self, *, taking_over: bool = False) -> None:
        """Blocks. A worker that is taking over only reads, and calls `catch_up` for what comes later."""
        try:
            opened = self._load(None if taking_over else partial(file.begin, self._witness, False))
        except (sqlite3.Error, OSError) as error:  # Channels without history must work all the same.
            self._count_failure(error)
            return
        self._remember(opened.keys)
        self._disk = opened.disk
        self._replace(opened.loaded)
        if not taking_over:
            self.take_over()

    def give_up(self) -> None:
        """Until `sweep` can open the file again."""
        if disk := self._disk:
            self._disk = None
            disk.close()
        self._replace(Index())

    async def close(self) -> None:
        self.suspend(True)
        if self._reopening:
            await self._reopening
        await self._checkpoints.close()
        if disk := self._disk:
            self._disk = None
            try:
                await disk.run(file.end)
            except sqlite3.Error as error:
                self._count_failure(error)
            disk.close()
        self._witness.close()

    # An upgrade.

    def suspend(self, suspended: bool) -> None:
        """While the next worker reads the file, it only gains events."""
        self._suspended = self._cleaner.suspended = suspended
        self._eraser.check()

    def mark_closed(self) -> None:
        """Blocks. For a worker that is idle, and exits next."""
        try:
            if self._disk:
                file.end(self._disk.db)
        except sqlite3.Error as error:
            self._count_failure(error)

    def doubts(self) -> Doubts:
        """What the next worker cannot learn from the file."""
        return {app.id: (app.rules, app.rule_changes, sorted(app.broken)) for app in self._cleaner.in_doubt}

    def catch_up(self) -> None:
        if self._disk is None:
            return
        if file.version(self._disk.db) == (self.index.epoch, self.index.revision):
            self.index.load_new_events(self._disk.db)
        else:  # The old worker had a cleanup under way.
            self._replace(Index.load(self._disk.db))

    def inherit(self, doubts: Doubts) -> None:
        self._inherited = doubts

    def take_over(self) -> None:
        """From now on the file is this worker's to answer for."""
        doubts, self._inherited = self._inherited, {}
        if self._disk is None:
            return
        if not doubts:
            self._witness.vouch(Mark(self.index.revision, self.index.last_row))
        for app_id, (rules, rule_changes, broken) in doubts.items():
            app = self.index.app(app_id)
            app.rules, app.rule_changes, app.broken = rules, rule_changes, app.channels.keys() & broken
            self._cleaner.doubt(app)
        self.sweep()

    # Serving.

    def size(self, app_id: str) -> int:
        return self.index.apps[app_id].size if app_id in self.index.apps else 0

    def recoverable(self, policy: AppPolicy, channel: str) -> Window | None:
        if self._disk is None:
            return None
        app, window = self._app(policy), self.index.window(policy, channel)
        if channel in app.broken or (app.rule_changes and channel not in app.channels):
            return window._replace(first=window.head + 2)  # Its epoch is about to change.
        return window

    def append(
        self, policy: AppPolicy, events: list[Event], key: bytes | None, done: Done[list[bytes]]
    ) -> None:
        """Sets the events' positions and answers with their payloads, or with none if `key` has been seen."""
        if self._disk is None:
            done(UNAVAILABLE)
        else:
            self._writer.append(policy, self._app(policy), events, key, done)
            self._wake()

    def knows(self, app_id: str) -> bool:
        """Whether `skip` could have anything to do for that app."""
        return self._disk is None or app_id in self.index.apps

    def skip(self, policy: AppPolicy, channel: str) -> None:
        """An event is about to pass without a number. If the channel once had history, its epoch ends."""
        if self._disk is None:
            self._missed_events = True
            self._witness.void()
        elif app := self.index.apps.get(policy.identity):
            self._cleaner.follow_rules(policy, app)
            if channel in app.channels:
                app.broken.add(channel)
                self._cleaner.doubt(app)

    def read(self, policy: AppPolicy, channel: str, after: int, limit: int, done: Done[Page]) -> None:
        if self._disk is None:
            done(UNAVAILABLE)
        else:
            self._reader.read(policy, channel, after, limit, done)

    def erase(self, policy: AppPolicy, channel: str, seq: int | None, done: Done[None]) -> None:
        if self._disk is None:
            done(UNAVAILABLE)
        else:
            self._eraser.erase(policy.owner, self._app(policy), channel, seq, done)
            self._wake()

    def tick(self) -> None:
        if self._disk:
            self._eraser.check()
            if self._retention.tick():
                self._scheduler.counters["history_squeezes"] += 1
            if self._cleaner.due or self._retention.untrimmed:
                self._wake()

    def sweep(self) -> None:
        if self._disk:
            self._retention.sweep()
            if self._cleaner.due:
                self._wake()
        elif not self.busy and not self._suspended and time.monotonic() >= self._reopen_at:
            self._reopening = asyncio.create_task(self._reopen())

    def _app(self, policy: AppPolicy) -> AppIndex:
        app = self.index.app(policy.identity)
        if app.rules != policy.history_rules:
            self._cleaner.follow_rules(policy, app)
            self._wake()
        return app

    def _build(self, index: Index) -> None:
        self.index = index
        self._cleaner = Cleaner(index, self._witness, self._apps)
        self._cleaner.suspended = self._suspended
        self._retention = Retention(index, self._cleaner, self._directory, self._apps, self.index_budget)
        self._reader = Reader(index, self._tail, self._scheduler, self._wake)
        self._writer = Writer(
            index,
            self._tail,
            self._keys,
            self._retention,
            self._witness,
            self._checkpoints,
            self.queue_budget,
        )
        self._eraser = Eraser(self._cleaner, self._tail)
        parts = self._cleaner, self._eraser, self._reader, self._writer
        self._sources = deque([each.next_job for each in parts])

    def _replace(self, index: Index) -> None:
        self._retention.release()
        self._tail.clear()
        self._build(index)

    def _load(self, begin: Callable[[sqlite3.Connection], None] | None) -> _Opened:
        """Touches nothing but the files, so it may run on any thread."""
        disk = Disk(self._path, file.MIGRATIONS)
        try:
            if begin:
                begin(disk.db)
            # In an upgrade the keys come with the snapshot, which knows all their owners.
            keys = file.keys(time.time() - KEEP_SECONDS, disk.db) if begin else []
            return _Opened(disk, Index.load(disk.db), keys)
        except BaseException:
            disk.close()
            raise

    def _remember(self, keys: list[file.Key]) -> None:
        now = time.time()
        for key, at, app_id in keys:
            self._keys.add(key, min(at, now), self._directory.owner_of(app_id) if app_id else "")

    async def _reopen(self) -> None:
        missed_events = self._missed_events
        try:
            opened = await asyncio.to_thread(self._load, partial(file.begin, self._witness, missed_events))
        except (sqlite3.Error, OSError) as error:
            self._count_failure(error)
            self._reopen_at = time.monotonic() + _REOPEN_SECONDS
        else:
            for start in range(0, len(opened.keys), _KEYS_A_SLICE):
                self._remember(opened.keys[start : start + _KEYS_A_SLICE])
                await asyncio.sleep(0)
            if missed_events == self._missed_events:
                self._disk, self._missed_events = opened.disk, False
                self._replace(opened.loaded)
                self.take_over()
            else:  # The next attempt changes the epoch.
                await asyncio.to_thread(opened.disk.close)
        finally:
            self._reopening = None

    def _wake(self) -> None:
        if not self._working:
            self._working = True
            self._gather()

    def _gather(self, turns: int = _GATHERING_TURNS, queued: int = -1) -> None:
        """A commit costs as much as ten events, so it waits while each turn of the loop brings more."""
        if turns and self.queue_budget.used > queued:
            self._scheduler.loop.call_soon(self._gather, turns - 1, self.queue_budget.used)
        else:
            self._next_job()

    def _next_job(self) -> None:
        self._working = False  # Until a job is really running, so that a fault cannot stop all later ones.
        if self._disk is None:
            return
        if self._retention.untrimmed:
            self._retention.trim_some()
        for _ in range(len(self._sources)):
            self._sources.rotate(-1)
            if job := self._sources[-1]():
                self._run(self._disk, job)
                return
        if self._retention.untrimmed:
            self._wake()

    def _run(self, disk: Disk, job: Job) -> None:
        def finished(future: Future[Any]) -> None:
            if error := future.exception():
                self._count_failure(error)
            try:
                job.then(error is None, None if error else future.result())
            finally:
                self._scheduler.soon(self._gather)  # After the answers, which bring the next publishes.

        disk.run(job.work).add_done_callback(finished)
        self._working = True

    def _count_failure(self, error: BaseException) -> None:
        self._scheduler.counters["history_failures"] += 1
        log.occasionally("history cannot use its file", file=str(self._path), error=str(error))
