"""Keeps garbage collections short, and gives freed memory back to the system.

A full collection looks at every object, and a tenant decides how many there are. So the objects that have
survived a slow collection are frozen, and never looked at again. That is safe because a connection or a
channel is in no cycle once it has closed: reference counts free it, frozen or not.
"""

import gc
import threading
from time import thread_time

from keepwire.net.scheduler import Scheduler
from keepwire.system.memory import trim_heap

_SLOW = 0.0005
# By the clock, since `gc.get_count` misses new objects while as many old ones are being freed.
_WHILE_BUSY_SECONDS, _WHILE_BUSY_TIMES = 0.02, 4
_TICKS_A_FULL_COLLECTION = 10
_TRIM_AFTER = 16 * 1024 * 1024


class Heap:
    def __init__(self, scheduler: Scheduler) -> None:
        gc.disable()
        self._scheduler = scheduler
        self._peak = self._ticks = 0
        self._aged = (
            0.0  # The time of the collections since the last full one, which the next will take again.
        )

    def tick(self, in_use: int) -> None:
        """`in_use` is what the budgets hold."""
        self._ticks += 1
        self._collect(2 if self._ticks % _TICKS_A_FULL_COLLECTION == 0 or self._aged > _SLOW else 1)
        if self._scheduler.has_work:
            for number in range(1, _WHILE_BUSY_TIMES + 1):
                self._scheduler.loop.call_later(number * _WHILE_BUSY_SECONDS, self._collect, 1)
        self._peak = max(self._peak, in_use)
        if in_use < min(self._peak // 2, self._peak - _TRIM_AFTER):
            self._peak = in_use
            threading.Thread(target=trim_heap, name="trim", daemon=True).start()

    def _collect(self, generation: int) -> None:
        began = thread_time()
        gc.collect(generation)
        spent = thread_time() - began
        self._aged = 0.0 if generation == 2 or spent > _SLOW else self._aged + spent
        if spent > _SLOW:
            gc.freeze()
