"""Decides which requests may leave their connection open, since an idle one takes a descriptor too."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from keepwire.limits.budget import Budget

IDLE_SECONDS = 4  # Node and uvicorn close an idle connection after 5 s, and a request would race that.


class KeepAlive:
    """A host has as many connections as it lately had requests at once. Each needs a place in the budget."""

    def __init__(self, limit: int) -> None:
        self._budget: Budget[str] = Budget(limit)
        self._in_flight: Counter[tuple[str, str]] = Counter()
        # By owner, host and place, earliest first.
        self._until: OrderedDict[tuple[str, str, int], float] = OrderedDict()

    @contextmanager
    def request(self, owner: str, host: str) -> Iterator[bool]:
        """Gives whether the connection may be kept."""
        if not self._admits(owner, (owner, host, self._in_flight[owner, host])):
            yield False
            return
        self._in_flight[owner, host] += 1
        try:
            yield True
        finally:
            self._in_flight[owner, host] -= 1
            if not self._in_flight[owner, host]:
                del self._in_flight[owner, host]

    def _admits(self, owner: str, place: tuple[str, str, int]) -> bool:
        now = monotonic()
        while self._until and next(iter(self._until.values())) < now:
            self._budget.add(self._until.popitem(last=False)[0][0], -1)
        if self._until.pop(place, None) is None:
            if not self._budget.admits(owner, 1):
                return False
            self._budget.add(owner, 1)
        self._until[place] = now + 2 * IDLE_SECONDS  # aiohttp may take that long to notice an idle one.
        return True
