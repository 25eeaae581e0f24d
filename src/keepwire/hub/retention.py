"""Keeps history within its bounds: by count and age for a channel, and by size for an app."""

import time
from collections.abc import Iterator
from itertools import islice

from keepwire.hub.history_file import Cleanup
from keepwire.hub.hub import Hub
from keepwire.hub.idempotency import KEEP_SECONDS
from keepwire.hub.streams import STREAM_OVERHEAD, Shelf, Stream
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import AppPolicy

_HEAD_SECONDS = 7 * 86400  # For how long an idle channel keeps its epoch and its last number.
_STREAMS_A_SWEEP = 100
_CLEAN_SECONDS = 1.0


class Retention:
    def __init__(self, hub: Hub, directory: Directory, shelves: dict[str, Shelf]) -> None:
        self._hub = hub
        self._directory = directory
        self._shelves = shelves
        self._round: Iterator[tuple[Shelf, Stream]] = iter(())
        self._untidy: set[Shelf] = set()
        self._idle: dict[Shelf, set[str]] = {}
        self._clean_at = 0.0
        self.suspended = False  # While the next worker reads the file, nothing may leave it.

    def appended(self, policy: AppPolicy, shelf: Shelf, stream: Stream) -> None:
        if stream.head % 16 == 0:
            self._trim(policy, shelf, stream)
        if shelf.size > policy.history_size:
            shelf.trim_to_size(policy.history_size)
            self._untidy.add(shelf)

    def sweep(self) -> bool:
        """Visits the next few streams. Returns whether `plan` has something."""
        visited = 0
        for shelf, stream in islice(self._round, _STREAMS_A_SWEEP):
            visited += 1
            if shelf.streams.get(stream.channel) is stream:
                self._visit(shelf, stream)
        if not visited:
            shelves = tuple(self._shelves.values())
            self._round = ((shelf, stream) for shelf in shelves for stream in tuple(shelf.streams.values()))
        return self._due

    def notice_new_rules(self) -> None:
        for shelf in self._shelves.values():
            if (policy := self._directory.by_id.get(shelf.app)) and policy.history_rules != shelf.rules:
                self._untidy.add(shelf)

    def plan(self) -> Cleanup | None:
        if not self._due:
            return None
        self._clean_at = time.monotonic() + _CLEAN_SECONDS
        cleanup = Cleanup([], [], [], [], time.time() - KEEP_SECONDS)
        for shelf in self._untidy:
            cleanup.rows.extend(shelf.trimmed_rows)
            cleanup.heads.extend(
                (shelf.app, s.channel, s.generation, s.head, s.written_at) for s in shelf.emptied.values()
            )
            self._plan_generation(shelf, cleanup)
            shelf.trimmed_rows, shelf.emptied = [], {}
        self._untidy.clear()
        return cleanup

    def finish(self, cleanup: Cleanup, succeeded: bool) -> None:
        if succeeded:
            for app, generation, rules in cleanup.generations:
                shelf = self._shelves[app]
                shelf.generation, shelf.rules = generation, rules
                shelf.forget([channel for owner, channel in cleanup.forgotten if owner == app])
            return
        for app, channel, *_ in cleanup.heads:
            self._shelves[app].emptied[channel] = self._shelves[app].streams[channel]
            self._untidy.add(self._shelves[app])
        shelf = next(iter(self._shelves.values()))  # Any shelf can carry rows to the next attempt.
        shelf.trimmed_rows += cleanup.rows
        self._untidy.add(shelf)

    @property
    def _due(self) -> bool:
        return bool(self._untidy) and not self.suspended and time.monotonic() >= self._clean_at

    def _plan_generation(self, shelf: Shelf, cleanup: Cleanup) -> None:
        policy, idle = self._directory.by_id.get(shelf.app), self._idle.pop(shelf, set())
        if policy and _is_crowded(policy, shelf):  # New channels can come faster than the sweep.
            idle.update(name for name in shelf.emptied if not self._hub.channel(shelf.app, name))
        forgotten = [(shelf.app, name) for name in idle if name in shelf.streams and not shelf.streams[name]]
        rules = policy.history_rules if policy else shelf.rules
        if forgotten or rules != shelf.rules:
            cleanup.forgotten.extend(forgotten)
            cleanup.generations.append((shelf.app, shelf.generation + bool(forgotten or shelf.rules), rules))

    def _visit(self, shelf: Shelf, stream: Stream) -> None:
        policy = self._directory.by_id.get(shelf.app)
        if policy is None:
            # Perhaps only the tenant store is down, so an unknown app's history ages out slowly.
            unwanted = stream.written_at < time.time() - _HEAD_SECONDS
        else:
            self._trim(policy, shelf, stream)
            # Events that passed without a number must not look like no events at all.
            unwanted = not policy.rule(stream.channel).history
            if not stream and not self._hub.channel(shelf.app, stream.channel):
                # Whole days, so that an app's generation changes at most once a day.
                unwanted |= (
                    _is_crowded(policy, shelf)
                    or stream.written_at < time.time() // 86400 * 86400 - _HEAD_SECONDS
                )
        if unwanted:
            shelf.trim(stream, 0)
            self._idle.setdefault(shelf, set()).add(stream.channel)
            self._untidy.add(shelf)

    def _trim(self, policy: AppPolicy, shelf: Shelf, stream: Stream) -> None:
        rule, channel = policy.rule(stream.channel), self._hub.channel(shelf.app, stream.channel)
        if channel and channel.replaying:  # They were promised everything, so give them time to read it.
            keep = 2 * rule.history + 16
        else:
            keep = stream.head + 1 - stream.first(rule.history, time.time() - rule.history_age)
        if len(stream) > keep:
            shelf.trim(stream, keep)
            self._untidy.add(shelf)


def _is_crowded(policy: AppPolicy, shelf: Shelf) -> bool:
    return len(shelf.streams) * STREAM_OVERHEAD > policy.history_size // 2
