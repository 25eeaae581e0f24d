"""One timer wheel for all streams. Each has at most one deadline, kept in its `due` slot.

A slot lists descriptors, at four bytes each. Nothing is taken out of it early: when its time comes, a
descriptor counts only if its stream is still due then.
"""

import math
from array import array
from collections.abc import Mapping
from typing import Generic, Protocol, TypeVar

_SLOTS_A_SECOND = 10


def slots_in(seconds: float) -> int:
    return math.ceil(seconds * _SLOTS_A_SECOND)


class Timed(Protocol):
    fd: int
    due: int  # The wheel's slot, or 0.


T = TypeVar("T", bound=Timed)


class Wheel(Generic[T]):
    def __init__(self, now: float, by_fd: Mapping[int, T]) -> None:
        self._by_fd = by_fd
        self._slots: dict[int, tuple[int, array[int]]] = {}  # With its number, as one object for all in it.
        self._next = int(now * _SLOTS_A_SECOND)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def set(self, timed: T, deadline: float) -> None:
        self.place(timed, int(deadline * _SLOTS_A_SECOND) + 1)

    def place(self, timed: T, slot: int) -> None:
        """Slots count from the machine's monotonic clock, so they mean the same in another process."""
        if slot < self._next:
            slot = self._next
        if slot != timed.due:
            self._count += not timed.due
            timed.due, waiting = self._slots.get(slot) or self._slots.setdefault(slot, (slot, array("i")))
            waiting.append(timed.fd)

    def cancel(self, timed: T) -> None:
        self._count -= bool(timed.due)
        timed.due = 0

    def pop_due(self, now: float) -> T | None:
        while self._next <= now * _SLOTS_A_SECOND:
            if slot := self._slots.get(self._next):
                number, waiting = slot
                while waiting:
                    if (timed := self._by_fd.get(waiting.pop())) and timed.due == number:
                        self.cancel(timed)
                        return timed
                del self._slots[number]
            self._next += 1
        return None
