"""One owner's work, which the scheduler runs a step at a time in turn with other owners'.

It goes in rounds: input, then HTTP answers and fan-outs, then the callbacks that waited for those. None of
the owner's input is read during its fan-outs. That keeps its events in order, and makes its publishers wait
in the kernel instead of in our memory.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from keepwire.net.fanout import Fanout
from keepwire.net.link import Writer
from keepwire.net.sending import Send

Step = Callable[[], None]
ANONYMOUS = "anonymous"  # The name of every share that is neither a tenant's nor the worker's.
STEPS_A_ROUND = 256  # Of each kind. The more there are, the more frames leave in one write.
# While this many streams have input that was read and not finished with, no other is read.
_MAX_INTERRUPTED = 16


class Share:
    __slots__ = (
        "_probed_at",
        "_wake",
        "callbacks",
        "clock",
        "fanout",
        "interrupted",
        "name",
        "ready",
        "seconds",
        "steps",
        "waited",
    )

    def __init__(self, name: str, send: Send, wake: Callable[["Share"], None]) -> None:
        self.name = name
        self._wake = wake
        self.fanout = Fanout(send, self.wake)
        self.ready: deque[Step] = deque()  # For streams that the poller has reported.
        self.interrupted: deque[Step] = deque()  # For streams whose input was too much for one step.
        self.callbacks: deque[Step] = deque()
        self.steps: Iterator[None] | None = None  # While it has work.
        self.clock = 0.0  # The time that it has used, on the scheduler's scale. The lowest goes first.
        self.seconds = 0.0  # All the time that it has used.
        self.waited = 0.0  # All the time that its work has waited for others'.
        self._probed_at = 0.0

    def wake(self) -> None:
        if self.steps is None:
            self._wake(self)

    def soon(self, callback: Step) -> None:
        """Runs after the share's fan-outs that are under way."""
        self.callbacks.append(callback)
        self.wake()

    def before_fanout(self, step: Step) -> None:
        """Runs among the input of the share's next round."""
        self.ready.append(step)
        self.wake()

    def lag(self, now: float) -> float:
        """For how long a probe has been on its way through the queues. Sends one if none is."""
        if not self._probed_at and self.steps is not None:
            self._probed_at = now
            self.ready.append(partial(self.soon, self._probe_arrived))
        return now - self._probed_at if self._probed_at else 0.0

    def finish_into(self, replies: dict[Writer, bytes], frames: dict[Writer, bytes]) -> bool:
        """If a few small writes are all its work, gives them up, to be made in the same step."""
        if self.ready or self.callbacks or self.interrupted or not self.fanout.give_up(replies, frames):
            return False
        self.steps = None
        return True

    def work(self) -> Iterator[None]:
        """Yields after each step. If one raises, a new call goes on with the next."""
        ready, interrupted, callbacks, fanout = self.ready, self.interrupted, self.callbacks, self.fanout
        while ready or interrupted or callbacks or fanout.busy:
            if interrupted:
                yield from self._run(interrupted)
            for _ in range(min(len(ready), STEPS_A_ROUND)):
                if len(interrupted) >= _MAX_INTERRUPTED:
                    break
                ready.popleft()()
                yield
                if fanout.full:
                    break
            due = len(callbacks)
            if fanout.busy:
                yield from fanout.run()
            if due:
                yield from self._run(callbacks, due)

    def _run(self, queue: deque[Step], most: int = STEPS_A_ROUND) -> Iterator[None]:
        for _ in range(min(len(queue), most, STEPS_A_ROUND)):
            queue.popleft()()
            yield
            if self.fanout.full:
                return

    def _probe_arrived(self) -> None:
        self._probed_at = 0.0
