"""Brings the file into line with the index, a little at a time: deletes rows, and forgets channels.

A generation rises, and a channel is forgotten, only once the file says so.
"""

import sqlite3
import time
from collections import OrderedDict
from functools import partial
from itertools import islice
from typing import NamedTuple

from keepwire.broker.idempotency import KEEP_SECONDS
from keepwire.broker.memory.history import file
from keepwire.broker.memory.history.file import Cleanup, Job
from keepwire.broker.memory.history.index import AppIndex, Index
from keepwire.broker.memory.history.witness import Mark, Witness
from keepwire.hub.state import Apps
from keepwire.tenants.policy import AppPolicy

_SECONDS = 1.0  # Between cleanups, unless there is more than one can do.
# What one cleanup does at most, since commits wait for it.
_ROWS = 1000
_BYTES = 1024 * 1024
_CHANNELS = 250
_APPS = 100
_MIN_BACKLOG = 16 * 1024 * 1024  # Bytes of trimmed rows that any app may have in the file.


class _Plan(NamedTuple):
    app: AppIndex
    rows: int
    forgotten: list[str]
    generation: int
    rules: str
    rule_changes: int


class Cleaner:
    def __init__(self, index: Index, witness: Witness, live: Apps) -> None:
        self._index, self._witness, self._live = index, witness, live
        self._untidy: OrderedDict[AppIndex, None] = OrderedDict()
        self._unwanted: dict[AppIndex, set[str]] = {}  # Channels to forget, unless they get an event first.
        self.in_doubt: set[AppIndex] = set()
        self.behind: set[AppIndex] = set()  # They have more channels to forget than one cleanup can.
        self._backlogged: set[AppIndex] = set()
        self._due_at = 0.0
        self._failing = False
        self.changed: set[AppIndex] = set()  # Cleaned, since `Retention` last looked.
        self.suspended = False  # While the next worker reads the file, nothing may leave it.

    @property
    def due(self) -> bool:
        return bool(self._untidy) and not self.suspended and time.monotonic() >= self._due_at

    def add(self, app: AppIndex, *, urgent: bool = False) -> None:
        """Something of the app has been trimmed."""
        self._untidy[app] = None
        if _is_backlogged(app):
            self._backlogged.add(app)
        if urgent or app.trimmed.size > _BYTES or min(app.surplus_channels, len(app.empty)) > _CHANNELS:
            self._hurry()

    def forget(self, app: AppIndex, name: str) -> None:
        self._unwanted.setdefault(app, set()).add(name)
        self._untidy[app] = None

    def follow_rules(self, policy: AppPolicy, app: AppIndex) -> None:
        """Call it before anything that depends on which of the app's channels have history."""
        if app.rules != policy.history_rules:
            app.rule_changes += bool(app.rules)
            app.rules = policy.history_rules
            self.doubt(app)

    def doubt(self, app: AppIndex) -> None:
        """The app's numbering has broken off somewhere, and the file does not know yet."""
        if app not in self.in_doubt:
            self._witness.void()
            self.in_doubt.add(app)
            self._untidy[app] = None
            self._untidy.move_to_end(app, last=False)
            self._hurry()

    def awaited(self) -> set[AppIndex]:
        """The apps whose publishes should wait, while a cleanup is due."""
        if self._failing:
            return set()
        crowded = {app for app in self.behind if app.size > app.limit}
        return {app for app in self.in_doubt | self._backlogged | crowded if app in self._untidy}

    def next_job(self) -> Job | None:
        if not self.due:
            return None
        now, plans = time.time(), list[_Plan]()
        cleanup = Cleanup(self._index.revision + 1, [], [], [], (now - KEEP_SECONDS, now + KEEP_SECONDS))
        rows, size, channels = _ROWS, _BYTES, _CHANNELS
        while self._untidy and min(rows, size, channels, _APPS - len(plans)) > 0:
            app, _ = self._untidy.popitem(last=False)
            self._trim_broken(app, channels)
            deleted, deleted_size = app.trimmed.first(rows, size)
            forgotten = self._forgettable(app, app.trimmed.deleted + len(deleted), channels)
            generation = app.generation + bool(forgotten or app.rule_changes)
            plans.append(_Plan(app, len(deleted), forgotten, generation, app.rules, app.rule_changes))
            cleanup.rows.extend(deleted)
            cleanup.forgotten.extend((app.id, name) for name in forgotten)
            if (generation, app.rules) != (app.generation, app.saved_rules):
                cleanup.generations.append((app.id, generation, app.rules))
            rows, size, channels = rows - len(deleted), size - deleted_size, channels - len(forgotten)
            (self.behind.discard if channels else self.behind.add)(app)
        if not self._untidy:
            self._due_at = time.monotonic() + _SECONDS
        return Job(partial(self._clean, cleanup), partial(self._cleaned, plans))

    def _hurry(self) -> None:
        if not self._failing:
            self._due_at = 0.0

    def _trim_broken(self, app: AppIndex, most: int) -> None:
        for name in islice(app.broken, most):
            if channel := app.channels[name]:
                app.trim(channel, min(len(channel), _ROWS))
            if app.trimmed.added - app.trimmed.deleted >= _ROWS:
                return

    def _forgettable(self, app: AppIndex, deleted: int, most: int) -> list[str]:
        """Channels that are not wanted, and of which the file has no row once `deleted` have gone."""

        def is_gone(name: str) -> bool:
            return app.empty.get(name, deleted + 1) <= deleted

        names = set(filter(is_gone, islice(app.broken, most)))
        unwanted = self._unwanted.get(app, set())
        for name in list(islice(unwanted, most - len(names))):
            if is_gone(name):
                names.add(name)
            if is_gone(name) or name not in app.empty:
                unwanted.remove(name)
        if not unwanted:
            self._unwanted.pop(app, None)
        for name in list(islice(app.empty, max(0, min(most, app.surplus_channels) - len(names)))):
            if self._live.channel(app.id, name):
                app.empty[name] = app.empty.pop(name)  # To the back.
            elif is_gone(name):
                names.add(name)
        return list(names)

    def _clean(self, cleanup: Cleanup, db: sqlite3.Connection) -> None:
        file.clean(cleanup, db)
        self._witness.note(Mark(cleanup.revision, 0))

    def _cleaned(self, plans: list[_Plan], succeeded: bool, _: None) -> None:
        self._failing = not succeeded
        if not succeeded:
            self._untidy.update((plan.app, None) for plan in plans)
            self._due_at = time.monotonic() + _SECONDS
            return
        self._index.revision += 1
        for app, rows, forgotten, generation, rules, rule_changes in plans:
            more = app.trimmed.added - app.trimmed.deleted - rows >= _ROWS or app.trimmed.size > 2 * _BYTES
            app.trimmed.remove(rows)
            app.forget(forgotten)
            app.generation, app.saved_rules = generation, rules
            app.rule_changes -= rule_changes
            self.changed.add(app)
            if not _is_backlogged(app):
                self._backlogged.discard(app)
            if not app.in_doubt:
                self.in_doubt.discard(app)
            if more or app.in_doubt or app in self.behind:
                self._untidy[app] = None
                self._hurry()
            elif app.trimmed.size or app in self._unwanted or (app.surplus_channels > 0 and app.empty):
                self._untidy[app] = None
        if not self.in_doubt:
            self._witness.vouch_again(Mark(self._index.revision, 0))


def _is_backlogged(app: AppIndex) -> bool:
    return app.trimmed.size > _MIN_BACKLOG and app.trimmed.size > app.limit
