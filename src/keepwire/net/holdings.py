"""A budget of bytes that streams hold, each on its owner's account."""

from collections.abc import Iterator
from heapq import nlargest
from typing import Generic, Protocol, TypeVar

from keepwire.limits.budget import Budget
from keepwire.net.share import ANONYMOUS, Share

_VICTIMS_A_STEP = 32


class Owned(Protocol):
    owner: Share


S = TypeVar("S", bound=Owned)


class Holdings(Budget[Share], Generic[S]):
    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self.sizes: dict[S, int] = {}

    def set(self, stream: S, size: int) -> None:
        self.add(stream.owner, size - self.sizes.pop(stream, 0))
        if size:
            self.sizes[stream] = size

    def move(self, stream: S, owner: Share) -> None:
        """Call it before `stream.owner` changes."""
        if size := self.sizes.get(stream):
            self.add(stream.owner, -size)
            self.add(owner, size)

    def largest(self) -> Share:
        """All who have named no app count as one, or having many addresses would make each look small."""
        largest, strangers = super().largest(), [each for each in self.held if each.name == ANONYMOUS]
        if sum(map(self.held.__getitem__, strangers)) >= self.held[largest]:
            return max(strangers, key=self.held.__getitem__)
        return largest

    def victims(self) -> Iterator[S]:
        """The largest streams of the largest owner, until there is room for a while. Free each in turn.

        A stream that is alone may exceed the budget, or something of that size could never pass.
        """
        if len(self.sizes) > 1:
            owner = self.largest()
            streams = [each for each in self.sizes if each.owner is owner]
            for stream in nlargest(_VICTIMS_A_STEP, streams, key=self.sizes.__getitem__):
                yield stream
                if self.used <= self.limit * 0.99 or len(self.sizes) < 2 or self.largest() is not owner:
                    return
