"""Counts each app's usage by the day, without a database.

Each run of a worker writes its totals to one file a day in run/usage (a `Sheet`). An account's total today is
the sum of this run's, the other files in that folder, and what `sync` has found in the store from anywhere
else. So quotas hold across restarts even while the store is down.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from keepwire.logs import log
from keepwire.settings.intake import DAILY_BUDGETS
from keepwire.settings.server import Settings
from keepwire.system import files
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import AppPolicy

MESSAGES = "messages"
PEAK_CONNECTIONS = "peak_connections"
ELSEWHERE = "elsewhere"  # In place of a run's id, on the sheet that `sync` writes.
RESAVE_INTERVAL = 60  # A sheet is saved this often even if unchanged, because `sync` clears away old ones.

Line = tuple[str, str, str]  # The metric, and the identities of the account and the app.


class Sheet(msgspec.Struct, tag="meter"):
    day: str
    run: str
    lines: list[tuple[Line, int]]
    version: int = 1

    def save(self, folder: Path) -> None:
        files.replace(folder / f"{self.day}.{self.run}.json", msgspec.json.encode(self))

    def totals(self) -> Counter[Line]:
        """Of what has a daily quota: each account's, with "" for the app, and each app's, likewise."""
        totals: Counter[Line] = Counter()
        for (metric, account, app), amount in self.lines:
            if metric == MESSAGES or metric in DAILY_BUDGETS:
                totals[metric, account, ""] += amount
            if metric in DAILY_BUDGETS:
                totals[metric, "", app] += amount
        return totals


def usage_folder(settings: Settings) -> Path:
    return settings.data_dir / "run" / "usage"


def day_of(now: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(now))


def read_sheet(path: Path) -> Sheet | None:
    """None if its content is bad. Raises OSError."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=Sheet)
    except (msgspec.DecodeError, UnicodeError) as error:
        log.occasionally("usage sheet is unreadable", path=path, error=str(error))
        return None


class Meter:
    """Make it after the first `Roster.refresh`, so that accounts start with what they have used."""

    def __init__(
        self, settings: Settings, directory: Directory, clock: Callable[[], float] = time.time
    ) -> None:
        self._directory = directory
        self._clock = clock
        self._folder = _Folder(usage_folder(settings))
        self._thread = ThreadPoolExecutor(1, "meter")
        self._job: Future[None] | None = None
        self._policies: set[AppPolicy] = set()
        self._finished: list[Sheet] = []  # Days that have ended since the last job.
        self._day, self._run = day_of(clock()), secrets.token_hex(8)
        self._amounts: Counter[Line] = Counter()
        self._totals: Counter[Line] = Counter()  # This run's, as `Sheet.totals` has them.
        self.restore(self._sheet())

    def add(self, policy: AppPolicy, metric: str, amount: int) -> None:
        """Meters anything else, such as telemetry. It becomes a column of the usage report."""
        self._amounts[_line(metric, policy)] += amount
        if metric in DAILY_BUDGETS:
            self._totals[metric, policy.quota.identity, ""] += amount
            self._totals[metric, "", policy.identity] += amount

    def used_today(self, metric: str, *, account: str = "", app: str = "") -> int:
        """Of what has a daily quota: by an account or else by an app, on every machine."""
        others = self._folder.others.get((self._day, self._run), Counter())
        return self._totals[metric, account, app] + others[metric, account, app]

    def tick(self) -> None:
        """Call it once a second. It never waits for the disk."""
        self._take()
        if (today := day_of(self._clock())) != self._day:
            self._finished.append(self._sheet())
            # With a new id, a clock that is set back over midnight cannot overwrite a sheet.
            self._day, self._run = today, secrets.token_hex(8)
            self._amounts.clear()
            self._totals.clear()
        self._update_quotas()
        if self._job is None or self._job.done():
            self._start_job()

    def flush(self) -> None:
        self._take()
        self._start_job().result()

    def capture(self) -> Sheet:
        self._take()
        return self._sheet()

    def restore(self, record: Sheet) -> None:
        """Continue the captured run, so that an upgrade keeps writing to the same file."""
        self._day, self._run = record.day, record.run
        self._amounts = Counter(dict(record.lines))
        self._totals = record.totals()
        self._folder.read_others(record.day, record.run)
        self._update_quotas()

    def _take(self) -> None:
        # Include the last tick's apps: one may have been deleted with messages still uncounted.
        earlier, self._policies = self._policies, set(self._directory)
        for policy in earlier | self._policies:
            if policy.messages:
                line = _line(MESSAGES, policy)
                self._amounts[line] += policy.messages
                self._totals[MESSAGES, line[1], ""] += policy.messages
                policy.messages = 0
            if policy.connections > 0:
                line = _line(PEAK_CONNECTIONS, policy)
                self._amounts[line] = max(self._amounts[line], policy.connections)

    def _update_quotas(self) -> None:
        for quota in self._directory.quotas.values():
            quota.messages_today = self.used_today(MESSAGES, account=quota.identity)

    def _sheet(self) -> Sheet:
        return Sheet(self._day, self._run, list(self._amounts.items()))

    def _start_job(self) -> Future[None]:
        sheets, self._finished = [*self._finished, self._sheet()], []
        self._job = self._thread.submit(self._folder.exchange, sheets)
        return self._job


def _line(metric: str, policy: AppPolicy) -> Line:
    return metric, policy.quota.identity, policy.identity


class _Folder:
    """The blocking half, which runs on the meter's thread."""

    def __init__(self, path: Path) -> None:
        self.others: dict[tuple[str, str], Counter[Line]] = {}  # Keyed by the day and run that it holds for.
        self._path = path
        self._read: dict[Path, tuple[files.Stamp | None, Counter[Line]]] = {}
        self._unsaved: dict[str, Sheet] = {}
        self._saved: Sheet | None = None
        self._saved_at = 0.0

    def exchange(self, sheets: list[Sheet]) -> None:
        today = sheets[-1]
        if sheets != [self._saved] or time.monotonic() > self._saved_at + RESAVE_INTERVAL:
            self._unsaved |= {sheet.run: sheet for sheet in sheets if sheet.lines}
        try:
            for sheet in list(self._unsaved.values()):
                sheet.save(self._path)
                del self._unsaved[sheet.run]
                self._saved, self._saved_at = sheet, time.monotonic()
        except OSError as error:
            log.occasionally("usage could not be saved; trying again", error=str(error))
        self.read_others(today.day, today.run)

    def read_others(self, day: str, run: str) -> None:
        read = {}
        # Where the folder cannot be read just now, the last figures stand.
        with suppress(OSError):
            for path in self._path.iterdir() if self._path.exists() else ():
                if path.name.startswith(day) and run not in path.name:
                    stamp, known = files.stamp(path), self._read.get(path)
                    if known and known[0] == stamp:
                        read[path] = known
                    elif sheet := read_sheet(path):
                        read[path] = stamp, sheet.totals()
            total: Counter[Line] = Counter()
            for _, totals in read.values():
                total.update(totals)
            self._read, self.others = read, {(day, run): total}
