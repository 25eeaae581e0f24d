"""Lets a crowd into large presence channels only as fast as the members read.

Each join sends the joiner the whole list, and everyone else the joiner. Unpaced, a crowd fills the outboxes
of members who read promptly. So a tenant's costly joins go in batches, and the next batch waits until the
last has mostly left. Within a batch, each member gets all the newcomers in one write.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic

from keepwire.limits.budget import Budget
from keepwire.net.scheduler import Scheduler
from keepwire.net.share import STEPS_A_ROUND, Share

_CHEAP = 128 * 1024  # A join that sends less than this never waits.
_MAX_BATCH = 32 * 1024 * 1024
_MAX_FOR_EACH = 128 * 1024  # In a batch. Other nodes' batches fill the same outboxes.
_POLL_SECONDS = 0.005
_PATIENCE = 0.25  # Outboxes that have not shrunk for this long are not waited for.


class _Queue:
    def __init__(self) -> None:
        self.waiting: deque[Callable[[], None]] = deque()
        self.spent = 0  # By the current batch.
        self.calling = False  # While one that has waited is trying again.
        self.least_queued = 0
        self.shrank_at = 0.0


class JoinPacer:
    def __init__(self, scheduler: Scheduler, outboxes: Budget[Share]) -> None:
        self._scheduler = scheduler
        self._outboxes = outboxes
        self._batch = min(_MAX_BATCH, outboxes.limit // 8)
        self._queues: dict[Share, _Queue] = {}

    def admits(self, share: Share, cost: int, each: int, retry: Callable[[], None]) -> bool:
        """Whether a join may go now. If not, `retry` is called in its turn.

        It sends `cost` bytes in all, and `each` to every member.
        """
        if cost < _CHEAP:
            return True
        if (queue := self._queues.get(share)) is None:
            queue = self._queues[share] = _Queue()
            self._check_later(share, queue)
        if queue.spent < self._batch and (queue.calling or not queue.waiting):
            queue.spent += max(cost, self._batch * each // _MAX_FOR_EACH)
            return True
        self._scheduler.counters["paced_joins"] += 1
        queue.waiting.append(retry)
        return False

    def _check_later(self, share: Share, queue: _Queue) -> None:
        # Through the share, so that the last batch has been fanned out by then.
        self._scheduler.loop.call_later(_POLL_SECONDS, share.soon, partial(self._check, share, queue))

    def _check(self, share: Share, queue: _Queue) -> None:
        queued, now = self._outboxes.held.get(share, 0), monotonic()
        if not queue.shrank_at or queued < queue.least_queued:
            queue.least_queued, queue.shrank_at = queued, now
        if queued > self._batch and now < queue.shrank_at + _PATIENCE:
            self._check_later(share, queue)
        elif queue.waiting:
            queue.spent, queue.shrank_at = 0, 0.0
            # As callbacks of one round, so that no fan-out comes between them.
            for _ in range(min(len(queue.waiting), STEPS_A_ROUND)):
                share.soon(partial(self._call_next, queue))
            share.soon(partial(self._check_later, share, queue))
        else:
            del self._queues[share]

    def _call_next(self, queue: _Queue) -> None:
        if queue.waiting and queue.spent < self._batch:
            queue.calling = True
            self._scheduler.guarded(queue.waiting.popleft())
            queue.calling = False
