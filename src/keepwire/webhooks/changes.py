"""What the journal has yet to write: for each owner, a queue of small parts. A commit takes them in turn."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from itertools import chain

from keepwire.limits.budget import Budget
from keepwire.webhooks.presence import parse_key
from keepwire.webhooks.records import Delivery, Unsaved

COMMIT_BYTES = 256 * 1024
_PART_BYTES = 64 * 1024
_ENTRY_BYTES = 200
GIVEN_UP = "given up:"  # Before a delivery's id, for the copy that is kept for a retry by hand.


class Part:
    def __init__(self, owner: str, since: float) -> None:
        self.owner, self.since = owner, since
        self.announced: dict[str, bool | None] = {}  # None removes an entry.
        self.deliveries: dict[str, Delivery | None] = {}
        self.size = 0
        self.taken = False
        self.only_removals = False  # All that is left of parts that were shed.


class Changes:
    def __init__(self, budget: Budget[str]) -> None:
        self.budget = budget
        self._queues: OrderedDict[str, deque[Part]] = OrderedDict()
        self._taken: list[Part] = []
        self._latest: dict[str, Part] = {}  # For each delivery.

    def __len__(self) -> int:
        """In parts."""
        return sum(map(len, self._queues.values()))

    def __bool__(self) -> bool:
        return bool(self._queues)

    def set_announced(self, owner: str, key: str, announced: bool, now: float) -> None:
        part = self._open_part(owner, _PART_BYTES // 2, now)  # The rest is for its deliveries.
        if key not in part.announced:
            self._grow(part, _ENTRY_BYTES + len(key))
        part.announced[key] = announced or None

    def set_delivery(self, owner: str, delivery_id: str, delivery: Delivery | None, now: float) -> None:
        part = self._latest.get(delivery_id)
        if delivery or part is None or part.taken:  # Otherwise it has ended before it was written.
            part = self._latest[delivery_id] = self._open_part(owner, _PART_BYTES, now)
        before = _size(part.deliveries[delivery_id]) if delivery_id in part.deliveries else 0
        part.deliveries[delivery_id] = delivery
        self._grow(part, _size(delivery) - before)

    def unsaved_since(self, delivery_id: str) -> float | None:
        part = self._latest.get(delivery_id)
        return part.since if part else None

    def take(self) -> list[Part]:
        """For one commit. Call `finish` before the next."""
        room = COMMIT_BYTES
        while self._queues and room > 0:
            part = self._pop(next(iter(self._queues)))
            part.taken = True
            self._taken.append(part)
            room -= part.size
        return self._taken

    def finish(self, written: bool) -> None:
        taken, self._taken = self._taken, []
        for part in reversed(taken):
            if written:
                self._release(part)
            else:
                part.taken = False
                self._queues.setdefault(part.owner, deque()).appendleft(part)

    def shed(self) -> list[Part]:
        """Over the budget, whoever holds most loses its oldest additions. Returns the parts that had them.

        Removals go last, when none of the owner's additions reach the file. So the file cannot keep growing.
        """
        lost = []
        while self.budget.over and (owner := self.budget.largest()) in self._queues:
            queue = self._queues[owner]
            place = next((place for place, part in enumerate(queue) if not part.only_removals), None)
            if place is None:
                self._release(self._pop(owner))
                continue
            lost.append(part := queue[place])
            del queue[place]
            self._release(part)
            self._keep_removals(part, queue, place)
            if not queue:
                del self._queues[owner]
        return lost

    def capture(self) -> Unsaved:
        return merged(chain(self._taken, *self._queues.values()))

    def restore(self, record: Unsaved, owner_of: Callable[[str], str], now: float) -> None:
        for key, announced in record.announced.items():
            self.set_announced(owner_of(parse_key(key)[0]), key, bool(announced), now)
        given_up = {GIVEN_UP + delivery_id: delivery for delivery_id, delivery in record.given_up.items()}
        for delivery_id, delivery in (record.deliveries | given_up).items():
            self.set_delivery(owner_of(delivery.app) if delivery else "", delivery_id, delivery, now)

    def _open_part(self, owner: str, fuller_than: int, now: float) -> Part:
        queue = self._queues.get(owner) or self._queues.setdefault(owner, deque())
        if not queue or queue[-1].size > fuller_than or queue[-1].only_removals:
            queue.append(Part(owner, now))
        return queue[-1]

    def _keep_removals(self, shed: Part, queue: deque[Part], place: int) -> None:
        keys = [key for key, announced in shed.announced.items() if not announced]
        ids = [delivery_id for delivery_id, delivery in shed.deliveries.items() if not delivery]
        if not keys and not ids:
            return
        if place and queue[place - 1].size < _PART_BYTES:
            kept = queue[place - 1]
        else:
            queue.insert(place, kept := Part(shed.owner, shed.since))
            kept.only_removals = True
        kept.announced |= dict.fromkeys(keys)
        kept.deliveries |= dict.fromkeys(ids)
        self._grow(kept, _ENTRY_BYTES * (len(keys) + len(ids)) + sum(map(len, keys)))

    def _grow(self, part: Part, size: int) -> None:
        part.size += size
        self.budget.add(part.owner, size)

    def _pop(self, owner: str) -> Part:
        queue = self._queues.pop(owner)
        part = queue.popleft()
        if queue:
            self._queues[owner] = queue  # Behind the others.
        return part

    def _release(self, part: Part) -> None:
        self.budget.add(part.owner, -part.size)
        for delivery_id in part.deliveries:
            if self._latest.get(delivery_id) is part:
                del self._latest[delivery_id]


def merged(parts: Iterable[Part]) -> Unsaved:
    changes = Unsaved({}, {})
    for part in parts:
        changes.announced.update(part.announced)
        for key, delivery in part.deliveries.items():
            table = changes.given_up if key.startswith(GIVEN_UP) else changes.deliveries
            table[key.removeprefix(GIVEN_UP)] = delivery
    return changes


def _size(delivery: Delivery | None) -> int:
    return _ENTRY_BYTES + (delivery.size if delivery else 0)
