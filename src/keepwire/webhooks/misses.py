"""Merges a channel's cache misses, so that a crowd on an empty cache causes one webhook a second."""

from collections import OrderedDict
from collections.abc import Callable

from keepwire.limits.budget import Budget
from keepwire.webhooks.records import Misses

WINDOW = 1.0
MAX_CHANNELS = 10_000
_EXPIRIES_A_TICK = 2000


class RecentMisses:
    def __init__(self) -> None:
        self.budget: Budget[str] = Budget(MAX_CHANNELS)
        self._until: OrderedDict[str, tuple[float, str]] = OrderedDict()  # With the owner, earliest first.

    def is_repeat(self, owner: str, key: str, now: float) -> bool:
        """The misses of an owner who has no room left are not merged."""
        if key in self._until:
            return True
        if self.budget.admits(owner, 1):
            self._remember(owner, key, now + WINDOW)
        return False

    def expire(self, now: float) -> None:
        for _ in range(min(len(self._until), _EXPIRIES_A_TICK)):
            until, owner = next(iter(self._until.values()))
            if until > now:
                return
            self._until.popitem(last=False)
            self.budget.add(owner, -1)

    def capture(self) -> Misses:
        return Misses({key: until for key, (until, _) in self._until.items()})

    def restore(self, record: Misses, owner_of_key: Callable[[str], str]) -> None:
        for key, until in record.merged_until.items():
            self._remember(owner_of_key(key), key, until)

    def _remember(self, owner: str, key: str, until: float) -> None:
        self._until[key] = until, owner
        self.budget.add(owner, 1)
