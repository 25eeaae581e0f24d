"""The second half of a turn: HTTP answers, then fan-outs, then the callbacks that waited for those.

A long fan-out returns to the loop between slices, but nothing more is read until it has finished: that
keeps events in order, and makes publishers wait in the kernel instead of in our memory.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from time import monotonic

from keepwire.logs import log
from keepwire.net import sending
from keepwire.net.fanout import Fanout

_CALLBACKS_A_TURN = 256


class Scheduler:
    def __init__(self, send_path: str = "auto") -> None:
        self.loop = asyncio.get_running_loop()
        self.now = monotonic()  # As of the start of the turn.
        self.running = False  # Whether input is being read. Work that has begun is finished either way.
        self.counters: Counter[str] = Counter()  # The worker's own, which belong to no app.
        self.send_path, send = sending.choose(send_path)
        self.fanout = Fanout(send, self._wake)
        self._callbacks: deque[Callable[[], None]] = deque()
        self._awake = False
        self._unread_since = 0.0

    @property
    def idle(self) -> bool:
        return not self._awake

    @property
    def lag(self) -> float:
        """For how long a fan-out has kept us from reading."""
        return monotonic() - self._unread_since if self._unread_since else 0.0

    def turn(self, read: Callable[[], None]) -> None:
        if self._unread_since:
            return
        was_awake, self._awake = self._awake, True
        self.now = monotonic()
        read()
        if not was_awake:  # Otherwise the loop is about to end the turn.
            self._end_turn()

    def soon(self, callback: Callable[[], None]) -> None:
        """Runs after the fan-outs that are under way."""
        self._callbacks.append(callback)
        self._wake()

    def guarded(self, step: Callable[[], object]) -> None:
        """Runs a step whose failure must not stop the steps after it."""
        try:
            step()
        except Exception:  # noqa: BLE001
            self.count_fault()

    def count_fault(self) -> None:
        self.counters["internal_errors"] += 1
        log.exception("internal error")

    def _wake(self) -> None:
        """Sees that a turn ends, when work was added outside one."""
        if not self._awake:
            self._awake = True
            self.loop.call_soon(self._end_turn)

    def _end_turn(self) -> None:
        fanout = self.fanout
        try:
            if fanout.run() and self._callbacks:
                self.now = monotonic()
                for _ in range(min(len(self._callbacks), _CALLBACKS_A_TURN)):
                    self.guarded(self._callbacks.popleft())
                fanout.run()
        finally:
            self._unread_since = (self._unread_since or monotonic()) if fanout.jobs else 0.0
            if self._unread_since or self._callbacks or fanout.replies or fanout.unsealed:
                self.loop.call_soon(self._end_turn)
            else:
                self._awake = False
