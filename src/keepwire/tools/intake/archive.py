"""The file that carries known series, streams and agents through an upgrade, a restart or a crash.

In an upgrade two intakes serve for a moment, and either may be the one that stays. So each writes the file
as it leaves, and one that finds the file written by another adds that to what it knows.
"""

import asyncio
from collections import Counter
from pathlib import Path
from typing import Literal

import msgspec

from keepwire.logs import log
from keepwire.system import files
from keepwire.tools.intake.agents import Agent
from keepwire.tools.intake.churn import Churn
from keepwire.tools.intake.ledger import Counts, Example, Ledgers
from keepwire.tools.intake.series import SavedSeries

CountRows = list[tuple[str, str, int]]


class _SavedApp(msgspec.Struct):
    series: SavedSeries
    churn: Churn
    untold: CountRows  # Counts that the other process lacks. Empty except in the save at exit.
    streams: SavedSeries | None = None
    stream_churn: Churn | None = None
    owner: str = ""
    agents: dict[str, Agent] = {}
    examples: dict[str, Example] = {}


class _Saved(msgspec.Struct):
    version: Literal[1]
    seed: int
    apps: dict[str, _SavedApp]


def as_rows(counts: Counts) -> CountRows:
    return [(family, name, value) for (family, name), value in counts.items()]


def as_counts(rows: CountRows) -> Counts:
    return Counter({(family, name): value for family, name, value in rows})


class Archive:
    def __init__(self, path: Path, ledgers: Ledgers) -> None:
        self.failures = 0
        self._path = path
        self._ledgers = ledgers
        self._stamp: files.Stamp | None = None
        self._told: dict[str, Counts] = {}
        self._busy = asyncio.Lock()

    def agree_on_counts(self) -> dict[str, CountRows]:
        """Mark the current counts as known to the other process, so that only later ones are passed on."""
        self._told = {identity: ledger.counts.copy() for identity, ledger in self._ledgers}
        return {identity: as_rows(counts) for identity, counts in self._told.items()}

    async def save(self, *, last: bool = False) -> None:
        await self.merge()
        async with self._busy:
            apps = {}
            for identity, ledger in self._ledgers:
                untold = ledger.counts - self._told.get(identity, Counter()) if last else Counter()
                apps[identity] = _SavedApp(
                    ledger.series.known.save(),
                    ledger.series.churn,
                    as_rows(untold),
                    ledger.streams.known.save(),
                    ledger.streams.churn,
                    ledger.owner,
                    dict(ledger.agents),
                    ledger.examples,
                )
                await asyncio.sleep(0)
            content = msgspec.msgpack.encode(_Saved(1, self._ledgers.seed, apps))
            try:
                await asyncio.to_thread(files.replace, self._path, content)
            except OSError as error:
                self.failures += 1
                log.occasionally("known series could not be saved", error=str(error))
            self._stamp = files.stamp(self._path)

    async def merge(self, *, first: bool = False) -> None:
        """Costs one `stat` unless another process has written the file."""
        async with self._busy:
            if (stamp := files.stamp(self._path)) in (None, self._stamp):
                return
            self._stamp = stamp
            try:
                saved = msgspec.msgpack.decode(await asyncio.to_thread(self._path.read_bytes), type=_Saved)
                if first:
                    self._ledgers.seed = saved.seed
                for identity, app in saved.apps.items():
                    await self._merge_app(identity, app, first)
            except (OSError, ValueError, IndexError, msgspec.DecodeError) as error:
                self.failures += 1
                log.warning("known series could not be read; they will count as new", error=str(error))

    async def _merge_app(self, identity: str, app: _SavedApp, first: bool) -> None:
        ledger = self._ledgers[identity]
        if first:
            ledger.series.churn, ledger.streams.churn = app.churn, app.stream_churn or Churn()
        else:
            ledger.counts.update(as_counts(app.untold))
        ledger.owner = ledger.owner or app.owner
        ledger.examples = app.examples | ledger.examples
        for token, agent in app.agents.items():
            ledger.agents[token].merge(agent)
        await ledger.series.known.merge(app.series)
        if app.streams:
            await ledger.streams.known.merge(app.streams)
        ledger.rules = ()  # Makes the gate apply the app's drop rules to the merged series.
        ledger.series.forget_verdicts()
        self._ledgers.weigh(ledger)
