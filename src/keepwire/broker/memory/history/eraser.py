"""Deletes events on request, and answers once the file no longer has them."""

from functools import partial
from time import monotonic
from typing import NamedTuple

from keepwire.broker.memory.history import file
from keepwire.broker.memory.history.cleaner import Cleaner
from keepwire.broker.memory.history.file import UNAVAILABLE, Job
from keepwire.broker.memory.history.index import AppIndex
from keepwire.broker.memory.history.tail import Tail
from keepwire.broker.memory.history.turns import Turns
from keepwire.hub.broker import Done
from keepwire.tenants.policy import Refusal

_ROWS_A_JOB = 8  # They may be large.
_PATIENCE = 4.0  # The SDKs give up after five.
_UPGRADING = Refusal("history_unavailable", "the server is upgrading; delete it again in a moment", 503, 1)


class _Emptying(NamedTuple):
    app: AppIndex
    rows: int  # It is done when the app's trimmed rows have left the file up to this count.
    deadline: float
    done: Done[None]


class Eraser:
    """Each request that waits here has an HTTP connection, which bounds them."""

    def __init__(self, cleaner: Cleaner, tail: Tail) -> None:
        self._cleaner, self._tail = cleaner, tail
        self.rows: Turns[tuple[int, Done[None]]] = Turns()
        self._emptying: list[_Emptying] = []

    def erase(self, owner: str, app: AppIndex, name: str, seq: int | None, done: Done[None]) -> None:
        channel = app.channels.get(name)
        if seq is not None and channel and (row := channel.row_of(seq)) is not None:
            self.rows.add(owner, (row, done))
        elif self._cleaner.suspended:  # The next worker has read the file, so no row may leave it.
            done(_UPGRADING)
        else:  # An event that has been trimmed may still be in the file, where a start would find it.
            if channel and seq is None:
                app.trim(channel, len(channel))
            self._emptying.append(_Emptying(app, app.trimmed.added, monotonic() + _PATIENCE, done))
            self.check()

    def check(self) -> None:
        waiting, self._emptying = self._emptying, []
        for each in waiting:
            if each.app.trimmed.deleted >= each.rows:
                each.done(None)
            elif self._cleaner.suspended or monotonic() > each.deadline:
                each.done(_UPGRADING if self._cleaner.suspended else UNAVAILABLE)
            else:
                self._emptying.append(each)
                self._cleaner.add(each.app, urgent=True)

    def next_job(self) -> Job | None:
        if not self.rows:
            return None
        rows, answers = zip(*self.rows.take(_ROWS_A_JOB, lambda _: 1), strict=True)
        return Job(partial(file.erase, rows), partial(self._erased, rows, answers))

    def _erased(
        self, rows: tuple[int, ...], answers: tuple[Done[None], ...], succeeded: bool, _: None
    ) -> None:
        self._tail.forget(rows)
        for done in answers:
            done(None if succeeded else UNAVAILABLE)
