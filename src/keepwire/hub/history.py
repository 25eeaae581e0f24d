"""The history of a node on its own: numbers events, commits them in groups, and reads them back.

One job is on the disk's thread at a time. Numbers are given out as a group is formed and shown to
nobody until it is committed, so a failed commit leaves no trace.
"""

import sqlite3
import time
from asyncio import Future
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from keepwire.hub import history_file
from keepwire.hub.broker import Done, Event, Page, Stored
from keepwire.hub.hub import Hub
from keepwire.hub.idempotency import KEEP_SECONDS, Keys
from keepwire.hub.retention import Retention
from keepwire.hub.streams import Shelf
from keepwire.hub.tail import Tail
from keepwire.logs import log
from keepwire.net.frames import encode
from keepwire.net.outbox import WRITE_SIZE
from keepwire.protocol import outbound
from keepwire.protocol.inbound import Resume
from keepwire.protocol.outbound import Position
from keepwire.system.sqlite import Disk
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import AppPolicy, Refusal

_MAX_LOADS = 3  # For one read. Rows may be trimmed, or leave the tail, while it waits.
_REOPEN_SECONDS = 5.0
_QUEUE_SIZE = 64 * 1024 * 1024
_UNAVAILABLE = Refusal(
    "history_unavailable", "history cannot be stored or read; see the server's log", 503, 5
)
_BEHIND = Refusal("history_behind", "the disk is not keeping up with history", 503, 1)


class Numbered(Struct, gc=False):
    event: Event
    position: Position
    frame: bytes


class _Append(Struct):
    policy: AppPolicy
    events: list[Event]
    key: bytes | None
    done: Done[list[Numbered]]
    size: int


class History:
    def __init__(self, hub: Hub, directory: Directory, path: Path) -> None:
        self._reactor = hub.reactor
        self._path = path
        self._disk: Disk | None = None
        self._epoch = ""
        self.shelves: dict[str, Shelf] = {}
        self.keys = Keys()
        self.retention = Retention(hub, directory, self.shelves)
        self._last_row = 0
        self._appends: deque[_Append] = deque()
        self._queued_size = 0
        self._tail = Tail()
        self._reopen_at = 0.0
        self._loaded_last = False
        self.busy = False

    def open(self, *, taking_over: bool = False) -> None:
        """Blocks. A worker that is taking over only reads, and calls `catch_up` for what comes later."""
        try:
            self._disk = Disk(self._path, history_file.MIGRATIONS)
            self._epoch = (history_file.epoch if taking_over else history_file.begin)(self._disk.db)
            self._read_index(self._disk.db)
        except (sqlite3.Error, OSError) as error:  # Channels without history must work all the same.
            self._count_failure(error)
            self.give_up()

    @property
    def usable(self) -> bool:
        return self._disk is not None

    def give_up(self) -> None:
        """Until `reopen_if_broken` succeeds."""
        if self._disk:
            self._disk.close()
        self._disk, self._last_row, self._reopen_at = None, 0, time.monotonic() + _REOPEN_SECONDS
        self.shelves.clear()

    def _read_index(self, db: sqlite3.Connection) -> None:
        for app, generation, rules in db.execute("SELECT app, generation, rules FROM generations"):
            self._shelf(app).generation, self._shelf(app).rules = generation, rules
        for app, channel, generation, seq, at in db.execute(
            "SELECT app, channel, generation, seq, at FROM heads"
        ):
            stream = self._shelf(app).stream(channel, generation)
            stream.head, stream.written_at = seq, at
        for key, at in db.execute("SELECT key, at FROM keys WHERE at > ?", (time.time() - KEEP_SECONDS,)):
            self.keys.add(key, at)
        self.catch_up()

    def catch_up(self) -> None:
        if self._disk:
            query = "SELECT id, app, channel, generation, seq, at, size FROM events WHERE id > ? ORDER BY id"
            for row, app, channel, generation, seq, at, size in self._disk.db.execute(
                query, (self._last_row,)
            ):
                shelf, self._last_row = self._shelf(app), row
                shelf.append(shelf.stream(channel, generation), row, seq, at, size)

    async def close(self) -> None:
        if disk := self._disk:
            self._disk = None
            try:
                await disk.run(history_file.end)
            except sqlite3.Error as error:
                self._count_failure(error)
            disk.close()

    def position(self, app: str, channel: str) -> Position | None:
        if self._disk is None:
            return None
        shelf = self._shelf(app)
        stream = shelf.streams.get(channel)
        if stream is None:
            return Position(f"{self._epoch}{shelf.generation}", 0)
        return Position(f"{self._epoch}{stream.generation}", stream.head)

    def can_resume(self, policy: AppPolicy, channel: str, resume: Resume) -> bool:
        position = self.position(policy.settings.id, channel)
        if position is None or position.epoch != resume.epoch or not policy.rule(channel).history:
            return False
        if resume.seq == 0 and self._shelf(policy.settings.id).rules not in ("", policy.history_rules):
            return False  # The generation is about to change.
        return self._first(policy, channel) - 1 <= resume.seq <= position.seq

    def append(
        self, policy: AppPolicy, events: list[Event], key: bytes | None, done: Done[list[Numbered]]
    ) -> None:
        """Answers with no events if `key` has been seen."""
        size = sum([len(event.data) for event in events])
        if self._disk is None:
            done(_UNAVAILABLE)
        elif self._queued_size > _QUEUE_SIZE:
            done(_BEHIND)
        else:
            self._queued_size += size
            self._appends.append(_Append(policy, events, key, done, size))
            self._wake()

    def read(
        self, policy: AppPolicy, channel: str, after: int, limit: int, done: Done[Page], loads: int = 0
    ) -> None:
        position = self.position(policy.settings.id, channel)
        if position is None:
            done(_UNAVAILABLE)
            return
        stream = self._shelf(policy.settings.id).streams.get(channel)
        rows = stream.rows_after(after, limit, WRITE_SIZE) if stream else ()
        if (events := self._tail.get(rows)) is not None:
            done(Page(position.epoch, self._first(policy, channel), position.seq, events))
        elif loads >= _MAX_LOADS:
            done(_UNAVAILABLE)
        else:
            self._tail.waiting.append(
                (rows, partial(self.read, policy, channel, after, limit, done, loads + 1))
            )
            self._wake()

    def tick(self) -> None:
        if self._disk and self.retention.sweep():
            self._wake()

    def reopen_if_broken(self) -> None:
        if self._disk is None and time.monotonic() >= self._reopen_at:
            self.open()

    def _shelf(self, app: str) -> Shelf:
        return self.shelves.get(app) or self.shelves.setdefault(app, Shelf(app))

    def _first(self, policy: AppPolicy, channel: str) -> int:
        stream, rule = self._shelf(policy.settings.id).streams.get(channel), policy.rule(channel)
        return 1 if stream is None else stream.first(rule.history, time.time() - rule.history_age)

    def _wake(self) -> None:
        if not self.busy:
            self.busy = True
            self._reactor.loop.call_soon(self._next_job)  # By then the turn's other publishes are here.

    def _next_job(self) -> None:
        self.busy = False  # Until a job is really running, so that a fault here cannot stop all later ones.
        if self._disk is None:
            return
        if cleanup := self.retention.plan():
            self._run(partial(history_file.clean, cleanup), partial(self._cleaned, cleanup))
        elif self._tail.waiting and not (self._appends and self._loaded_last):  # Neither may starve.
            self._loaded_last = True
            self._load()
        elif self._appends:
            self._loaded_last = False
            self._commit()

    def _run(self, job: Callable[[sqlite3.Connection], Any], then: Callable[[bool, Any], None]) -> None:
        def finished(future: Future[Any]) -> None:
            if error := future.exception():
                self._count_failure(error)
            try:
                then(error is None, None if error else future.result())
            finally:
                self._reactor.soon(self._next_job)  # After the answers, which bring the next publishes.

        assert self._disk
        self._disk.run(job).add_done_callback(finished)
        self.busy = True

    def _cleaned(self, cleanup: history_file.Cleanup, succeeded: bool, _: None) -> None:
        self.retention.finish(cleanup, succeeded)

    def _commit(self) -> None:
        group: list[tuple[_Append, list[Numbered]]] = []
        values: list[Any] = []
        heads: dict[tuple[str, str], Position] = {}
        keys: set[bytes] = set()
        now, row = time.time(), self._last_row
        while self._appends and row - self._last_row + len(self._appends[0].events) <= history_file.MAX_ROWS:
            append = self._appends.popleft()
            numbered: list[Numbered] = []
            group.append((append, numbered))
            self._queued_size -= append.size
            app, key = append.policy.settings.id, append.key
            if key and (key in keys or key in self.keys):
                continue
            if key:
                keys.add(key)
            shelf = self._shelf(app)
            for event in append.events:
                name = event.channel
                stream = shelf.streams.get(name)
                generation = shelf.generation if stream is None else stream.generation
                last = heads.get((app, name))
                seq = 1 + (last.seq if last else 0 if stream is None else stream.head)
                position = heads[app, name] = Position(f"{self._epoch}{generation}", seq)
                frame = encode(outbound.event(event.name, name, event.data, *position))
                numbered.append(Numbered(event, position, frame))
                row += 1
                values += (
                    row,
                    app,
                    name,
                    generation,
                    seq,
                    now,
                    len(frame),
                    key,
                    event.sender,
                    event.name,
                    event.data,
                )
                key = None
        self._run(partial(history_file.append, values), partial(self._committed, group, now))

    def _committed(
        self, group: list[tuple[_Append, list[Numbered]]], at: float, succeeded: bool, _: None
    ) -> None:
        for append, numbered in group:
            if not succeeded:
                append.done(_UNAVAILABLE)
                continue
            shelf = self._shelf(append.policy.settings.id)
            for each in numbered:
                event, position, frame = each.event, each.position, each.frame
                self._last_row += 1
                stream = shelf.stream(event.channel, shelf.generation)
                shelf.append(stream, self._last_row, position.seq, at, len(frame))
                self._tail.put(self._last_row, Stored(position.seq, at, event.sender, frame))
                self.retention.appended(append.policy, shelf, stream)
            if append.key and numbered:
                self.keys.add(append.key, at)
            append.done(numbered)

    def _load(self) -> None:
        rows, readers = self._tail.next_load()
        self._run(partial(history_file.read, rows), partial(self._loaded, readers))

    def _loaded(self, readers: list[Callable[[], None]], _: bool, found: list[list[Any]] | None) -> None:
        for row, channel, generation, seq, at, sender, name, data in found or ():
            frame = encode(outbound.event(name, channel, data, f"{self._epoch}{generation}", seq))
            self._tail.put(row, Stored(seq, at, sender, frame))
        for reader in readers:
            self._reactor.soon(reader)

    def _count_failure(self, error: BaseException) -> None:
        self._reactor.counters["history_failures"] += 1
        log.occasionally("history cannot use its file", file=str(self._path), error=str(error))
