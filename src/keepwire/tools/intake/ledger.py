"""All that the intake holds about each app: its series and streams, its counts and its work in progress."""

import asyncio
import secrets
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

import msgspec

from keepwire.limits.budget import Budget
from keepwire.tenants.policy import AppPolicy
from keepwire.tools.intake.agents import Agent
from keepwire.tools.intake.left_out import LeftOut
from keepwire.tools.intake.tracker import Tracker

NOBODY = ""  # In place of an app's identity, for requests without a valid token.
_EMPTY_WEIGHT = 16 * 1024
_NOTE_WEIGHT = 2 * 1024  # Of an agent or an example.

# Each is (family, name): ("taken", "samples"), or "left_out", "refusals" or "refused_bytes" and a cause.
Counts = Counter[tuple[str, str]]


class Example(msgspec.Struct):
    time: float
    name: str


class Ledger:
    def __init__(self, seed: int) -> None:
        self.series = Tracker("series", seed)
        self.streams = Tracker("streams", seed)
        self.rules: tuple[str, ...] = ()  # The drop rules that the known series have been through.
        self.owner = ""  # It stays when the app is deleted, so that its streams count until they expire.

        self.counts: Counts = Counter()
        self.examples: dict[str, Example] = {}  # The latest of what was left out, by cause.
        self.agents: defaultdict[str, Agent] = defaultdict(Agent)  # By token id.
        self.decoding = asyncio.Lock()
        self.requests: Counter[str] = Counter()  # In progress, by role.
        self.held_bytes = 0
        self.queries = 0
        self.tails = 0
        self.query_ended = asyncio.Condition()
        self.refusal_bucket = 0.0  # For the token bucket that delays a storm of refusals.
        self._taken = 0
        self._marks = deque([(time.monotonic() - 1, 0)], maxlen=60)

    @property
    def trackers(self) -> tuple[Tracker, Tracker]:
        return self.series, self.streams

    @property
    def weight(self) -> int:
        notes = _NOTE_WEIGHT * (len(self.agents) + len(self.examples))
        return _EMPTY_WEIGHT + notes + self.series.weight + self.streams.weight

    def take(self, unit: str, amount: int) -> None:
        self.counts["taken", unit] += amount
        if unit == "samples":
            self._taken += amount

    def note(self, left_out: LeftOut) -> None:
        for cause, count in left_out.counts.items():
            self.counts["left_out", cause] += count
            self.examples[cause] = Example(time.time(), left_out.examples[cause])

    def tick(self) -> None:
        """Call it once a second."""
        self._marks.append((time.monotonic(), self._taken))
        for tracker in self.trackers:
            tracker.advance(time.time())

    def samples_a_second(self) -> float:
        then, taken = self._marks[0]
        return (self._taken - taken) / (time.monotonic() - then)


class Ledgers:
    """An app has one from its first request until it is deleted. Their memory is shared out by owner."""

    def __init__(self, memory: int) -> None:
        self.seed = secrets.randbits(64)
        self.by_app: dict[str, Ledger] = {}
        self.memory: Budget[str] = Budget(memory, held_to_free=1)
        self._charged: dict[Ledger, tuple[str, int]] = {}

    def __getitem__(self, identity: str) -> Ledger:
        if identity not in self.by_app:
            self.by_app[identity] = Ledger(self.seed)
            self.by_app[identity].tick()
        return self.by_app[identity]

    def __iter__(self) -> Iterator[tuple[str, Ledger]]:
        return iter(list(self.by_app.items()))

    def of(self, policy: AppPolicy) -> Ledger:
        ledger = self[policy.identity]
        ledger.owner = policy.owner
        return ledger

    def remove(self, identity: str) -> None:
        self._refund(self.by_app.pop(identity))

    def has_room(self, ledger: Ledger, amount: int) -> bool:
        """An owner may hold no more than it leaves free."""
        self.weigh(ledger)
        return self.memory.held[ledger.owner] + amount <= self.memory.limit - self.memory.used - amount

    def weigh(self, ledger: Ledger) -> None:
        self._refund(ledger)
        self._charged[ledger] = charge = ledger.owner, ledger.weight
        self.memory.add(*charge)

    def active_streams_of(self, owner: str) -> int:
        return sum(ledger.streams.known.active for ledger in self.by_app.values() if ledger.owner == owner)

    def _refund(self, ledger: Ledger) -> None:
        owner, weight = self._charged.pop(ledger, ("", 0))
        self.memory.add(owner, -weight)
