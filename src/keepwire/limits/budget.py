"""An amount that several owners share: bytes, keys or descriptors.

Whoever holds most is the one who gives way. Where something can be taken back, take it from `largest`
while the budget is `over`. Where it cannot, ask `admits` first.
"""

from collections.abc import Hashable
from typing import Generic, TypeVar

Owner = TypeVar("Owner", bound=Hashable)


class Budget(Generic[Owner]):
    def __init__(self, limit: int, held_to_free: int = 8) -> None:
        """An owner may hold `held_to_free` times what it leaves free: at 8, alone it gets 8/9."""
        self.limit = limit
        self._held_to_free = held_to_free
        self.used = 0
        self.held: dict[Owner, int] = {}  # Only those who hold anything.

    @property
    def over(self) -> bool:
        return self.used > self.limit

    @property
    def crowded(self) -> bool:
        """Whether one owner of all that is used would be refused more."""
        return self.used > self._held_to_free * (self.limit - self.used - 1)

    def add(self, owner: Owner, amount: int) -> None:
        """A negative amount gives back."""
        self.used += amount
        self.held[owner] = total = self.held.get(owner, 0) + amount
        if not total:
            del self.held[owner]

    def admits(self, owner: Owner, amount: int) -> bool:
        """Those who hold much are refused while there is still room for those who hold little.

        An empty budget admits anything, so that one item larger than the limit is not refused for ever.
        """
        held, ratio, free = self.held.get(owner, 0), self._held_to_free, self.limit - self.used - amount
        if held <= ratio * free or not self.used:
            return True
        # Some things must be taken even over the limit. Only the owner who caused them is refused for it.
        overdraft = max(self.held.values()) - self.limit * ratio // (ratio + 1)
        return overdraft > 0 and held <= min(ratio * (free + overdraft), self.limit // 2)

    def largest(self) -> Owner:
        """Looks at every owner, so take back a good amount for each call."""
        return max(self.held, key=self.held.__getitem__)


class Portion(Budget[Owner]):
    """A part of `whole` with a limit of its own. What is held here shows there too."""

    def __init__(self, whole: Budget[Owner], fraction: float) -> None:
        super().__init__(int(whole.limit * fraction))
        self._whole = whole

    def add(self, owner: Owner, amount: int) -> None:
        super().add(owner, amount)
        self._whole.add(owner, amount)
