"""The life of a `LocalBroker`: opening, upkeep, and what it carries through an upgrade."""

from collections.abc import Hashable, Iterable, Iterator

from msgspec import Struct

from keepwire.hub.broker import Cached
from keepwire.hub.idempotency import DIGEST_SIZE
from keepwire.hub.local import LocalBroker
from keepwire.upgrade._errors import UpgradeError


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

    def capture(self) -> Iterator[tuple[Hashable, Record]]:
        for entry in tuple(self.cache):
            yield ("cached", entry.app, entry.channel), entry
        for slot, keys in tuple(self.log.keys.slots.items()):
            yield ("keys", slot), KeySlot(slot, b"".join(keys))
        for key, seconds, stamps in tuple(self.limiter.capture()):
            yield ("window", key, seconds), Window(key, seconds, stamps)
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
