"""One app's active series, in about 90 bytes each. Log streams are kept the same way.

A series is a 64-bit id that points at its cohort: the series of one metric that were last seen in the same
five minutes. So a series is written to once in five minutes, counting by metric visits no series, and a
cohort expires in one step. The ids that it leaves behind are swept up later.
"""

import asyncio
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import compress

import msgspec

PERIOD = 300
LIFETIME = 3600 // PERIOD  # Whole periods after the one in which a series was last seen.
_DAY = 86400
_EXPIRED = -1
_SLICE = 20_000
_ID_WEIGHT = 160  # With its part of both tables, at the moment that the one grows into the other.


def weight_of_name(name: str) -> int:
    """With the two cohorts that it has while its series move from one period to the next."""
    return 500 + len(name) * (1 if name.isascii() else 4)


def weight_of_ids(newcomers: dict[int, str]) -> int:
    return _ID_WEIGHT * len(newcomers) + sum(map(weight_of_name, set(newcomers.values())))


class _Cohort:
    __slots__ = ("metric", "period", "size")

    def __init__(self, metric: str, period: int) -> None:
        self.metric, self.period, self.size = metric, period, 0


class SavedSeries(msgspec.Struct):
    seed: int
    day: int
    new_today: int
    cohorts: list[tuple[str, int]]
    ids: bytes  # An array of 64-bit numbers.
    places: bytes  # For each id, 32 bits: its place in `cohorts`.


class Series:
    def __init__(self, seed: int, now: float) -> None:
        self.seed = seed  # Of the ids' hash. It is secret, so that nobody can make two series look like one.
        self.active = 0
        self.new_today = 0
        self.period = self.day = 0
        self._names_weight = 0  # Rises as cohorts are made, and is worked out afresh in a sweep.
        self._known: dict[int, _Cohort] = {}
        self._cohorts: list[_Cohort] = []
        self._current: dict[str, _Cohort] = {}
        self._fresh: set[_Cohort] = set()
        self.advance(now)

    @property
    def weight(self) -> int:
        """The most memory that it takes, in bytes."""
        return _ID_WEIGHT * len(self._known) + self._names_weight

    def advance(self, now: float) -> None:
        """Follows a clock that is set back too, or nothing would age until it had caught up again."""
        if (day := int(now // _DAY)) != self.day:
            self.day, self.new_today = day, 0
        if (period := int(now // PERIOD)) != self.period:
            self.period = period
            for cohort in self._cohorts:
                cohort.period = min(cohort.period, period)
            self.renew_all()
            self._expire(lambda cohort: cohort.period < period - LIFETIME or not cohort.size)

    def renew_all(self) -> None:
        """Makes `touch` report every series as renewed, once, when it is next seen."""
        self._current, self._fresh = {}, set()

    def touch(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """Returns the places in `ids` of the series that are not active, and the ids that were renewed."""
        known, fresh = self._known, self._fresh
        if fresh.issuperset(map(known.get, ids)):
            return [], []
        if known.keys().isdisjoint(ids):
            return list(range(len(ids))), []
        unknown, renewed = [], []
        for place, series in enumerate(ids):
            if (cohort := known.get(series)) in fresh:
                continue
            if cohort is None or cohort.period == _EXPIRED:
                unknown.append(place)
            else:
                cohort.size -= 1
                cohort = known[series] = self._cohort_of(cohort.metric)
                cohort.size += 1
                renewed.append(series)
        return unknown, renewed

    def add(self, newcomers: dict[int, str]) -> None:
        """Takes ids with their metrics."""
        if not self._known.keys().isdisjoint(newcomers.keys()):
            newcomers = {
                series: metric for series, metric in newcomers.items() if not self._is_active(series)
            }
        for metric, count in Counter(newcomers.values()).items():
            if metric not in self._current:
                self._names_weight += weight_of_name(metric)
            self._cohort_of(metric).size += count
        self._known.update(zip(newcomers, map(self._current.__getitem__, newcomers.values()), strict=True))
        self.active += len(newcomers)
        self.new_today += len(newcomers)

    def by_metric(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for cohort in self._cohorts:
            sizes[cohort.metric] += cohort.size
        return +sizes

    def forget(self, metrics: Iterable[str]) -> list[int]:
        """Returns the ids that are gone."""
        names = set(metrics)
        gone = {cohort for cohort in self._cohorts if cohort.metric in names}
        if not gone:
            return []
        self._expire(gone.__contains__)
        self.renew_all()
        return list(compress(self._known, map(gone.__contains__, self._known.values())))

    def reseed(self, seed: int) -> None:
        self.seed, self._known = seed, {}
        self._expire(lambda _: True)
        self.renew_all()

    async def sweep(self) -> None:
        """Frees the ids of expired series, once they are a tenth of the table."""
        known = self._known
        ids = list(known) if len(known) > self.active * 1.1 else []
        for start in range(0, len(ids), _SLICE):
            for series in ids[start : start + _SLICE]:
                if known[series].period == _EXPIRED:
                    del known[series]
            await asyncio.sleep(0)
        if not known:
            known.clear()
        elif len(known) < len(ids) / 2:  # Deleting never shrinks the table.
            self._known = dict(known.items())
        self._names_weight = sum(weight_of_name(cohort.metric) for cohort in set(self._known.values()))

    def save(self) -> SavedSeries:
        places = {cohort: place for place, cohort in enumerate(set(self._known.values()))}
        return SavedSeries(
            self.seed,
            self.day,
            self.new_today,
            [(cohort.metric, cohort.period) for cohort in places],
            array("Q", self._known).tobytes(),
            array("I", map(places.__getitem__, self._known.values())).tobytes(),
        )

    async def merge(self, saved: SavedSeries) -> None:
        """Adds what another process knew. Raises ValueError or IndexError if that is damaged."""
        if not self._known:
            self.seed = saved.seed
        ids, places = array("Q", saved.ids), array("I", saved.places)
        made: dict[int, _Cohort] = {}
        was_empty = not self._known
        for start in range(0, len(ids), _SLICE):
            if self.seed != saved.seed:
                break
            for series, place in zip(
                ids[start : start + _SLICE], places[start : start + _SLICE], strict=True
            ):
                if self._is_active(series) or saved.cohorts[place][1] < self.period - LIFETIME:
                    continue
                cohort = made.get(place)
                if cohort is None or cohort.period == _EXPIRED:
                    metric, period = saved.cohorts[place]
                    cohort = made[place] = _Cohort(metric, min(period, self.period))
                    self._cohorts.append(cohort)
                    self._names_weight += weight_of_name(metric)
                self._known[series] = cohort
                cohort.size += 1
                self.active += 1
                self.new_today += not was_empty
            await asyncio.sleep(0)
        if saved.day == self.day:
            self.new_today = max(self.new_today, saved.new_today)

    def _is_active(self, series: int) -> bool:
        cohort = self._known.get(series)
        return cohort is not None and cohort.period != _EXPIRED

    def _cohort_of(self, metric: str) -> _Cohort:
        cohort = self._current.get(metric)
        if cohort is None:
            cohort = self._current[metric] = _Cohort(metric, self.period)
            self._cohorts.append(cohort)
            self._fresh.add(cohort)
        return cohort

    def _expire(self, is_over: Callable[[_Cohort], bool]) -> None:
        for cohort in filter(is_over, self._cohorts):
            self.active -= cohort.size
            cohort.period = _EXPIRED
        self._cohorts = [cohort for cohort in self._cohorts if cohort.period != _EXPIRED]
