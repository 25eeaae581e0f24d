"""Holds back "removed" and "vacated" for a while, so that a client that reconnects causes no webhook.

The hub knows who is present, and the journal who was announced. This module tracks only those who have left.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile

import msgspec

from keepwire.webhooks.records import Absent

MAX_LEAVING = 200_000


def key_of(app_id: str, channel: str, user_id: str | None) -> str:
    """The journal's key for a channel. A member's key adds the user id on a second line."""
    key = msgspec.json.encode((app_id, channel))
    return (key if user_id is None else b"%b\n%b" % (key, msgspec.json.encode(user_id))).decode()


def parse_key(key: str) -> tuple[str, str, str | None]:
    place, _, user = key.partition("\n")
    app_id, channel = msgspec.json.decode(place)
    return app_id, channel, msgspec.json.decode(user) if user else None


class Absences:
    def __init__(self) -> None:
        # Each maps keys to deadlines, earliest first.
        self._leaving: dict[str, float] = {}  # Seen to leave.
        self._missing: dict[str, float] = {}  # Announced by an earlier process, and not seen since.
        self._awaited: frozenset[str] = frozenset()  # Channels that had missing members.

    def expect(self, keys: Iterable[str], deadline: float) -> None:
        members_first = sorted(keys, key=lambda key: "\n" not in key)
        self._missing = dict.fromkeys(members_first, deadline)
        self._awaited = frozenset(key.partition("\n")[0] for key in members_first if "\n" in key)

    def returned(self, key: str) -> bool:
        """Whether it is back in time, so that the endpoint never heard that it had gone."""
        return self._leaving.pop(key, None) is not None or self._missing.pop(key, None) is not None

    def left(self, key: str, deadline: float) -> bool:
        """False if there is no room to wait for it."""
        self.returned(key)
        if self._missing and key in self._awaited:
            # A channel is not vacated before its missing members are removed.
            self._missing[key] = max(deadline, next(reversed(self._missing.values())))
        elif len(self._leaving) < MAX_LEAVING:
            self._leaving[key] = deadline
        else:
            return False
        return True

    def take_overdue(self, now: float, limit: int) -> list[str]:
        def overdue(deadlines: dict[str, float]) -> Iterator[str]:
            return takewhile(lambda key: deadlines[key] <= now, deadlines)

        keys = list(islice(chain(overdue(self._leaving), overdue(self._missing)), limit))
        for key in keys:
            self.returned(key)
        if not self._missing:
            self._awaited = frozenset()
        return keys

    def capture(self) -> Absent:
        return Absent(self._leaving.copy(), self._missing.copy(), self._awaited)

    def restore(self, record: Absent) -> None:
        self._leaving, self._missing = record.leaving.copy(), record.missing.copy()
        self._awaited = record.awaited
