"""Cache channels' last events. Over its budget, the owner that holds most loses its oldest."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from keepwire.broker.records import CacheEntry
from keepwire.hub.broker import CACHED_NAMES
from keepwire.limits.budget import Budget

_OVERHEAD = 400  # Bytes that an entry costs beyond its text.
_SKEW = 60.0


class Cache:
    def __init__(self, limit: int) -> None:
        self.budget: Budget[str] = Budget(limit)
        self._apps: dict[str, OrderedDict[str, CacheEntry]] = {}
        self._owners: dict[str, str] = {}  # Of each app that has entries, as of its first.
        self._sizes: dict[str, dict[str, int]] = {}  # By owner and app.
        self._named: dict[tuple[str, str], dict[str, CacheEntry]] = {}  # By app and channel, oldest first.
        self.evicted = 0

    def newest_first(self) -> Iterator[Iterator[CacheEntry]]:
        """Each app's entries."""
        return (reversed(entries.values()) for entries in tuple(self._apps.values()))

    def get(self, app: str, channel: str) -> CacheEntry | None:
        entry = self._apps[app].get(channel) if app in self._apps else None
        return entry if entry and entry.expires > time.time() else None

    def by_name(self, app: str, channel: str) -> list[CacheEntry]:
        """Oldest first."""
        now = time.time()
        return [each for each in self._named.get((app, channel), {}).values() if each.expires > now]

    def forget(self, app: str, channel: str, seq: int | None) -> None:
        """The entries with that number, or all of the channel's."""
        for entry in (self.get(app, channel), *self.by_name(app, channel)):
            if entry and seq in (None, entry.seq):
                self._remove(entry)

    def put(self, entry: CacheEntry, owner: str) -> None:
        if entry.app in self._apps and (stale := self._apps[entry.app].get(entry.channel)):
            self._remove(stale)
        self._apps.setdefault(entry.app, OrderedDict())[entry.channel] = entry
        owner = self._owners.setdefault(entry.app, owner)
        sizes = self._sizes.setdefault(owner, {})
        sizes[entry.app] = sizes.get(entry.app, 0) + _size(entry)
        self.budget.add(owner, _size(entry))
        if "\n" in entry.channel:
            named = self._named.setdefault(_place(entry), {})
            named[entry.name] = entry
            if len(named) > CACHED_NAMES:
                self._remove(next(iter(named.values())))
                self.evicted += 1
        while self.budget.over:
            sizes = self._sizes[self.budget.largest()]
            app = max(sizes, key=sizes.__getitem__)
            while self.budget.over and app in self._apps:
                self._remove(self._oldest(app))
                self.evicted += 1

    def expire(self, ttl_of: Callable[[str], float]) -> Iterator[None]:
        for app in tuple(self._apps):
            now, ttl = time.time(), ttl_of(app)
            # What was cached while the clock was ahead ages from now.
            while app in self._apps and self._oldest(app).expires > time.time() + ttl + _SKEW:
                self.put(replace(self._oldest(app), expires=time.time() + ttl), self._owners[app])
                yield
            while app in self._apps and self._oldest(app).expires <= now:
                self._remove(self._oldest(app))
                yield
            yield

    def _oldest(self, app: str) -> CacheEntry:
        return next(iter(self._apps[app].values()))

    def _remove(self, entry: CacheEntry) -> None:
        app, owner = entry.app, self._owners[entry.app]
        del self._apps[app][entry.channel]
        if "\n" in entry.channel:
            del self._named[_place(entry)][entry.name]
            if not self._named[_place(entry)]:
                del self._named[_place(entry)]
        self._sizes[owner][app] -= _size(entry)
        self.budget.add(owner, -_size(entry))
        if not self._apps[app]:
            del self._apps[app], self._owners[app], self._sizes[owner][app]
            if not self._sizes[owner]:
                del self._sizes[owner]


def _place(entry: CacheEntry) -> tuple[str, str]:
    return entry.app, entry.channel.partition("\n")[0]


def _size(entry: CacheEntry) -> int:
    return entry.data.__sizeof__() + len(entry.name) + len(entry.channel) + _OVERHEAD
