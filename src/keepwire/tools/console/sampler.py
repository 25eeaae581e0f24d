"""One reading of the workers' figures, shared by everyone who wants them."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from keepwire.system.memory import Memory, read_memory
from keepwire.tools.console.workers import Json, Workers

# A worker takes time from its clients to describe its apps, so the more it has, the longer it is left alone.
_REST_PER_APP = 0.0003
_LONGEST_REST = 0.3
_MACHINE_SECONDS = 0.1  # The keeper's status and the memory are reused this long, to keep fast polling cheap.

_OCCUPANCY = ("channels", "subscriptions", "presence_channels", "presence_subscriptions", "presence_members")
_HEADCOUNTS = ("connections", "authenticated_connections", "users", "connections_with_meta")


@dataclass(frozen=True)
class Sample:
    taken: float  # On the monotonic clock.
    workers: dict[str, Json]
    keeper: Json
    memory: Memory | None
    distinct: dict[str, Json] = field(default_factory=dict)  # By app: counts from Redis that replace sums.

    @cached_property
    def error(self) -> str | None:
        """Why sums over the workers cannot be trusted."""
        return "; ".join(answer["error"] for answer in self.workers.values() if "error" in answer) or None

    @cached_property
    def apps(self) -> dict[str, Json]:
        """By identity, each app that has been used, added up over the workers that answered."""
        parts: dict[str, list[Json]] = {}
        for answer in self.workers.values():
            for app in answer.get("apps", ()):
                parts.setdefault(app_identity(app), []).append(app)
        apps = {name: found[0] if len(found) == 1 else add_up(found) for name, found in parts.items()}
        for name, exact in self.distinct.items():
            apps[name] = apps[name] | exact | {"occupancy": apps[name]["occupancy"] | exact["occupancy"]}
        return apps

    @cached_property
    def totals(self) -> Json:
        return totals_of(self.apps.values())

    @cached_property
    def nodes(self) -> list[Json]:
        return [
            {"name": name} | {key: value for key, value in answer.items() if key != "apps"}
            for name, answer in self.workers.items()
        ]


def app_identity(figures: Json) -> str:
    """A worker reports it only where it is not the id."""
    return str(figures.get("identity") or figures["app_id"])


def add_up(entries: Iterable[Json]) -> Json:
    """Sums numbers, at any depth. For a value that is not a number, keeps the first."""
    entries, total = list(entries), Json()
    for key in dict.fromkeys(chain.from_iterable(entries)):
        values = [entry[key] for entry in entries if key in entry]
        if isinstance(first := values[0], dict):
            total[key] = add_up(values)
        else:
            total[key] = sum(values) if isinstance(first, int | float) else first
    return total


def totals_of(apps: Iterable[Json]) -> Json:
    total = add_up([unused_app(""), *apps])
    del total["app_id"]
    total.pop("identity", None)
    return total


def unused_app(app_id: str) -> Json:
    return {
        "app_id": app_id,
        **dict.fromkeys(_HEADCOUNTS, 0),
        "occupancy": dict.fromkeys(_OCCUPANCY, 0),
        "history_bytes": 0,
        "counters": {},
        "refusals": {},
        "webhooks": {},
    }


class Sampler:
    """However many ask, at most one reading is under way and one is waiting to start."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.latest: Sample | None = None
        self._next: asyncio.Task[Sample] | None = None
        self._reading = asyncio.Lock()
        self._rested_at = self._machine_read_at = 0.0

    async def fresh(self) -> Sample:
        """A reading of the workers that began after this call, so it misses nothing the caller has seen."""
        if self._next is None:
            self._next = asyncio.create_task(self._read())
        return await asyncio.shield(self._next)

    async def recent(self) -> Sample:
        """For pages: up to 1 s old, or with many apps as old as the charts' last reading."""
        latest = self.latest
        if latest and time.monotonic() - latest.taken < min(1 + len(latest.apps) / 100, 6):
            return latest
        return await self.fresh()

    async def _read(self) -> Sample:
        async with self._reading:
            await asyncio.sleep(max(self._rested_at - time.monotonic(), 0))
            self._next = None
            workers = await self._workers.stats()
            taken = time.monotonic()
            used = {app_identity(app) for answer in workers.values() for app in answer.get("apps", ())}
            distinct = {} if "Redis" in workers else await self._workers.distinct(list(used))
            if "error" in distinct:
                workers["Redis"] = distinct
            if self.latest and taken - self._machine_read_at < _MACHINE_SECONDS:
                keeper, memory = self.latest.keeper, self.latest.memory
            else:
                keeper, memory = await self._workers.keeper_status(), read_memory()
                self._machine_read_at = time.monotonic()
            self.latest = sample = Sample(taken, workers, keeper, memory, distinct.get("apps", {}))
            self._rested_at = sample.taken + min(len(sample.apps) * _REST_PER_APP, _LONGEST_REST)
            return sample
