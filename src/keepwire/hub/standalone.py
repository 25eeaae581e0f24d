"""The life of a `LocalBroker`: opening, upkeep, and what it carries through an upgrade."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any, TypeVar

from msgspec import Struct

from keepwire.hub.broker import Cached
from keepwire.hub.idempotency import DIGEST_SIZE
from keepwire.hub.local import LocalBroker
from keepwire.system.errors import UpgradeError

T = TypeVar("T")


class KeySlot(Struct, frozen=True, gc=False, tag="keys"):
    slot: int
    digests: bytes


class Window(Struct, frozen=True, gc=False, tag="window"):
    key: str
    seconds: int
    stamps: bytes


class Upkeep(Struct, frozen=True, tag="standalone"):
    quiet_counts: list[tuple[tuple[str, str], tuple[float, bool]]]
    counters: dict[str, int]
    history_usable: bool = True


Record = Cached | KeySlot | Window | Upkeep


class Standalone(LocalBroker):
    joins_under_way = 0

    @property
    def idle(self) -> bool:
        return not self.log.busy

    async def open(self) -> None:
        self.log.open()
        self.log.retention.notice_new_rules()

    async def close(self) -> None:
        await self.log.close()

    def tick(self, now: float) -> None:
        self.counts.tick(now)
        self.log.tick()

    def sweep(self) -> None:
        self.limiter.free_idle_keys()
        self.cache.expire()
        self.log.keys.expire()
        self.log.retention.notice_new_rules()
        self.log.reopen_if_broken()

    def history_size(self, app: str) -> int:
        return self.log.shelves[app].size if app in self.log.shelves else 0

    def counters(self) -> dict[str, int]:
        return {
            "cache_evictions": self.cache.evicted,
            "idempotency_evictions": self.log.keys.evicted,
            "limiter_evictions": self.limiter.evicted,
        }

    def begin_handover(self) -> None:
        self.log.retention.suspended = True

    async def freeze(self) -> None:
        """Nothing comes from anywhere but the reactor."""

    def capture(self, sent: Mapping[Hashable, Any]) -> Iterator[tuple[Hashable, Record]]:
        """Finds the changes without a look at every entry, since the last round runs in the freeze."""
        for entries in self.cache.newest_first():
            yield from _changed(entries, lambda each: (("cached", each.app, each.channel), each), sent)
        for windows in self.limiter.newest_first():
            yield from _changed(windows, lambda each: (("window", *each[:2]), Window(*each)), sent)
        for slot, keys in tuple(self.log.keys.slots.items()):
            if ("keys", slot) not in sent or len(sent["keys", slot].digests) != len(keys) * DIGEST_SIZE:
                yield ("keys", slot), KeySlot(slot, b"".join(keys))
        yield "standalone", Upkeep(list(self.counts.quiet.items()), self.counters(), self.log.usable)

    def cancel_handover(self) -> None:
        self.log.retention.suspended = False

    async def prepare(self) -> None:
        self.log.open(taking_over=True)

    def restore(self, record: Record) -> None:
        match record:
            case Cached():
                self.cache.put(record)
            case KeySlot(slot, digests):
                keys = {digests[at : at + DIGEST_SIZE] for at in range(0, len(digests), DIGEST_SIZE)}
                self.log.keys.slots[slot] = keys
            case Window(key, seconds, stamps):
                self.limiter.restore(key, seconds, stamps)
            case Upkeep(quiet_counts, counters, history_usable):
                if not history_usable:
                    self.log.give_up()
                elif not self.log.usable:
                    raise UpgradeError("it cannot read the history file; see the server's log")
                self.counts.quiet = dict(quiet_counts)
                self.cache.evicted = counters["cache_evictions"]
                self.log.keys.evicted = counters["idempotency_evictions"]
                self.limiter.evicted = counters["limiter_evictions"]

    async def catch_up(self, opened: Iterable[tuple[str, str]], *, final: bool) -> None:
        self.log.catch_up()

    def take_over(self) -> None:
        """The file is already marked as open, by the old worker."""


def _changed(
    newest_first: Iterator[T], keyed: Callable[[T], tuple[Hashable, Record]], sent: Mapping[Hashable, Any]
) -> Iterator[tuple[Hashable, Record]]:
    """In a table that is in order of last change, all before the first unchanged entry is unchanged too."""
    if "standalone" in sent:  # Otherwise this is the first round, which wants everything.
        newest_first = takewhile(lambda entry: keyed(entry) not in sent.items(), newest_first)
    return map(keyed, reversed(list(newest_first)))
