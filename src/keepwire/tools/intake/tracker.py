"""What is known of one app's series, or of its log streams. Both are ids that stay active for an hour."""

import time
from typing import Literal, NamedTuple

from keepwire.tools.intake.churn import Churn
from keepwire.tools.intake.series import PERIOD, Series, weight_of_name

Kind = Literal["series", "streams"]
_VERDICT_WEIGHT = 120
_MOST_FOR_VERDICTS = 24 * 1024 * 1024


class Verdict(NamedTuple):
    cause: str | None  # None if all that it lacked was room.
    name: str


class Tracker:
    def __init__(self, kind: Kind, seed: int) -> None:
        self.kind = kind
        self.known = Series(seed, time.time())
        self.churn = Churn()
        self.verdicts: dict[int, Verdict] = {}  # On ids that did not pass, to save decoding them again.
        self.shared: tuple[int, int] | None = None  # Active and new today in the whole cluster.
        self.shared_at = 0.0
        self._verdicts_weight = 0

    @property
    def weight(self) -> int:
        """The most memory that it takes, in bytes."""
        return self.known.weight + self.churn.weight + self._verdicts_weight

    @property
    def figures(self) -> tuple[int, int]:
        """Active, and new today."""
        # The cluster's counts go stale once an app's agents stop, or move to another node.
        if self.shared and time.monotonic() < self.shared_at + PERIOD:
            return self.shared
        return self.known.active, self.known.new_today

    def advance(self, now: float) -> None:
        self.known.advance(now)
        self.churn.advance(now)

    def remember(self, verdicts: dict[int, Verdict]) -> None:
        weight = weight_of_verdicts(verdicts)
        if self._verdicts_weight + weight > _MOST_FOR_VERDICTS:
            self.forget_verdicts()
        if weight <= _MOST_FOR_VERDICTS:
            self.verdicts |= verdicts
            self._verdicts_weight += weight

    def forget_verdicts(self) -> None:
        self.verdicts, self._verdicts_weight = {}, 0


def weight_of_verdicts(verdicts: dict[int, Verdict]) -> int:
    return _VERDICT_WEIGHT * len(verdicts) + sum(weight_of_name(name) for _, name in set(verdicts.values()))
