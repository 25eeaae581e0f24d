"""The charts' past, in a SQLite file of its own that is safe to delete.

Each reading leaves a row for the whole server, and one for each app that was not idle. So an app without
a row was at zero, and a time without the server's row is a gap. The server's row also stops repeats: of two
consoles that overlap in an upgrade, only the first to write it is counted.
"""

import asyncio
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import json

from keepwire.logs import log
from keepwire.tenants.errors import StoreDown
from keepwire.tools.console.sampler import Sample, Sampler, app_identity

Span = Literal["30m", "24h", "30d"]

# Seconds a point, and points.
STEPS: dict[Span, tuple[int, int]] = {"30m": (5, 360), "24h": (300, 288), "30d": (7200, 360)}
PERIOD = STEPS["30m"][0]
_SERVER = ""  # No app has this identity.

_SCHEMA = """
CREATE TABLE IF NOT EXISTS points (
    step INTEGER, time INTEGER, app TEXT, connections INTEGER, channels INTEGER, rates REAL, readings INTEGER,
    PRIMARY KEY (step, time, app)
) WITHOUT ROWID;
-- The most messages a second in a reading. Apart from `points`, to which 0.1.0 writes by position.
CREATE TABLE IF NOT EXISTS peaks (
    step INTEGER, time INTEGER, owner TEXT, rate REAL, PRIMARY KEY (step, time, owner)
) WITHOUT ROWID
"""
_RAISE_PEAK = """
INSERT INTO peaks VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET rate = max(rate, excluded.rate)
"""
_READ_PEAK = """
SELECT max(rate) FROM json_each(:times) AS times
CROSS JOIN peaks ON step = :step AND peaks.time = times.value AND owner = :owner
"""
_ROLL_UP = """
INSERT INTO points SELECT :step, :time / :step * :step, app, connections, channels, rates, 1
FROM points WHERE step = :period AND time = :time
ON CONFLICT DO UPDATE SET connections = max(connections, excluded.connections),
    channels = max(channels, excluded.channels), rates = rates + excluded.rates, readings = readings + 1
"""
_READ = """
SELECT times.value, total(apps.connections), total(apps.channels), total(apps.rates) / server.readings
FROM json_each(:times) AS times
CROSS JOIN points AS server ON server.step = :step AND server.time = times.value AND server.app = ''
LEFT JOIN points AS apps ON apps.step = :step AND apps.time = times.value
    AND apps.app IN (SELECT value FROM json_each(:apps))
GROUP BY times.value
"""


class Point(NamedTuple):
    connections: int
    channels: int
    messages: float  # A second.


@dataclass
class Chart:
    """Peak connections and channels, and mean messages a second, in each step. Null is a gap."""

    step: int
    times: list[int]
    connections: list[float | None]
    channels: list[float | None]
    messages: list[float | None]
    peak_messages: float | None = field(
        metadata={"description": "The most a second in any one reading, of 5 seconds."}
    )


class Charts:
    """Every method blocks."""

    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / "charts-v1.db"
        # While one connection stays open, closing the others does not checkpoint and delete the log.
        self._keep_open: sqlite3.Connection | None = None

    def record(self, now: float, apps: dict[str, Point], owners: Mapping[str, float] = {}) -> None:
        """`owners` has messages a second, under "app:IDENTITY" and "account:IDENTITY"."""
        at = int(now) // PERIOD * PERIOD
        server = [sum(column) for column in zip(Point(0, 0, 0), *apps.values(), strict=True)]
        insert = "INSERT OR IGNORE INTO points VALUES (?, ?, ?, ?, ?, ?, 1)"
        with self._database() as database:
            if not database.execute(insert, (PERIOD, at, _SERVER, *server)).rowcount:
                return
            database.executemany(insert, ((PERIOD, at, app, *row) for app, row in apps.items() if any(row)))
            for step, points in STEPS.values():
                if step != PERIOD:
                    database.execute(_ROLL_UP, {"step": step, "period": PERIOD, "time": at})
                    rates = ((_SERVER, server[2]), *owners.items())
                    database.executemany(
                        _RAISE_PEAK, ((step, at // step * step, *each) for each in rates if each[1])
                    )
                for table in ("points", "peaks"):
                    database.execute(
                        f"DELETE FROM {table} WHERE step = ? AND time < ?", (step, at - step * points)
                    )

    def read(
        self, now: float, span: Span, apps: Iterable[str] | None, since: int = 0, owner: str = _SERVER
    ) -> Chart:
        """The sum of `apps`, which are all that `owner` has; or with None the whole server."""
        step, points = STEPS[span]
        last = int(now) // step * step
        times = [at for at in range(last - step * (points - 1), last + 1, step) if at >= since]
        wanted = [_SERVER] if apps is None else list(apps)
        with self._database() as database:
            values = {
                "step": step,
                "times": json.encode(times).decode(),
                "apps": json.encode(wanted).decode(),
            }
            found = {row[0]: row[1:] for row in database.execute(_READ, values)}
            (peak,) = database.execute(_READ_PEAK, values | {"owner": owner}).fetchone()
        if times and last not in found:  # Its reading may be under way: too early to call it a gap.
            times.pop()
        connections, channels, messages = (
            [round(found[at][column], 2) if at in found else None for at in times] for column in range(3)
        )
        peak = max((round(rate, 2) for rate in (peak, *messages) if rate is not None), default=None)
        return Chart(
            step=step,
            times=times,
            connections=connections,
            channels=channels,
            messages=messages,
            peak_messages=peak,
        )

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._keep_open is None:
                self._path.touch(0o600)  # SQLite gives its side files the same mode.
                first = sqlite3.connect(self._path, check_same_thread=False)
                first.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA}")
                self._keep_open = first
            with closing(sqlite3.connect(self._path)) as database, database:
                database.execute("PRAGMA synchronous = NORMAL")
                yield database
        except (OSError, sqlite3.Error) as error:
            raise StoreDown(f"the charts' file, {self._path.name}, cannot be used: {error}") from None


class Recorder:
    """Reads the workers once a period, whether or not anyone is watching."""

    def __init__(self, sampler: Sampler, charts: Charts, account_of: Callable[[str], str | None]) -> None:
        self._account_of = account_of
        self._sampler = sampler
        self._charts = charts
        self._before: Sample | None = None
        self.rates: dict[str, float] | None = None  # Each app's messages a second, in the last period.

    async def run(self) -> None:
        while True:
            try:
                await self.record(time.time())
            except StoreDown as error:
                log.occasionally("cannot record the charts", error=str(error))
            except Exception:  # noqa: BLE001 - a fault costs a gap, and must not end the recording.
                log.exception("cannot record the charts")
            # Just after the next period begins, unless that is too soon to give a fair rate.
            await asyncio.sleep(max(PERIOD - time.time() % PERIOD + 0.05, PERIOD / 2))

    async def record(self, now: float) -> None:
        sample = await self._sampler.fresh()
        before, self._before = self._before, sample
        if sample.error or before is None or before.error:
            self.rates = None
            return
        self.rates = rates = message_rates(before, sample)
        points = {
            identity: Point(app["connections"], app["occupancy"]["channels"], rates.get(identity, 0))
            for identity, app in sample.apps.items()
        }
        owners = defaultdict[str, float](float)
        for identity, rate in rates.items():
            owners[f"app:{identity}"] = rate
            if rate and (account := self._account_of(identity)):
                owners[f"account:{account}"] += rate
        await asyncio.to_thread(self._charts.record, now, points, owners)


def message_rates(before: Sample, after: Sample) -> dict[str, float]:
    """A message is an event or its delivery to one socket, as plans count them."""
    earlier, seconds = _messages(before), max(after.taken - before.taken, 0.001)
    rates: dict[str, float] = {}
    for (worker, identity), count in _messages(after).items():
        if worker in before.workers:
            start = earlier.get((worker, identity), 0)
            added = count - start if count >= start else count  # After a crash it counts from zero.
            rates[identity] = rates.get(identity, 0) + added / seconds
    return rates


def _messages(sample: Sample) -> dict[tuple[str, str], int]:
    return {
        (worker, app_identity(app)): sum(
            app["counters"][name] for name in ("events", "client_events", "deliveries")
        )
        for worker, answer in sample.workers.items()
        for app in answer["apps"]
    }
