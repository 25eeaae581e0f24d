"""Which labels make an app's new series: the number of different values that each has had among them.

Of each label only the smallest hashes of its values are kept. Up to that many the count is exact, and
beyond it the largest kept hash gives an estimate, within about 6% (a k-minimum-values sketch).
"""

from bisect import bisect_left
from collections.abc import Iterable
from heapq import nlargest

import msgspec
from xxhash import xxh3_64_intdigest

_KEPT = 256
_MAX_LABELS = 100
_LONGEST_NAME = 256
_HASH_WEIGHT, _NAME_WEIGHT = 60, 500


def weight_of_labels(count: int) -> int:
    """The most that noting so many can add."""
    return _HASH_WEIGHT * min(count, _KEPT * _MAX_LABELS) + _NAME_WEIGHT * min(count, _MAX_LABELS)


class Churn(msgspec.Struct):
    """Covers this hour of the clock and the one before."""

    hour: int = 0
    current: dict[bytes, list[int]] = {}
    previous: dict[bytes, list[int]] = {}

    @property
    def weight(self) -> int:
        hours = self.current, self.previous
        return sum(_NAME_WEIGHT * len(hour) + _HASH_WEIGHT * sum(map(len, hour.values())) for hour in hours)

    def advance(self, now: float) -> None:
        if (hour := int(now // 3600)) != self.hour:
            self.previous = self.current if hour == self.hour + 1 else {}
            self.hour, self.current = hour, {}

    def note(self, labels: Iterable[tuple[bytes, bytes]]) -> None:
        for name, value in labels:
            smallest, hashed = self.current.get(name), xxh3_64_intdigest(value)
            if smallest is None:
                if len(self.current) < _MAX_LABELS and len(name) <= _LONGEST_NAME:
                    self.current[name] = [hashed]
            elif len(smallest) < _KEPT or hashed < smallest[-1]:
                place = bisect_left(smallest, hashed)
                if place == len(smallest) or smallest[place] != hashed:
                    smallest.insert(place, hashed)
                    del smallest[_KEPT:]

    def fastest(self, count: int) -> list[tuple[str, int]]:
        values = {}
        for name in sorted(self.current.keys() | self.previous.keys()):
            hashes = sorted({*self.current.get(name, ()), *self.previous.get(name, ())})
            estimate = len(hashes) if len(hashes) < _KEPT else (_KEPT - 1) * 2**64 // hashes[_KEPT - 1]
            values[name.decode(errors="replace")] = estimate
        return nlargest(count, values.items(), key=lambda item: item[1])
