"""Numbers events, and commits them in groups.

Numbers are given out as a group is formed and shown to nobody until it is committed, so a failed commit
leaves no trace.
"""

import time
from collections import deque
from functools import partial
from typing import Any

from msgspec import Struct

from keepwire.broker.idempotency import Keys
from keepwire.broker.memory.history import file
from keepwire.broker.memory.history.file import UNAVAILABLE, Job
from keepwire.broker.memory.history.index import Index
from keepwire.broker.memory.history.retention import Retention
from keepwire.broker.memory.history.tail import Tail
from keepwire.hub.broker import Done, Event, Stored
from keepwire.protocol import outbound
from keepwire.protocol.outbound import Position
from keepwire.tenants.policy import AppPolicy, Refusal

_QUEUE_SIZE = 64 * 1024 * 1024
_BEHIND = Refusal("history_behind", "the disk is not keeping up with history", 503, 1)


class Numbered(Struct, gc=False):
    event: Event
    position: Position
    payload: bytes


class _Append(Struct):
    policy: AppPolicy
    events: list[Event]
    key: bytes | None
    done: Done[list[Numbered]]
    size: int


class Writer:
    def __init__(self, index: Index, tail: Tail, keys: Keys, retention: Retention) -> None:
        self._index, self._tail, self._keys, self._retention = index, tail, keys, retention
        self.waiting: deque[_Append] = deque()
        self._waiting_size = 0

    def append(
        self, policy: AppPolicy, events: list[Event], key: bytes | None, done: Done[list[Numbered]]
    ) -> None:
        if self._waiting_size > _QUEUE_SIZE:
            done(_BEHIND)
            return
        size = sum([len(event.data) for event in events])
        self._waiting_size += size
        self.waiting.append(_Append(policy, events, key, done, size))

    def next_job(self) -> Job:
        index, now, row = self._index, time.time(), self._index.last_row
        group: list[tuple[_Append, list[Numbered]]] = []
        values: list[Any] = []
        heads: dict[tuple[str, str], int] = {}
        keys: set[bytes] = set()
        while self.waiting and row - index.last_row + len(self.waiting[0].events) <= file.MAX_ROWS:
            append = self.waiting.popleft()
            numbered: list[Numbered] = []
            group.append((append, numbered))
            self._waiting_size -= append.size
            app, key = index.app(append.policy.identity), append.key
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
                position = Position(f"{index.epoch}{generation}", seq)
                payload = outbound.event(event.name, name, event.data, *position)
                numbered.append(Numbered(event, position, payload))
                row += 1
                values += row, app.id, name, generation, seq, now, len(payload)
                values += key, event.sender, event.name, event.data
                key = None
        return Job(partial(file.append, values), partial(self._committed, group, now))

    def _committed(
        self, group: list[tuple[_Append, list[Numbered]]], at: float, succeeded: bool, _: None
    ) -> None:
        index = self._index
        for append, numbered in group:
            if not succeeded:
                append.done(UNAVAILABLE)
                continue
            app = index.app(append.policy.identity)
            for each in numbered:
                index.last_row += 1
                channel = app.channel(each.event.channel, app.generation)
                app.append(channel, index.last_row, each.position.seq, at, len(each.payload))
                self._tail.put(index.last_row, Stored(each.position.seq, at, each.event.sender, each.payload))
                self._retention.appended(append.policy, app, channel)
            if append.key and numbered:
                self._keys.add(append.key, at, append.policy.owner)
            append.done(numbered)
