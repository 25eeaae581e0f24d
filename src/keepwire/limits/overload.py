"""The limit of the whole node: what to refuse while the loop keeps running late."""

import math
from enum import IntEnum

SUSTAINED_SECONDS = 2.0
_DIP_SECONDS = 0.15


class Shed(IntEnum):
    """Each level refuses its own kind of work and all those before it."""

    NOTHING = 0
    CONNECTS = 1
    READS = 2
    CLIENT_EVENTS = 3
    PUBLISHES = 4


class Overload:
    """Sheds one more kind of work for every two seconds of lag, and one less for every second without.

    One long stall is a single late sample, and sheds nothing.
    """

    def __init__(self, max_lag: float) -> None:
        self.max_lag = max_lag
        self.level = Shed.NOTHING
        self._late = False
        self._since = 0.0
        self._late_at = -math.inf

    def observe(self, lag: float, now: float) -> None:
        if lag > self.max_lag:
            self._late_at = now
        # Between two long fan-outs the lag starts again from nothing, which is no recovery.
        late = now - self._late_at <= min(self.max_lag, 1.0) + _DIP_SECONDS
        if late != self._late:
            self._late, self._since = late, now
        elif now - self._since >= (SUSTAINED_SECONDS if late else SUSTAINED_SECONDS / 2):
            step = self.level + (1 if late else -1)
            self.level, self._since = Shed(min(max(step, Shed.NOTHING), Shed.PUBLISHES)), now
