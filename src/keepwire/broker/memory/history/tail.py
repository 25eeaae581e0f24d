"""History's newest and most recently read events, in memory."""

from collections.abc import Sequence

from keepwire.hub.broker import Stored
from keepwire.limits.budget import Budget

_ENTRY_OVERHEAD = 200
_MAX_HALF = 8 * 1024 * 1024  # It is freed in one step.


class _Halves:
    def __init__(self) -> None:
        self.young: dict[int, Stored] = {}
        self.old: dict[int, Stored] = {}
        self.young_size = self.old_size = 0


class Tail:
    """Each owner has two halves, and loses the old one whole. When all is full, it is the largest's turn."""

    def __init__(self, budget: Budget[str]) -> None:
        self._budget = budget
        self._owners: dict[str, _Halves] = {}

    def get(self, owner: str, rows: Sequence[int]) -> list[Stored] | None:
        halves = self._owners.get(owner) or _Halves()
        events = [event for row in rows if (event := halves.young.get(row) or halves.old.get(row))]
        return events if len(events) == len(rows) else None

    def put(self, owner: str, events: dict[int, Stored]) -> None:
        """By row."""
        budget, halves = self._budget, self._owners.get(owner) or self._owners.setdefault(owner, _Halves())
        size = sum([len(event.payload) for event in events.values()]) + _ENTRY_OVERHEAD * len(events)
        halves.young |= events
        halves.young_size += size
        budget.add(owner, size)
        if halves.young_size > min(budget.limit // 2, _MAX_HALF):
            self._age(owner)
        while budget.over:
            self._age(budget.largest())

    def forget(self, rows: Sequence[int]) -> None:
        """They are charged until their half goes."""
        for halves in self._owners.values():
            for row in rows:
                halves.young.pop(row, None)
                halves.old.pop(row, None)

    def clear(self) -> None:
        while self._budget.used:
            self._age(self._budget.largest())

    def _age(self, owner: str) -> None:
        halves = self._owners[owner]
        self._budget.add(owner, -halves.old_size)
        halves.old, halves.old_size, halves.young, halves.young_size = halves.young, halves.young_size, {}, 0
        if not halves.old_size:
            del self._owners[owner]
