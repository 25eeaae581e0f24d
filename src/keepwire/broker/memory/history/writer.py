"""Numbers events, and commits them in small groups, in which owners take turns.

Numbers are given out as a group is formed and shown to nobody until it is committed, so a failed commit
leaves no trace.
"""

import sqlite3
import time
from functools import partial
from operator import attrgetter
from typing import Any

from msgspec import Struct

from keepwire.broker.idempotency import Keys
from keepwire.broker.memory.history import file
from keepwire.broker.memory.history.checkpoints import Checkpoints
from keepwire.broker.memory.history.file import UNAVAILABLE, Job
from keepwire.broker.memory.history.index import AppIndex, Index
from keepwire.broker.memory.history.retention import Retention
from keepwire.broker.memory.history.tail import Tail
from keepwire.broker.memory.history.turns import Turns
from keepwire.broker.memory.history.witness import Mark, Witness
from keepwire.hub.broker import Done, Event, Stored
from keepwire.limits.budget import Budget
from keepwire.protocol import outbound
from keepwire.protocol.outbound import Position
from keepwire.tenants.policy import AppPolicy, Refusal

GROUP_SIZE = 256 * 1024
_EVENT_COST = 1024  # As many bytes take as long as an event does.
_ROW_SIZE = 256  # In SQLite's log, beyond its data, with its deletion.
_TRIM_EVERY = 16  # Events of a channel.
_BEHIND = Refusal("history_behind", "the disk is not keeping up with this app's history", 503, 1)
_size = attrgetter("size")


class _Append(Struct):
    policy: AppPolicy
    owner: str  # The policy's may change while it waits.
    app: AppIndex
    events: list[Event]
    key: bytes | None
    done: Done[list[bytes]]
    size: int


_Group = list[tuple[_Append, list[bytes]]]  # Each with its events' payloads, unless it is a duplicate.


class Writer:
    def __init__(
        self,
        index: Index,
        tail: Tail,
        keys: Keys,
        retention: Retention,
        witness: Witness,
        checkpoints: Checkpoints,
        budget: Budget[str],
    ) -> None:
        self._index, self._tail, self._keys, self._retention = index, tail, keys, retention
        self._witness, self._checkpoints, self._budget = witness, checkpoints, budget
        self.waiting: Turns[_Append] = Turns()

    def append(
        self,
        policy: AppPolicy,
        app: AppIndex,
        events: list[Event],
        key: bytes | None,
        done: Done[list[bytes]],
    ) -> None:
        owner, size = policy.owner, sum([len(event.data) + _EVENT_COST for event in events])
        if self._budget.admits(owner, size):
            self._budget.add(owner, size)
            self.waiting.add(owner, _Append(policy, owner, app, events, key, done, size))
        else:
            done(_BEHIND)

    def next_job(self) -> Job | None:
        if not self.waiting or not (appends := self._take()):
            return None
        index, now, row = self._index, time.time(), self._index.last_row
        group: _Group = []
        sizes: dict[str, int] = {}
        values: list[Any] = []
        heads: dict[tuple[str, str], int] = {}
        keys: set[bytes] = set()
        for append in appends:
            payloads: list[bytes] = []
            group.append((append, payloads))
            sizes[append.owner] = sizes.get(append.owner, 0) + append.size
            app, key = append.app, append.key
            if key and (key in keys or key in self._keys):
                continue
            if key:
                keys.add(key)
            for event in append.events:
                name, channel = event.channel, app.channels.get(event.channel)
                generation, head = (
                    (app.generation, 0) if channel is None else (channel.generation, channel.head)
                )
                seq = heads[app.id, name] = heads.get((app.id, name), head) + 1
                epoch = f"{index.epoch}{generation}"
                event.position = Position(epoch, seq)
                payloads.append(payload := outbound.event(event.name, name, event.data, epoch, seq))
                row += 1
                values += row, app.id, name, generation, seq, now, len(payload)
                values += key, event.sender, event.name, event.data
                key = None
        commit = partial(self._commit, values, Mark(index.revision, row))
        return Job(commit, partial(self._committed, group, sizes, now))

    def _take(self) -> list[_Append]:
        apps, owners = self._retention.held_back(), self._checkpoints.waiting
        if apps or owners:
            return self.waiting.take(
                GROUP_SIZE, lambda each: None if each.app in apps or each.owner in owners else each.size
            )
        return self.waiting.take(GROUP_SIZE, _size)

    def _commit(self, values: list[Any], mark: Mark, db: sqlite3.Connection) -> None:
        if values:
            file.append(values, db)
            self._witness.note(mark)

    def _committed(self, group: _Group, sizes: dict[str, int], at: float, succeeded: bool, _: None) -> None:
        for owner, size in sizes.items():
            self._budget.add(owner, -size)
        if succeeded:
            written = self._record(group, at)
            self._checkpoints.note_commit(written)
        for append, payloads in group:
            append.done(payloads if succeeded else UNAVAILABLE)

    def _record(self, group: _Group, at: float) -> dict[str, int]:
        """Returns about how many bytes each owner has written."""
        index, retention, written = self._index, self._retention, dict[str, int]()
        stored: dict[AppIndex, tuple[AppPolicy, dict[int, Stored]]] = {}
        for append, payloads in group:
            app = append.app
            size = append.size - (_EVENT_COST - _ROW_SIZE) * len(append.events)
            written[append.owner] = written.get(append.owner, 0) + size
            policy, newest = stored.get(app) or stored.setdefault(app, (append.policy, {}))
            for event, payload in zip(append.events, payloads, strict=False):
                assert event.position
                row = index.last_row = index.last_row + 1
                channel, seq = app.channel(event.channel, app.generation), event.position.seq
                app.append(channel, row, seq, at, len(payload))
                newest[row] = Stored(seq, at, event.sender, payload)
                if seq % _TRIM_EVERY == 0:
                    retention.trim(policy, app, channel)
            if append.key and payloads:
                self._keys.add(append.key, at, append.policy.owner)
        for app, (policy, newest) in stored.items():
            retention.check_size(policy, app)
            if newest:
                self._tail.put(policy.owner, newest)
        return written
