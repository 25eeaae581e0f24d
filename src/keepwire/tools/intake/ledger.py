"""All that the intake holds about each app: its series, its counts and what it has in progress."""

import asyncio
import secrets
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

import re2  # type: ignore[import-untyped]

from keepwire.settings.intake import READY_RULES
from keepwire.tenants.policy import AppPolicy
from keepwire.tools.intake.churn import Churn
from keepwire.tools.intake.series import Series

DEFAULT_MAX_SERIES = 1_000_000
NOBODY = ""  # In place of an app's identity, for requests without a valid token.

# Each is (family, name): ("taken", "samples"), or "left_out", "refusals" or "refused_bytes" and a cause.
Counts = Counter[tuple[str, str]]


class Budget(NamedTuple):
    active: int
    new_a_day: int

    @classmethod
    def of(cls, policy: AppPolicy) -> "Budget":
        limits = policy.settings.max_series, policy.quota.plan.max_series
        active = min((limit for limit in limits if limit is not None), default=DEFAULT_MAX_SERIES)
        # After an hour's outage every series is new again, so there must be room for that.
        return cls(
            active, 3 * active if policy.settings.max_new_series is None else policy.settings.max_new_series
        )


class Rules:
    """Tenants write these, so they run in RE2, in time linear in the name."""

    def __init__(self, texts: tuple[str, ...]) -> None:
        self.texts = texts
        self.unusable: list[str] = []
        self._patterns = []
        options = re2.Options()
        options.log_errors, options.never_capture, options.max_mem = False, True, 256 * 1024
        for text in texts:
            try:
                self._patterns.append(re2.compile(READY_RULES.get(text, text).encode(), options))
            except re2.error:
                self.unusable.append(text)

    def drop(self, metric: str) -> bool:
        name = metric.encode()
        return any(pattern.fullmatch(name) for pattern in self._patterns)


class Ledger:
    def __init__(self, seed: int) -> None:
        self.series = Series(seed, time.time())
        self.churn = Churn()
        self.rules = Rules(())
        self.barred: dict[int, str] = {}  # Series that can never pass, with the cause.
        self.waiting: dict[int, str] = {}  # Series for which there was no room, with their metric.
        self.shared: tuple[int, int] | None = None  # Active and new today in the whole cluster.
        self.shared_at = 0.0

        self.counts: Counts = Counter()
        self.decoding = asyncio.Lock()
        self.requests: Counter[str] = Counter()  # In progress, by role.
        self.held_bytes = 0
        self.queries = 0
        self.query_ended = asyncio.Condition()
        self.refusal_bucket = 0.0  # For the token bucket that delays a storm of refusals.
        self._taken = 0
        self._marks = deque([(time.monotonic() - 1, 0)], maxlen=60)

    def use_rules(self, texts: tuple[str, ...]) -> None:
        self.rules = Rules(texts)
        self.barred.clear()
        self.waiting.clear()

    def take(self, unit: str, amount: int) -> None:
        self.counts["taken", unit] += amount
        if unit == "samples":
            self._taken += amount

    def tick(self) -> None:
        """Call it once a second."""
        self._marks.append((time.monotonic(), self._taken))
        self.series.advance(time.time())
        self.churn.advance(time.time())

    def samples_a_second(self) -> float:
        then, taken = self._marks[0]
        return (self._taken - taken) / (time.monotonic() - then)


class Ledgers:
    """An app has one from its first request until it is deleted."""

    def __init__(self) -> None:
        self.seed = secrets.randbits(64)
        self.by_app: dict[str, Ledger] = {}

    def __getitem__(self, identity: str) -> Ledger:
        if identity not in self.by_app:
            self.by_app[identity] = Ledger(self.seed)
            self.by_app[identity].tick()
        return self.by_app[identity]

    def __iter__(self) -> Iterator[tuple[str, Ledger]]:
        return iter(list(self.by_app.items()))
