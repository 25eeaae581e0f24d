"""Keeps history within its bounds: by count and age for a channel, and by size for an app."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import islice

from keepwire.broker.idempotency import KEEP_SECONDS
from keepwire.broker.memory.history import file
from keepwire.broker.memory.history.file import Cleanup, Job
from keepwire.broker.memory.history.index import CHANNEL_OVERHEAD, AppIndex, ChannelIndex, Index
from keepwire.hub.state import Apps
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import AppPolicy

_HEAD_SECONDS = 7 * 86400  # For how long an idle channel keeps its epoch and its last number.
_CHANNELS_A_SWEEP = 100
_CLEAN_SECONDS = 1.0


class Retention:
    """Trims the index at once, and the file about once a second."""

    def __init__(self, index: Index, directory: Directory, live: Apps) -> None:
        self._apps = index.apps
        self._directory = directory
        self._live = live
        self._round: Iterator[tuple[AppIndex, ChannelIndex]] = iter(())
        self._untidy: set[AppIndex] = set()  # Their part of the file needs cleaning.
        self._idle: dict[AppIndex, set[str]] = {}  # Channels to forget.
        self._clean_at = 0.0
        self.suspended = False  # While the next worker reads the file, nothing may leave it.

    @property
    def due(self) -> bool:
        return bool(self._untidy) and not self.suspended and time.monotonic() >= self._clean_at

    def appended(self, policy: AppPolicy, app: AppIndex, channel: ChannelIndex) -> None:
        if channel.head % 16 == 0:
            self._trim(policy, app, channel)
        if app.size > policy.history_size:
            app.trim_to_size(policy.history_size)
            self._untidy.add(app)

    def visit_some(self) -> None:
        visited = 0
        for app, channel in islice(self._round, _CHANNELS_A_SWEEP):
            visited += 1
            if app.channels.get(channel.name) is channel:
                self._visit(app, channel)
        if not visited:
            apps = tuple(self._apps.values())
            self._round = ((app, channel) for app in apps for channel in tuple(app.channels.values()))

    def notice_new_rules(self) -> None:
        for app in self._apps.values():
            if (policy := self._directory.by_identity.get(app.id)) and policy.history_rules != app.rules:
                self._untidy.add(app)

    def next_job(self) -> Job:
        self._clean_at = time.monotonic() + _CLEAN_SECONDS
        cleanup = Cleanup([], [], [], [], time.time() - KEEP_SECONDS)
        for app in self._untidy:
            cleanup.rows.extend(app.trimmed_rows)
            cleanup.heads.extend(
                (app.id, c.name, c.generation, c.head, c.written_at) for c in app.emptied.values()
            )
            self._plan_generation(app, cleanup)
            app.trimmed_rows, app.emptied = [], {}
        self._untidy.clear()
        return Job(partial(file.clean, cleanup), partial(self._cleaned, cleanup))

    def _cleaned(self, cleanup: Cleanup, succeeded: bool, _: None) -> None:
        if succeeded:
            for app_id, generation, rules in cleanup.generations:
                app = self._apps[app_id]
                app.generation, app.rules = generation, rules
                app.forget([name for owner, name in cleanup.forgotten if owner == app_id])
            return
        for app_id, name, *_rest in cleanup.heads:
            self._apps[app_id].emptied[name] = self._apps[app_id].channels[name]
            self._untidy.add(self._apps[app_id])
        app = next(iter(self._apps.values()))  # Any app can carry the rows to the next attempt.
        app.trimmed_rows += cleanup.rows
        self._untidy.add(app)

    def _plan_generation(self, app: AppIndex, cleanup: Cleanup) -> None:
        policy, idle = self._directory.by_identity.get(app.id), self._idle.pop(app, set())
        if policy and _is_crowded(policy, app):  # New channels can come faster than the sweep.
            idle.update(name for name in app.emptied if not self._live.channel(app.id, name))
        forgotten = [(app.id, name) for name in idle if name in app.channels and not app.channels[name]]
        rules = policy.history_rules if policy else app.rules
        if forgotten or rules != app.rules:
            cleanup.forgotten.extend(forgotten)
            cleanup.generations.append((app.id, app.generation + bool(forgotten or app.rules), rules))

    def _visit(self, app: AppIndex, channel: ChannelIndex) -> None:
        policy = self._directory.by_identity.get(app.id)
        if policy is None:
            # Perhaps only the tenant store is down, so an unknown app's history ages out slowly.
            unwanted = channel.written_at < time.time() - _HEAD_SECONDS
        else:
            self._trim(policy, app, channel)
            # With history off, events pass without a number, so the channel must not keep its epoch.
            unwanted = not policy.rule(channel.name).history
            if not channel and not self._live.channel(app.id, channel.name):
                # Whole days, so that an app's generation changes at most once a day.
                long_idle = channel.written_at < time.time() // 86400 * 86400 - _HEAD_SECONDS
                unwanted |= long_idle or _is_crowded(policy, app)
        if unwanted:
            app.trim(channel, 0)
            self._idle.setdefault(app, set()).add(channel.name)
            self._untidy.add(app)

    def _trim(self, policy: AppPolicy, app: AppIndex, channel: ChannelIndex) -> None:
        rule, live = policy.rule(channel.name), self._live.channel(app.id, channel.name)
        if live and live.replaying:  # They were promised everything, so give them time to read it.
            keep = 2 * rule.history + 16
        else:
            keep = channel.head + 1 - channel.first(rule.history, time.time() - rule.history_age)
        if len(channel) > keep:
            app.trim(channel, keep)
            self._untidy.add(app)


def _is_crowded(policy: AppPolicy, app: AppIndex) -> bool:
    return len(app.channels) * CHANNEL_OVERHEAD > policy.history_size // 2
