"""The last event of each cache channel."""

import time
from collections import OrderedDict
from collections.abc import Iterator

from keepwire.broker.records import CacheEntry

_OVERHEAD = 400  # Bytes that an entry costs beyond its text.


class Cache:
    """Over its budget it evicts from the app that holds most, so one tenant cannot empty another's."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._apps: dict[str, OrderedDict[str, CacheEntry]] = {}
        self._sizes: dict[str, int] = {}
        self.size = 0
        self.evicted = 0

    def newest_first(self) -> Iterator[Iterator[CacheEntry]]:
        """Each app's entries."""
        return (reversed(entries.values()) for entries in tuple(self._apps.values()))

    def get(self, app: str, channel: str) -> CacheEntry | None:
        entry = self._apps[app].get(channel) if app in self._apps else None
        return entry if entry and entry.expires > time.time() else None

    def put(self, entry: CacheEntry) -> None:
        if entry.app in self._apps and (stale := self._apps[entry.app].get(entry.channel)):
            self._remove(stale)
        self._apps.setdefault(entry.app, OrderedDict())[entry.channel] = entry
        self._sizes[entry.app] = self._sizes.get(entry.app, 0) + _size(entry)
        self.size += _size(entry)
        while self.size > self._budget:
            self._remove(self._oldest(max(self._sizes, key=self._sizes.__getitem__)))
            self.evicted += 1

    def expire(self) -> None:
        now = time.time()
        for app in tuple(self._apps):
            for _ in range(1000):
                if app not in self._apps or self._oldest(app).expires > now:
                    break
                self._remove(self._oldest(app))

    def _oldest(self, app: str) -> CacheEntry:
        return next(iter(self._apps[app].values()))

    def _remove(self, entry: CacheEntry) -> None:
        del self._apps[entry.app][entry.channel]
        self._sizes[entry.app] -= _size(entry)
        self.size -= _size(entry)
        if not self._apps[entry.app]:
            del self._apps[entry.app], self._sizes[entry.app]


def _size(entry: CacheEntry) -> int:
    return entry.data.__sizeof__() + len(entry.name) + len(entry.channel) + _OVERHEAD
