"""History's newest and most recently read events, in memory."""

from collections.abc import Sequence

from keepwire.hub.broker import Stored

_HALF_SIZE = 8 * 1024 * 1024
_ENTRY_OVERHEAD = 200


class Tail:
    """Two halves: when the young one is full, the old one is dropped whole."""

    def __init__(self) -> None:
        self._young: dict[int, Stored] = {}
        self._old: dict[int, Stored] = {}
        self._size = 0

    def get(self, rows: Sequence[int]) -> list[Stored] | None:
        events = [event for row in rows if (event := self._young.get(row) or self._old.get(row))]
        return events if len(events) == len(rows) else None

    def put(self, row: int, event: Stored) -> None:
        if self._size > _HALF_SIZE:
            self._old, self._young, self._size = self._young, {}, 0
        self._young[row] = event
        self._size += len(event.payload) + _ENTRY_OVERHEAD
