"""What recently happened in one app on this node, for someone who looks for a message afterwards.

It is always on, so it takes only so many entries a second, and counts what it leaves out.
"""

from itertools import chain, takewhile
from typing import Literal

from msgspec import Struct

from keepwire.limits.budget import Budget
from keepwire.net.share import Share

MAX_AGE = 24 * 3600
MAX_TEXT, MAX_CHANNELS = 1000, 20  # In one entry.
_ENTRIES = 500  # In each ring.
_A_SECOND, _LEAST_A_SECOND, _A_SECOND_IN_ALL = 100, 2, 2000  # For a ring, and for all of a worker's.
_ENTRY, _TEXT = 250, 60  # Bytes, beyond the text.


class Entry(Struct, gc=False, omit_defaults=True):
    """Its fields are part of the snapshot and of the console's API."""

    time: float
    kind: Literal["event", "duplicate", "refusal", "loss", "close"]
    name: str | None = None  # The event's, or the cause's as it is counted.
    channels: tuple[str, ...] = ()
    socket_id: str | None = None
    user_id: str | None = None
    address: str | None = None
    detail: str | None = None
    recipients: int | None = None
    size: int | None = None  # Of an event's data, in characters.
    data: str | None = None
    times: int = 1  # How often it happened in a row. `time` is the last.
    skipped: int = 0  # Entries of its ring that were left out just before it.

    def repeats(self, other: "Entry") -> bool:
        return self.kind in ("refusal", "loss") and all(
            getattr(self, name) == getattr(other, name)
            for name in ("name", "channels", "socket_id", "address")
        )

    @property
    def memory(self) -> int:
        texts = self.name, self.socket_id, self.user_id, self.address, self.detail, self.data, *self.channels
        return _ENTRY + sum([_TEXT + len(each) * (1 if each.isascii() else 4) for each in texts if each])


class Ring:
    """Entries of like kinds, so that a flood of others cannot push them out."""

    __slots__ = ("entries", "skipped", "wanted")

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.wanted = 0  # Entries that were offered in this second.
        self.skipped = 0  # Since the last entry.

    def since(self, last: Entry | None) -> list[Entry]:
        """Those that came after `last`, which may have been replaced by a repeat, or pushed out."""
        newer = takewhile(
            lambda each: last is None or (each is not last and each.time >= last.time), reversed(self.entries)
        )
        return list(newer)[::-1]


class Traces:
    """What all of a worker's traces share."""

    def __init__(self, memory: int) -> None:
        # Small owners may add while it is over, until the large ones have been swept. That can double it.
        self.budget: Budget[Share] = Budget(memory // 2)
        self.quota = _A_SECOND
        self.taken = 0  # In this second, since many apps may wake before the quota has followed.
        self.active = 0  # Rings that were found in use since the quota was last set.

    def set_quota(self) -> None:
        """Once a second, after every trace's `sweep`."""
        self.quota = max(_LEAST_A_SECOND, min(_A_SECOND, _A_SECOND_IN_ALL // max(1, self.active)))
        self.active = self.taken = 0


class Trace:
    __slots__ = ("_owner", "_size", "closes", "events", "explained", "refusals", "shared")

    def __init__(self, shared: Traces, owner: Share) -> None:
        self.events, self.refusals, self.closes = Ring(), Ring(), Ring()
        self.explained: set[str] = set()  # The closing sockets whose cause has been given.
        self.shared = shared
        self._owner = owner
        self._size = 0

    @property
    def rings(self) -> dict[str, Ring]:
        return {"events": self.events, "refusals": self.refusals, "closes": self.closes}

    def entries(self) -> list[Entry]:
        return list(chain(self.events.entries, self.refusals.entries, self.closes.entries))

    def takes(self, ring: Ring, count: int = 1) -> bool:
        """Whether to `add` these. If not, they are counted as left out."""
        shared = self.shared
        if ring.wanted < (shared.quota if shared.taken < _A_SECOND_IN_ALL else _LEAST_A_SECOND):
            shared.taken += count
            ring.wanted += min(count, shared.quota // 2)  # One request must not hide the next.
            return True
        ring.skipped += count
        return False

    def add(self, ring: Ring, entry: Entry) -> None:
        entry.skipped, ring.skipped = ring.skipped, 0
        if ring.entries and entry.repeats(last := ring.entries[-1]):
            entry.times, entry.skipped = last.times + 1, entry.skipped + last.skipped
        self.keep(ring, entry)

    def keep(self, ring: Ring, entry: Entry) -> None:
        entries = ring.entries
        if entries and entry.repeats(entries[-1]):
            self._charge(-entries.pop().memory)
        entries.append(entry)
        self._charge(entry.memory)
        while len(entries) > _ENTRIES or (entries and self._is_over):
            self._charge(-entries.pop(0).memory)

    def sweep(self, now: float) -> None:
        """Once a second."""
        for ring in (self.events, self.refusals, self.closes):
            self.shared.active += ring.wanted > 0
            ring.wanted, entries = 0, ring.entries
            while entries and (entries[0].time < now - MAX_AGE or self._is_over):
                self._charge(-entries.pop(0).memory)

    def move_to(self, owner: Share) -> None:
        self.shared.budget.add(self._owner, -self._size)
        self.shared.budget.add(owner, self._size)
        self._owner = owner

    def clear(self) -> None:
        self._charge(-self._size)
        self.events, self.refusals, self.closes = Ring(), Ring(), Ring()

    @property
    def _is_over(self) -> bool:
        budget = self.shared.budget
        return budget.over and budget.held.get(self._owner, 0) * len(budget.held) > budget.limit

    def _charge(self, size: int) -> None:
        self._size += size
        self.shared.budget.add(self._owner, size)
