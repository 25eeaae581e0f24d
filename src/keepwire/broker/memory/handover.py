"""What a `MemoryBroker` carries through an upgrade. History itself stays in its file."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any, TypeVar

from keepwire.broker.idempotency import Keys
from keepwire.broker.memory.cache import Cache
from keepwire.broker.memory.counts import CountThrottle
from keepwire.broker.memory.history.history import History
from keepwire.broker.records import CacheEntry, KeysRecord, MemoryRecord, RateRecord, Record
from keepwire.hub.delivery import Delivery
from keepwire.hub.state import Apps
from keepwire.limits.window import SlidingWindows
from keepwire.system.errors import UpgradeError
from keepwire.tenants.directory import Directory

T = TypeVar("T")


class MemoryHandover:
    def __init__(
        self,
        history: History,
        keys: Keys,
        limiter: SlidingWindows,
        cache: Cache,
        counts: CountThrottle,
        directory: Directory,
        apps: Apps,
        delivery: Delivery,
    ) -> None:
        self._apps, self._delivery = apps, delivery
        self._history, self._keys, self._limiter = history, keys, limiter
        self._cache, self._counts, self._directory = cache, counts, directory

    def counters(self) -> dict[str, int]:
        return {
            "cache_evictions": self._cache.evicted,
            "idempotency_evictions": self._keys.evicted,
            "limiter_evictions": self._limiter.evicted,
        }

    def begin(self) -> None:
        self._history.suspend(True)

    async def freeze(self) -> None:
        """Nothing comes from anywhere but the reactor."""

    def capture(self, sent: Mapping[Hashable, Any]) -> Iterator[tuple[Hashable, Record]]:
        """Finds the changes without a look at every entry, since the last round runs in the freeze."""
        for entries in self._cache.newest_first():
            yield from _changed(entries, lambda each: (("cached", each.app, each.channel), each), sent)
        for windows in self._limiter.newest_first():
            yield from _changed(windows, lambda each: (("window", *each[:2]), RateRecord(*each)), sent)
        for slot, by_owner in tuple(self._keys.slots.items()):
            owners = tuple((owner, len(digests)) for owner, digests in by_owner.items())
            record = sent.get(("keys", slot))
            # A slot that is still filling can lose as many keys as it gains.
            if record is None or record.owners != owners or slot == max(self._keys.slots, default=slot):
                yield ("keys", slot), KeysRecord(slot, b"".join(by_owner.values()), owners)
        history = self._history.usable, self._history.doubts()
        yield "memory", MemoryRecord(list(self._counts.quiet.items()), self.counters(), *history)

    def cancel(self) -> None:
        self._history.suspend(False)

    async def prepare(self) -> None:
        self._history.open(taking_over=True)

    def restore(self, record: Record) -> None:
        match record:
            case CacheEntry():
                self._cache.put(record, self._directory.owner_of(record.app))
            case KeysRecord(slot, digests, owners):
                for owner, size in owners or (("", len(digests)),):
                    self._keys.restore(slot, owner, digests[:size])
                    digests = digests[size:]
            case RateRecord(key, seconds, stamps, owner):
                self._limiter.restore(
                    key, seconds, stamps, self._owner_of_rate(key) if owner is None else owner
                )
            case MemoryRecord():
                self._history.inherit(record.history_doubts)
                if not record.history_usable:
                    self._history.give_up()
                elif not self._history.usable:
                    raise UpgradeError("it cannot read the history file; see the server's log")
                self._restore_counts(record)

    async def catch_up(self, opened: Iterable[tuple[str, str]], *, final: bool) -> None:
        self._history.catch_up()

    def take_over(self) -> None:
        self._history.take_over()

    async def prepare_to_hold(self) -> None:
        """It has no siblings to agree with."""

    async def freeze_to_hold(self, seconds: float) -> None:
        await self.freeze()

    def held(self) -> None:
        self._history.mark_closed()

    def prepare_to_return(self) -> None:
        """Nobody has the history file, so it is opened as at any start, and speaks for itself."""
        self._history.suspend(True)
        self._history.open()

    def restore_held(self, record: Record) -> None:
        self._restore_counts(record) if isinstance(record, MemoryRecord) else self.restore(record)

    async def rejoin(self) -> None:
        """The file may have been replaced or removed meanwhile."""
        self._history.suspend(False)
        for app in self._apps.values():
            for channel in app.channels.values():
                if channel.position and (window := self._history.recoverable(app.policy, channel.name)):
                    self._delivery.follow(app, channel, window.position)

    def _restore_counts(self, record: MemoryRecord) -> None:
        self._counts.quiet = dict(record.quiet_counts)
        self._cache.evicted = record.counters["cache_evictions"]
        self._keys.evicted = record.counters["idempotency_evictions"]
        self._limiter.evicted = record.counters["limiter_evictions"]

    def _owner_of_rate(self, key: str) -> str:
        """Reads the app out of `user:LENGTH:APP:USER` or `address:APP:ADDRESS`."""
        kind, first, rest = key.split(":", 2)
        if kind == "user":
            return self._directory.owner_of(rest[: int(first)])
        return self._directory.owner_of(first) if kind == "address" else ""


def _changed(
    newest_first: Iterator[T], keyed: Callable[[T], tuple[Hashable, Record]], sent: Mapping[Hashable, Any]
) -> Iterator[tuple[Hashable, Record]]:
    """The table is in order of last change, so the search can stop at the first unchanged entry."""
    if "memory" in sent:  # Otherwise this is the first round, which wants everything.
        newest_first = takewhile(lambda entry: keyed(entry) not in sent.items(), newest_first)
    return map(keyed, reversed(list(newest_first)))
