"""What must outlive the worker: pending deliveries, and the members and channels that were announced.

Changes gather in memory and are written together, so an announcement and its delivery commit as one.
The file is not made until there is something to write.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from time import monotonic

import msgspec

from keepwire.logs import log
from keepwire.system.sqlite import Disk, connect
from keepwire.webhooks.records import Delivery, Unsaved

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
"""
_PATIENCE = 1.0  # Seconds that deliveries wait for a slow disk.
_MAX_UNSAVED = 200_000


class Journal:
    def __init__(
        self, path: Path, on_written: Callable[[], None], on_lost: Callable[[Iterable[Delivery]], None]
    ) -> None:
        self._path, self._on_written, self._on_lost = path, on_written, on_lost
        self._disk: Disk | None = None
        self._unsaved = Unsaved({}, {})
        self._saving = Unsaved({}, {})
        self._saving_since = 0.0
        self._writer: asyncio.Task[None] | None = None
        self._held = True

    def load(self) -> tuple[list[str], list[Delivery]]:
        """The announced keys, and the deliveries oldest first. It blocks, so call it before serving."""
        if not self._path.exists():
            return [], []
        try:
            with closing(connect(self._path, _MIGRATIONS)) as db:
                rows = db.execute("SELECT kind, key, value FROM entries ORDER BY key").fetchall()
            decode = msgspec.json.Decoder(Delivery).decode
            deliveries = [decode(value) for kind, _, value in rows if kind == "delivery"]
            return [key for kind, key, _ in rows if kind == "announced"], deliveries
        except (sqlite3.Error, msgspec.DecodeError) as error:
            aside = self._path.with_suffix(".damaged")
            log.error("webhook journal unreadable; starting a new one", error=str(error), kept_as=str(aside))
            for suffix in ("", "-wal", "-shm"):
                with suppress(OSError):
                    Path(f"{self._path}{suffix}").replace(f"{aside}{suffix}")
            return [], []

    def set_announced(self, key: str, announced: bool) -> None:
        self._unsaved.announced[key] = announced or None
        self._changed()

    def set_delivery(self, delivery_id: str, delivery: Delivery | None) -> None:
        self._unsaved.deliveries[delivery_id] = delivery
        self._changed()

    def is_writing(self, delivery_id: str) -> bool:
        """Whether the delivery should wait for its commit, which `on_written` will report."""
        if delivery_id not in self._unsaved.deliveries and delivery_id not in self._saving.deliveries:
            return False
        return monotonic() < self._saving_since + _PATIENCE

    def release(self) -> None:
        self._held = False
        self._changed()

    async def hold(self) -> None:
        """Writes what there is, and then nothing until `release`."""
        was_held, self._held = self._held, True
        if self._writer:
            await asyncio.wait([self._writer])
        if not was_held:
            self._start_writer()
        if self._writer:
            await asyncio.wait([self._writer])

    async def close(self) -> None:
        await self.hold()
        if disk := self._disk:
            self._disk = None
            await asyncio.to_thread(disk.close)

    def capture(self) -> Unsaved:
        saving, unsaved = self._saving, self._unsaved
        return Unsaved(saving.announced | unsaved.announced, saving.deliveries | unsaved.deliveries)

    def restore(self, record: Unsaved) -> None:
        self._unsaved = Unsaved(dict(record.announced), dict(record.deliveries))

    def _changed(self) -> None:
        if len(self._unsaved.announced) + len(self._unsaved.deliveries) > _MAX_UNSAVED:
            self._lose(self._unsaved, "the disk is too slow")
            self._unsaved = Unsaved({}, {})
        if not self._held:
            self._start_writer()

    def _start_writer(self) -> None:
        if not self._writer and (self._unsaved.announced or self._unsaved.deliveries):
            self._saving_since = monotonic()
            self._writer = asyncio.create_task(self._write())

    async def _write(self) -> None:
        self._saving, self._unsaved = self._unsaved, Unsaved({}, {})
        changes = self._saving.announced, self._saving.deliveries
        try:
            disk = self._disk = self._disk or await asyncio.to_thread(Disk, self._path, _MIGRATIONS)
            await disk.run(lambda db: db.execute(_WRITE, list(map(_as_json, changes))).close())
        except (sqlite3.Error, OSError) as error:
            self._lose(self._saving, str(error))  # Webhooks still go out, from memory.
        finally:
            self._saving, self._writer = Unsaved({}, {}), None
        self._changed()
        self._on_written()

    def _lose(self, changes: Unsaved, error: str) -> None:
        log.occasionally("webhook journal not written", path=str(self._path), error=error)
        self._on_lost(filter(None, changes.deliveries.values()))


def _as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
