"""What an app may send: how many series and streams, and how much in a day."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from keepwire.settings.intake import DAILY_BUDGETS
from keepwire.tenants.meter import Meter
from keepwire.tenants.policy import AppPolicy
from keepwire.tools.intake.refusals import Refused

DEFAULT_MAX_SERIES = 1_000_000
DEFAULT_MAX_STREAMS = 100_000
_DAY = 86400


class Room(NamedTuple):
    """For series or for streams."""

    active: int
    new_a_day: int
    spare: int = sys.maxsize  # How many more the account has room for,
    spare_is_daily: bool = False  # and which of its two budgets says so.

    @classmethod
    def for_series(cls, policy: AppPolicy) -> "Room":
        app, plan = policy.settings, policy.quota.plan
        active = _least(app.max_series, plan.max_series, default=DEFAULT_MAX_SERIES)
        # After an hour's outage every series is new again, so there must be room for that.
        return cls(active, _least(app.max_new_series, plan.max_new_series, default=3 * active))

    @classmethod
    def for_streams(cls, policy: AppPolicy) -> "Room":
        app, plan = policy.settings, policy.quota.plan
        active = _least(app.max_streams, plan.max_streams, default=DEFAULT_MAX_STREAMS)
        return cls(active, _least(app.max_new_streams, plan.max_new_streams, default=3 * active))


def _least(*limits: int | None, default: int) -> int:
    return min((limit for limit in limits if limit is not None), default=default)


class Use(NamedTuple):
    used: int
    limit: int | None


class DailyBudgets:
    """The request that crosses a budget passes whole, so that no refusal depends on a body's size."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self._pending: Counter[tuple[str, str]] = Counter()  # On its way to a back end.

    def of_app(self, policy: AppPolicy, metric: str) -> Use:
        used = self.meter.used_today(metric, app=policy.identity)
        return Use(used, getattr(policy.settings, DAILY_BUDGETS[metric]))

    def of_account(self, policy: AppPolicy, metric: str) -> Use:
        used = self.meter.used_today(metric, account=policy.quota.identity) if policy.quota.account else 0
        return Use(used, getattr(policy.quota.plan, DAILY_BUDGETS[metric]))

    def check(self, policy: AppPolicy, metric: str) -> None:
        for whose, (used, limit), key in (
            ("this app's", self.of_app(policy, metric), policy.identity),
            ("the plan's", self.of_account(policy, metric), policy.owner),
        ):
            if limit is not None and used + self._pending[metric, key] >= limit:
                message = f"{whose} {limit} {metric.replace('_', ' ')} a day are used up until 00:00 UTC"
                raise Refused(DAILY_BUDGETS[metric], message, _DAY - time.time() % _DAY)

    @contextmanager
    def reserve(self, policy: AppPolicy, metric: str, amount: int) -> Iterator[None]:
        """Or requests that are in progress together could all cross the budget."""
        reserved = Counter({(metric, policy.identity): amount, (metric, policy.owner): amount})
        self._pending.update(reserved)
        try:
            yield
        finally:
            self._pending -= reserved
