"""Work that waits for the disk, in a queue for each owner."""

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Turns(Generic[T]):
    def __init__(self) -> None:
        self._queues: OrderedDict[str, deque[T]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, owner: str, item: T) -> None:
        if owner not in self._queues:
            self._queues[owner] = deque()
        self._queues[owner].append(item)

    def take(self, room: int, cost: Callable[[T], int | None]) -> list[T]:
        """An item from each owner in turn, while there is room. One whose cost is None must wait.

        An item that is larger than the room goes alone. An owner that is passed over is first next time.
        """
        taken: list[T] = []
        queues = self._queues
        owners = deque(queues)
        while owners and room > 0:
            queue = queues[owner := owners.popleft()]
            while (amount := cost(queue[0])) is not None and (amount <= room or not taken):
                taken.append(queue.popleft())
                room -= amount
                if not queue:
                    del queues[owner]
                    break
                queues.move_to_end(owner)
                if owners:
                    owners.append(owner)
                    break
        return taken
