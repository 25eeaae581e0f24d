"""History's newest and most recently read events, in memory, and the readers that wait for others."""

from collections import deque
from collections.abc import Callable, Sequence

from keepwire.hub.broker import Stored

_GENERATION_SIZE = 8 * 1024 * 1024
_ENTRY_OVERHEAD = 200
_PAGES_A_LOAD = 32  # Far less than a generation, so that they are still there when their readers look.
_ROWS_A_LOAD = 2000


class Tail:
    """Two generations: when the young one is full, the old one is dropped whole."""

    def __init__(self) -> None:
        self._young: dict[int, Stored] = {}
        self._old: dict[int, Stored] = {}
        self._size = 0
        self.waiting: deque[tuple[Sequence[int], Callable[[], None]]] = deque()  # One for each reader.

    def get(self, rows: Sequence[int]) -> list[Stored] | None:
        events = [event for row in rows if (event := self._young.get(row) or self._old.get(row))]
        return events if len(events) == len(rows) else None

    def put(self, row: int, event: Stored) -> None:
        if self._size > _GENERATION_SIZE:
            self._old, self._young, self._size = self._young, {}, 0
        self._young[row] = event
        self._size += len(event.frame) + _ENTRY_OVERHEAD

    def next_load(self) -> tuple[list[int], list[Callable[[], None]]]:
        """The rows that the longest-waiting readers want, and those readers."""
        wanted: set[int] = set()
        readers: list[Callable[[], None]] = []
        pages = 0
        while self.waiting and pages < _PAGES_A_LOAD and max(len(wanted), len(readers)) < _ROWS_A_LOAD:
            rows, reader = self.waiting.popleft()
            readers.append(reader)
            if not wanted.issuperset(rows):
                wanted.update(rows)
                pages += 1
        return sorted(wanted), readers
