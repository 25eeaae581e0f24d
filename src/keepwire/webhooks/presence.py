"""Holds back "removed" and "vacated" for a while, so that a client that reconnects causes no webhook.

The hub knows who is present, and the journal who was announced. This module tracks only those who have left.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import msgspec

from keepwire.limits.budget import Budget
from keepwire.webhooks.records import Absent

_OVERHEAD = 130  # Bytes of an entry beyond its key.
_A_TURN = 8


def key_of(app_id: str, channel: str, user_id: str | None) -> str:
    """The journal's key for a channel. A member's key adds the user id on a second line."""
    key = msgspec.json.encode((app_id, channel))
    return (key if user_id is None else b"%b\n%b" % (key, msgspec.json.encode(user_id))).decode()


def parse_key(key: str) -> tuple[str, str, str | None]:
    place, _, user = key.partition("\n")
    app_id, channel = msgspec.json.decode(place)
    return app_id, channel, msgspec.json.decode(user) if user else None


class _Away:
    """Those of one app. Each table maps keys to deadlines, earliest first."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.leaving: dict[str, float] = {}  # Seen to leave.
        self.missing: dict[str, float] = {}  # Announced by an earlier process, and not seen since.
        self.awaited: set[str] = set()  # Channels that had missing members.

    def overdue(self, now: float) -> Iterator[str]:
        for deadlines in (self.leaving, self.missing):
            for key, deadline in deadlines.items():
                if deadline > now:
                    break
                yield key


class Absences:
    def __init__(self, owner_of: Callable[[str], str], budget: Budget[str]) -> None:
        self._owner_of = owner_of
        self._apps: dict[str, _Away] = {}
        self.budget = budget

    def expect(self, keys: Iterable[str], deadline: float) -> None:
        for key in sorted(keys, key=lambda key: "\n" not in key):  # Members first.
            away = self._of(parse_key(key)[0])
            self._put(away, away.missing, key, deadline)
            if "\n" in key:
                away.awaited.add(key.partition("\n")[0])

    def returned(self, app_id: str, key: str) -> bool:
        """Whether it is back in time, so that the endpoint never heard that it had gone."""
        away = self._apps.get(app_id)
        return away is not None and self._remove(away, key)

    def left(self, app_id: str, key: str, deadline: float) -> bool:
        """False if its owner has no room to wait for it."""
        away = self._of(app_id)
        self._remove(away, key)
        if away.missing and key in away.awaited:
            # A channel is not vacated before its missing members are removed.
            self._put(away, away.missing, key, max(deadline, next(reversed(away.missing.values()))))
        elif self.budget.admits(away.owner, _size(key)):
            self._put(away, away.leaving, key, deadline)
        else:
            return False
        return True

    def overdue(self, now: float) -> Iterator[list[str]]:
        """Takes out a few of each owner's in turn, for as long as the caller asks for more."""
        owners: dict[str, deque[tuple[str, _Away]]] = {}
        for app_id, away in list(self._apps.items()):
            if not away.missing:
                away.awaited.clear()
            if not away.missing and not away.leaving:
                del self._apps[app_id]
            else:
                owners.setdefault(away.owner, deque()).append((app_id, away))
        turns = deque(owners.values())
        while turns:
            app_id, away = (apps := turns.popleft()).popleft()
            if keys := list(islice(away.overdue(now), _A_TURN)):
                for key in keys:
                    self._remove(away, key)
                apps.append((app_id, away))
                self._apps[app_id] = self._apps.pop(app_id)  # The others are first next time.
                yield keys
            if apps:
                turns.append(apps)

    def capture(self) -> Absent:
        leaving: dict[str, float] = {}
        missing: dict[str, float] = {}
        for away in self._apps.values():
            leaving |= away.leaving
            missing |= away.missing
        return Absent(leaving, missing, frozenset().union(*(away.awaited for away in self._apps.values())))

    def restore(self, record: Absent) -> None:
        for key, deadline in record.leaving.items():
            self._put(away := self._of(parse_key(key)[0]), away.leaving, key, deadline)
        for key, deadline in record.missing.items():
            self._put(away := self._of(parse_key(key)[0]), away.missing, key, deadline)
        for key in record.awaited:
            self._of(parse_key(key)[0]).awaited.add(key)

    def _of(self, app_id: str) -> _Away:
        return self._apps.get(app_id) or self._apps.setdefault(app_id, _Away(self._owner_of(app_id)))

    def _put(self, away: _Away, deadlines: dict[str, float], key: str, deadline: float) -> None:
        deadlines[key] = deadline
        self.budget.add(away.owner, _size(key))

    def _remove(self, away: _Away, key: str) -> bool:
        found = away.leaving.pop(key, None) is not None or away.missing.pop(key, None) is not None
        if found:
            self.budget.add(away.owner, -_size(key))
        return found


def _size(key: str) -> int:
    return len(key) + _OVERHEAD
