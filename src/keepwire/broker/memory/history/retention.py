"""Keeps the index within its bounds: count and age for a channel, size for an app, and memory for all.

Each call does a small, fixed amount, and apps take turns.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator
from itertools import islice

from keepwire.broker.memory.history.cleaner import Cleaner
from keepwire.broker.memory.history.index import AppIndex, ChannelIndex, Index
from keepwire.hub.state import Apps
from keepwire.limits.budget import Budget
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import AppPolicy

_HEAD_SECONDS = 7 * 86400  # For how long an idle channel keeps its epoch and its last number.
_CHANNELS_A_TICK = 200
_CHANNELS_A_TURN = 10
_STEPS_A_SLICE = 500
_STEPS_A_TURN = 50
_EVENTS_A_TRIM = 1000


class Retention:
    def __init__(
        self, index: Index, cleaner: Cleaner, directory: Directory, live: Apps, budget: Budget[str]
    ) -> None:
        self._apps, self._cleaner, self._directory, self._live = index.apps, cleaner, directory, live
        self._budget = budget
        self._charged: dict[AppIndex, tuple[str, int]] = {}  # To whom, and how much.
        self._squeezed: dict[
            AppIndex, int
        ] = {}  # Sizes below those of their settings, while memory is short.
        self._changed: set[AppIndex] = set(self._apps.values())
        self._rounds: deque[tuple[AppIndex, Iterator[ChannelIndex]]] = deque()
        self._visiting: set[AppIndex] = set()
        self.untrimmed: OrderedDict[AppIndex, None] = OrderedDict()

    def held_back(self) -> Collection[AppIndex]:
        """An app that writes faster than it can be trimmed waits for that, and nobody else does."""
        return self.untrimmed.keys() | self._cleaner.awaited() if self._cleaner.due else self.untrimmed

    def trim(self, policy: AppPolicy, app: AppIndex, channel: ChannelIndex) -> None:
        rule, live = policy.rule(channel.name), self._live.channel(app.id, channel.name)
        if live and live.replaying:  # They were promised everything, so give them time to read it.
            keep = 2 * rule.history + 16
        else:
            keep = channel.head + 1 - channel.first(rule.history, time.time() - rule.history_age)
        self._keep(app, channel, keep)

    def check_size(self, policy: AppPolicy, app: AppIndex) -> None:
        app.limit = min(policy.history_size, self._squeezed.get(app, policy.history_size))
        self._changed.add(app)
        if app.size > app.limit:
            self.untrimmed[app] = None

    def trim_some(self) -> None:
        steps = _STEPS_A_SLICE
        while self.untrimmed and steps > 0:
            app, _ = self.untrimmed.popitem(last=False)
            for _step in range(_STEPS_A_TURN):
                if not app.untrimmed:
                    break
                app.trim_oldest()
                steps -= 1
            else:
                self.untrimmed[app] = None
            self._cleaner.add(app)

    def tick(self) -> bool:
        """Returns whether an app had to give way for want of memory."""
        self._visit_some()
        changed, self._changed, self._cleaner.changed = self._changed | self._cleaner.changed, set(), set()
        for app in changed:
            self._charge(app)
        if self._budget.used < self._budget.limit * 3 // 4:
            self._squeezed.clear()
        return self._budget.over and self._squeeze(self._budget.largest())

    def sweep(self) -> None:
        """Notices changed settings, and begins a round of visits for each app that has finished one."""
        for app in self._apps.values():
            if policy := self._directory.by_identity.get(app.id):
                self._cleaner.follow_rules(policy, app)
            if app.channels and app not in self._visiting:
                self._visiting.add(app)
                self._rounds.append((app, _channels_of(app)))

    def release(self) -> None:
        """The index is being dropped."""
        for owner, amount in self._charged.values():
            self._budget.add(owner, -amount)

    def _charge(self, app: AppIndex) -> None:
        owner, amount = self._charged.get(app, (f"app:{app.id}", 0))
        self._budget.add(owner, -amount)
        if policy := self._directory.by_identity.get(app.id):
            owner = policy.owner
        self._charged[app] = owner, app.memory
        self._budget.add(owner, app.memory)
        if app.untrimmed:
            self.untrimmed[app] = None

    def _squeeze(self, owner: str) -> bool:
        """Takes an eighth from the owner's largest app, unless it has yet to give back the last."""
        app = max(
            (app for app, each in self._charged.items() if each[0] == owner), key=lambda app: app.memory
        )
        if app in self.untrimmed or app in self._cleaner.behind:
            return False
        app.limit = self._squeezed[app] = min(app.size, app.limit) * 7 // 8
        self.untrimmed[app] = None
        return True

    def _visit_some(self) -> None:
        visits = _CHANNELS_A_TICK
        while self._rounds and visits > 0:
            app, channels = self._rounds.popleft()
            policy, some = self._directory.by_identity.get(app.id), list(islice(channels, _CHANNELS_A_TURN))
            for channel in some:
                if app.channels.get(channel.name) is channel:
                    self._visit(policy, app, channel)
            visits -= len(some) or 1
            self._changed.add(app)
            if len(some) == _CHANNELS_A_TURN:
                self._rounds.append((app, channels))
            else:
                self._visiting.remove(app)

    def _visit(self, policy: AppPolicy | None, app: AppIndex, channel: ChannelIndex) -> None:
        if channel.written_at > (now := time.time()):
            channel.set_back(now)
        if policy is None:
            # Perhaps only the tenant store is down, so an unknown app's history ages out slowly.
            unwanted = channel.written_at < now - _HEAD_SECONDS
            if unwanted:
                self._keep(app, channel, 0)
        else:
            self.trim(policy, app, channel)
            self.check_size(policy, app)
            unwanted = not policy.rule(channel.name).history
            if not channel and not self._live.channel(app.id, channel.name):
                # Whole days, so that an app's generation changes at most once a day.
                long_idle = channel.written_at < now // 86400 * 86400 - _HEAD_SECONDS
                unwanted |= long_idle or app.surplus_channels > 0
        if unwanted and not channel:
            self._cleaner.forget(app, channel.name)

    def _keep(self, app: AppIndex, channel: ChannelIndex, count: int) -> None:
        """A long channel takes several visits. Meanwhile `Index.window` leaves out what is due to go."""
        if len(channel) > count:
            app.trim(channel, min(len(channel) - count, max(_EVENTS_A_TRIM, len(channel) // 16)))
            self._cleaner.add(app)


def _channels_of(app: AppIndex) -> Iterator[ChannelIndex]:
    """They are listed when the app's first turn comes, so not all apps' at once."""
    yield from tuple(app.channels.values())
