"""One timer wheel for all streams. Each has at most one deadline, kept in its `due` slot."""

import math
from typing import Generic, Protocol, TypeVar

_SLOTS_A_SECOND = 10


def slots_in(seconds: float) -> int:
    return math.ceil(seconds * _SLOTS_A_SECOND)


class Timed(Protocol):
    due: int  # The wheel's slot, or 0.


T = TypeVar("T", bound=Timed)


class _Slot(set[T]):
    __slots__ = ("number",)
    number: int


class Wheel(Generic[T]):
    def __init__(self, now: float) -> None:
        self._slots: dict[int, _Slot[T]] = {}
        self._next = int(now * _SLOTS_A_SECOND)

    def __len__(self) -> int:
        return sum(map(len, self._slots.values()))

    def set(self, timed: T, deadline: float) -> None:
        self.cancel(timed)
        self.place(timed, int(deadline * _SLOTS_A_SECOND) + 1)

    def place(self, timed: T, slot: int) -> None:
        """Slots count from the machine's monotonic clock, so they mean the same in another process."""
        if slot < self._next:
            slot = self._next
        if (waiting := self._slots.get(slot)) is None:
            waiting = self._slots[slot] = _Slot()
            waiting.number = slot
        waiting.add(timed)
        timed.due = waiting.number  # One object for all of them.

    def cancel(self, timed: T) -> None:
        if waiting := self._slots.get(timed.due):
            waiting.discard(timed)
            if not waiting:
                del self._slots[timed.due]
        timed.due = 0

    def pop_due(self, now: float) -> T | None:
        while self._next <= now * _SLOTS_A_SECOND:
            if waiting := self._slots.get(self._next):
                timed = waiting.pop()
                timed.due = 0
                return timed
            self._slots.pop(self._next, None)
            self._next += 1
        return None
