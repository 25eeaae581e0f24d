"""What must outlive the worker: deliveries, pending or given up, and the members and channels announced.

Changes gather in memory and are written together, so an announcement and its delivery commit as one.
What cannot be written is tried again every second. The file is not made until there is something
to write.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from time import monotonic

import msgspec
from msgspec.structs import astuple

from keepwire.limits.budget import Budget
from keepwire.logs import log
from keepwire.system.sqlite import Disk, connect, is_damage
from keepwire.webhooks.changes import GIVEN_UP, Changes, merged
from keepwire.webhooks.records import Delivery

_MIGRATIONS = (
    # The trigger lets one statement both add and remove.
    """
    CREATE TABLE entries (kind TEXT NOT NULL, key TEXT NOT NULL, value TEXT, PRIMARY KEY (kind, key));
    CREATE TRIGGER forget AFTER INSERT ON entries WHEN new.value IS NULL
    BEGIN DELETE FROM entries WHERE rowid = new.rowid; END
    """,
)
_WRITE = """
    INSERT OR REPLACE INTO entries (kind, key, value)
    SELECT 'announced', key, value FROM json_each(?) UNION ALL SELECT 'delivery', key, value FROM json_each(?)
    UNION ALL SELECT 'given up', key, value FROM json_each(?)
"""
_PATIENCE = 1.0  # Seconds that deliveries wait for a slow disk.
_RETRY_SECONDS = 1.0


class Journal:
    def __init__(
        self,
        path: Path,
        budget: Budget[str],
        on_written: Callable[[], None],
        on_lost: Callable[[Iterable[Delivery]], None],
    ) -> None:
        self._path, self._on_written, self._on_lost = path, on_written, on_lost
        self._disk: Disk | None = None
        self.changes = Changes(budget)
        self._writer: asyncio.Task[bool] | None = None
        self._retry_at: float | None = None  # While writes are failing.
        self._held = True

    def load(self) -> tuple[list[str], list[Delivery]]:
        """The announced keys, and the deliveries oldest first, with those given up. It blocks."""
        announced, deliveries, decode = [], [], msgspec.json.Decoder(Delivery).decode
        for kind, key, value in self._rows():
            if kind == "announced":
                announced.append(key)
            elif kind in ("delivery", "given up"):
                try:
                    deliveries.append(decode(value))
                except msgspec.DecodeError as error:
                    log.occasionally("a delivery in the webhook journal is unreadable", error=str(error))
                    (self.set_delivery if kind == "delivery" else self.set_given_up)("", key, None)
        return announced, deliveries

    def set_announced(self, owner: str, key: str, announced: bool) -> None:
        self.changes.set_announced(owner, key, announced, monotonic())
        self._changed()

    def set_delivery(self, owner: str, delivery_id: str, delivery: Delivery | None) -> None:
        if delivery and delivery.ending:
            self.set_given_up(owner, delivery_id, delivery)
            return
        if delivery and self._retry_at is not None and len(delivery.events) == 1:
            self._on_lost([delivery])
        self.changes.set_delivery(owner, delivery_id, delivery, monotonic())
        self._changed()

    def set_given_up(self, owner: str, delivery_id: str, delivery: Delivery | None) -> None:
        self.changes.set_delivery(owner, GIVEN_UP + delivery_id, delivery, monotonic())
        self._changed()

    def is_writing(self, delivery_id: str) -> bool:
        """Whether the delivery should wait for its commit, which `on_written` will report."""
        since = self.changes.unsaved_since(delivery_id)
        return since is not None and self._retry_at is None and monotonic() < since + _PATIENCE

    def tick(self, now: float) -> None:
        if self._retry_at is not None and now >= self._retry_at and not self._held:
            self._start_writer()

    def release(self) -> None:
        self._held = False
        self._changed()

    async def hold(self) -> None:
        """Writes what there is, and then nothing until `release`."""
        was_held, self._held = self._held, True
        if self._writer:
            await asyncio.wait([self._writer])
        for _ in range(0 if was_held else len(self.changes)):  # Not for as long as more keeps coming.
            if not (writer := self._start_writer()) or not await asyncio.shield(writer):
                return

    async def close(self) -> None:
        await self.hold()
        if disk := self._disk:
            self._disk = None
            await asyncio.to_thread(disk.close)

    def _rows(self) -> list[tuple[str, str, str]]:
        """Only damage sets the file aside. One that is merely out of reach is left for the next start."""
        for alone in (False, True) if self._path.exists() else ():
            try:
                with closing(connect(self._path, _MIGRATIONS, alone=alone)) as db:
                    return db.execute("SELECT kind, key, value FROM entries ORDER BY key").fetchall()
            except (sqlite3.Error, OSError) as error:
                if is_damage(error):
                    self._set_aside(error)
                    break
                if alone:
                    log.error("webhook journal not read", path=str(self._path), error=str(error))
        return []

    def _set_aside(self, error: Exception) -> None:
        aside = self._path.with_suffix(".damaged")
        log.error("webhook journal unreadable; starting a new one", error=str(error), kept_as=str(aside))
        for suffix in ("", "-wal", "-shm"):
            with suppress(OSError):
                Path(f"{self._path}{suffix}").replace(f"{aside}{suffix}")

    def _changed(self) -> None:
        if lost := self.changes.shed():
            self._report("the disk is not keeping up")
            if self._retry_at is None:  # Otherwise they have been counted.
                self._on_lost(filter(None, merged(lost).deliveries.values()))
        if not self._held and self._retry_at is None:
            self._start_writer()

    def _start_writer(self) -> "asyncio.Task[bool] | None":
        if not self._writer and self.changes:
            self._writer = asyncio.create_task(self._write())
        return self._writer

    async def _write(self) -> bool:
        parts, written = self.changes.take(), False
        values = [_as_json(each) for each in astuple(merged(parts))]
        try:
            disk = self._disk = self._disk or await asyncio.to_thread(Disk, self._path, _MIGRATIONS)
            await disk.run(lambda db: db.execute(_WRITE, values).close())
            written = True
        except (sqlite3.Error, OSError) as error:
            self._report(str(error))  # Webhooks still go out, from memory.
            if self._retry_at is None:
                self._on_lost(filter(None, self.changes.capture().deliveries.values()))
        finally:
            self.changes.finish(written)
            self._writer, self._retry_at = None, None if written else monotonic() + _RETRY_SECONDS
        self._changed()
        self._on_written()
        return written

    def _report(self, error: str) -> None:
        log.occasionally("webhook journal not written", path=str(self._path), error=error)


def _as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
