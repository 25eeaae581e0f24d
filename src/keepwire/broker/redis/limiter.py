"""Sliding windows that all nodes share."""

import secrets
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from keepwire.broker.redis.lanes import Lane
from keepwire.broker.redis.names import LIMIT_SCRIPT, LIMITS
from keepwire.broker.redis.wire import Failed, Wire
from keepwire.limits.rate import Check, Verdict
from keepwire.limits.window import SlidingWindows


class SharedWindows:
    """`lane_of` gives an app's way to Redis, with LIMIT_SCRIPT loaded. Without Redis each limits alone."""

    def __init__(
        self,
        lane_of: Callable[[str], Lane | Wire],
        alone: SlidingWindows,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._lane_of = lane_of
        self._clock = clock  # Redis's own, unless a test has one.
        self._name, self._requests = secrets.token_hex(6), count()
        self.alone = alone

    def take(self, checks: Sequence[Check], done: Callable[[Verdict], None], app_id: str = "") -> None:
        def decided(answer: Any) -> None:
            if isinstance(answer, Failed):
                done(self.alone.decide(checks))
            else:
                place, allowed, remaining, wait, evicted = answer
                self.alone.evicted += evicted
                done(Verdict(bool(allowed), checks[place - 1], remaining, wait / 1e6))

        keys = [f"{LIMITS}{check.rate.seconds}:{check.key}" for check in checks]
        request, now = (
            f"{self._name}{next(self._requests)}",
            round(self._clock() * 1e6) if self._clock else "",
        )
        rates = [self.alone.budget.limit]
        for _, rate, owner in checks:
            if owner:
                keys.append(f"{LIMITS}{rate.seconds}:log:{app_id}")
            rates += *rate, len(keys) if owner else 0
        self._lane_of(app_id).call(
            decided, "EVALSHA", LIMIT_SCRIPT.sha, len(keys), *keys, request, now, *rates
        )
