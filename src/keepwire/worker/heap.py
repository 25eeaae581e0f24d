"""Keeps garbage collections short, and gives freed memory back to the system.

A full collection looks at every object, and a tenant decides how many there are. So the objects that have
survived a slow collection are frozen, and never looked at again. That is safe because a connection or a
channel is in no cycle once it has closed: reference counts free it, frozen or not.
"""

import ctypes
import gc
import threading
from time import monotonic

_SLOW = 0.0005
_TRIM_AFTER = 16 * 1024 * 1024


class Heap:
    def __init__(self) -> None:
        gc.disable()
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it, and needs it.
        self._collected_at = 0.0
        self._peak = 0

    def tick(self, now: float, in_use: int) -> None:
        """`in_use` is what the budgets hold."""
        self._peak = max(self._peak, in_use)
        began = monotonic()
        if now < self._collected_at + 1:
            gc.collect(1)  # Whatever `gc.get_count` says: freeing old objects hides new ones from it.
        else:
            self._collected_at = now
            gc.collect()
        if monotonic() - began > _SLOW:
            gc.freeze()
        if self._trim and in_use < min(self._peak // 2, self._peak - _TRIM_AFTER):
            self._peak = in_use
            threading.Thread(target=self._trim, args=(0,), name="trim", daemon=True).start()
