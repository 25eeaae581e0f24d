"""Carries changes from the store to this machine's workers, and their usage back."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from keepwire.logs import log
from keepwire.settings.server import Settings
from keepwire.system import files
from keepwire.tenants import roster_writer, usage
from keepwire.tenants.errors import StoreError
from keepwire.tenants.meter import ELSEWHERE, RESAVE_INTERVAL, Line, Sheet, day_of, read_sheet, usage_folder
from keepwire.tenants.roster import read_roster, roster_path
from keepwire.tenants.tables import Tables

_ABANDONED_AFTER = 10 * RESAVE_INTERVAL
_USAGE_INTERVAL = 0.5


class Sync:
    def __init__(self, settings: Settings, tables: Tables, clock: Callable[[], float] = time.time) -> None:
        self.problem: str | None = None  # Why the last step failed.
        self.failures = 0
        self._tables = tables
        self._clock = clock
        self._roster = roster_path(settings)
        self._roster_seen: tuple[files.Stamp | None, str | None] = (None, None)
        self._folder = usage_folder(settings)
        self._stored: dict[Path, tuple[files.Stamp, dict[Line, int]]] = {}
        self._elsewhere: Sheet | None = None
        self._usage_due = 0.0

    def step(self) -> None:
        """Blocks. A failure is logged and kept in `problem`, and the next step tries again."""
        try:
            if roster_writer.revision(self._tables) != self._roster_revision():
                roster_writer.write(self._roster, self._tables)
            if time.monotonic() >= self._usage_due:
                self.move_usage()
                self._usage_due = time.monotonic() + _USAGE_INTERVAL
        except (StoreError, OSError) as error:
            self.problem = str(error)
            self.failures += 1
            what = (
                "the tenant store is down" if isinstance(error, StoreError) else "the data folder is failing"
            )
            log.occasionally(f"{what}; known apps go on working", error=self.problem)
        else:
            if self.problem:
                log.info("the tenant store is back")
            self.problem = None

    def move_usage(self) -> None:
        """Stores this machine's sheets, and writes the one that says what was used anywhere else."""
        tables, now = self._tables, self._clock()
        runs = set()
        for path in self._folder.glob("*.*.json"):
            run, stamp = path.name.split(".")[1], files.stamp(path)
            if stamp is None:
                continue
            if run != ELSEWHERE:
                self._store_sheet(path, stamp)
            age = abs(now - stamp[1] / 1e9)  # The clock may have been far ahead when it was written.
            if age > _ABANDONED_AFTER and path.name != f"{day_of(now)}.{ELSEWHERE}.json":
                path.unlink(missing_ok=True)
            else:
                runs.add(run)
        self._stored = {path: stored for path, stored in self._stored.items() if path.exists()}
        day = day_of(now)
        lines = usage.messages_by_account(tables, day, runs) + usage.telemetry_by_app(tables, day, runs)
        elsewhere = Sheet(day, ELSEWHERE, lines)
        if self._elsewhere is None or self._elsewhere.day != elsewhere.day:
            usage.forget_old(tables, elsewhere.day)
        if elsewhere != self._elsewhere or ELSEWHERE not in runs:
            elsewhere.save(self._folder)
            self._elsewhere = elsewhere

    def _store_sheet(self, path: Path, stamp: files.Stamp) -> None:
        seen, amounts = self._stored.get(path, (None, {}))
        if stamp == seen:
            return
        with suppress(FileNotFoundError):  # During an upgrade, two consoles share the folder.
            if sheet := read_sheet(path):
                news = [(line, amount) for line, amount in sheet.lines if amounts.get(line) != amount]
                usage.record(self._tables, sheet, news)
                amounts = dict(sheet.lines)
            self._stored[path] = stamp, amounts

    def _roster_revision(self) -> str | None:
        """From the file itself, because commands write it too, and it may be lost or damaged."""
        stamp = files.stamp(self._roster)
        if stamp != self._roster_seen[0]:
            try:
                self._roster_seen = stamp, read_roster(self._roster).revision
            except (OSError, ValueError):
                return None
        return self._roster_seen[1]
