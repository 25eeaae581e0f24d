"""The leaves that this node has put into Redis, and whose webhooks still wait there for their delay.

If Redis loses its data meanwhile, this is the only record that those webhooks are owed.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile

_MAX_LEAVES = 200_000


class Leaves:
    def __init__(self, counters: Counter[str]) -> None:
        self._counters = counters
        self._due: dict[str, dict[str, int]] = {}  # By app and entry, on Redis's clock, earliest first.
        self._size = 0

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return ((app, entry) for app, entries in self._due.items() for entry in entries)

    def add(self, app: str, delayed: Iterable[tuple[bytes, int]]) -> None:
        entries = self._due.setdefault(app, {})
        for entry, due in delayed:
            self._size -= entries.pop(entry.decode(), None) is not None
            if self._size < _MAX_LEAVES:
                entries[entry.decode()] = due
                self._size += 1
            else:
                self._counters["unremembered_leaves"] += 1

    def capture(self) -> dict[str, dict[str, int]]:
        return {app: entries.copy() for app, entries in self._due.items()}

    def restore(self, due: dict[str, dict[str, int]]) -> None:
        self._due, self._size = due, sum(map(len, due.values()))

    def reported(self, app: str, until: float) -> None:
        entries = self._due.get(app, {})
        for entry in list(takewhile(lambda entry: entries[entry] <= until, entries)):
            del entries[entry]
            self._size -= 1
        if not entries:
            self._due.pop(app, None)
