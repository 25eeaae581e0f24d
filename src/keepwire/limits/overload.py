"""What to refuse while work keeps being late: a tenant's own, or everyone's if the whole loop is."""

import math
from collections.abc import Hashable, Mapping
from enum import IntEnum
from typing import Generic, TypeVar

SUSTAINED_SECONDS = 2.0
_DIP_SECONDS = 0.15
Tenant = TypeVar("Tenant", bound=Hashable)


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

    @property
    def calm(self) -> bool:
        return not (self._late or self.level)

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


class Shedding(Generic[Tenant]):
    def __init__(self, max_lag: float) -> None:
        self.everyone = Overload(max_lag)
        self.tenants: dict[Tenant, Overload] = {}  # Only those that are late or shed.

    @property
    def worst(self) -> Shed:
        return max(each.level for each in (self.everyone, *self.tenants.values()))

    def level(self, tenant: Tenant) -> Shed:
        level = self.everyone.level
        return max(level, self.tenants[tenant].level) if tenant in self.tenants else level

    def observe(self, loop_lag: float, lags: Mapping[Tenant, float], now: float) -> None:
        """`lags` need not have tenants without work."""
        self.everyone.observe(loop_lag, now)
        for tenant in lags.keys() | self.tenants.keys():
            overload = self.tenants.pop(tenant, None) or Overload(self.everyone.max_lag)
            overload.observe(lags.get(tenant, 0.0), now)
            if not overload.calm:
                self.tenants[tenant] = overload
