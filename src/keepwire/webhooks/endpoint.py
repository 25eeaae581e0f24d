"""One webhook's queue, and the rules for what may leave it next."""

from collections.abc import Iterator
from heapq import heapify, heappush

from keepwire.webhooks.records import Delivery

MAX_DELIVERIES = 20_000
MAX_BYTES = 16 * 1024 * 1024
MAX_REQUESTS = 8
DOWN_AFTER = 10  # Failures in a row.
_BATCH_WAIT = 1.0
_PART = 256


class Endpoint:
    __slots__ = ("app", "batch", "failures", "hook", "next_probe_at", "owner", "running", "size", "waiting")

    def __init__(self, owner: str, app: str, hook: str) -> None:
        self.owner, self.app, self.hook = owner, app, hook
        # A delivery is in one of these three.
        self.batch: Delivery | None = None  # Still taking events.
        self.waiting: list[Delivery] = []  # A heap.
        self.running: dict[str, Delivery] = {}
        self.size = 0
        self.failures = 0
        self.next_probe_at = 0.0

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running) + (self.batch is not None)

    @property
    def overfull(self) -> bool:
        return self.size > MAX_BYTES or len(self) > MAX_DELIVERIES

    def seal(self) -> None:
        if self.batch:
            heappush(self.waiting, self.batch)
            self.batch = None

    def seal_if_due(self, now: float) -> None:
        """Close the open batch, unless a request is in flight and the batch can still wait for more."""
        if self.batch and (not self.running or now >= self.batch.due + _BATCH_WAIT):
            self.seal()

    def has_work(self, now: float) -> bool:
        """A quick look. `may_start` has the last word."""
        return bool(self.waiting) and self.waiting[0].due <= now

    def may_start(self, delivery: Delivery, now: float) -> bool:
        if delivery.due > now:
            return False
        if self.failures >= DOWN_AFTER:
            # Thousands of deliveries, each retrying on its own schedule, would cost everyone's time.
            return not self.running and now >= self.next_probe_at
        if len(self.running) >= MAX_REQUESTS:
            return False
        # One request at a time for each channel keeps its events in order.
        channels = {event.channel for event in delivery.events}
        return not any(event.channel in channels for other in self.running.values() for event in other.events)

    def find(self, delivery_id: str) -> Delivery | None:
        """Among those that wait."""
        return next((delivery for delivery in self.waiting if delivery.id == delivery_id), None)

    def remove(self, delivery: Delivery) -> None:
        self.waiting = [each for each in self.waiting if each is not delivery]
        heapify(self.waiting)

    def parts(self) -> Iterator[tuple[Delivery, ...]]:
        """Every delivery. A change to a heap touches few slices, so an upgrade sends few of them twice."""
        yield (*self.running.values(), *filter(None, [self.batch]))
        for start in range(0, len(self.waiting), _PART):
            yield tuple(self.waiting[start : start + _PART])
