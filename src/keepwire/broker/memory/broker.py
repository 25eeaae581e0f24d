"""The broker of a node on its own: the hub's tables are the truth, and only history makes anyone wait."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from keepwire.broker import idempotency
from keepwire.broker.memory.cache import Cache
from keepwire.broker.memory.counts import CountThrottle
from keepwire.broker.memory.handover import MemoryHandover
from keepwire.broker.memory.history.history import History
from keepwire.broker.records import CacheEntry
from keepwire.hub.broker import (
    CACHED_SIZE,
    Cached,
    Done,
    Event,
    Hooks,
    Joined,
    Listing,
    Occupancy,
    Page,
    too_many_members,
)
from keepwire.hub.channel import Channel
from keepwire.hub.delivery import Delivery
from keepwire.hub.members import NOBODY
from keepwire.hub.state import Apps, AppState
from keepwire.limits.budget import Budget
from keepwire.limits.window import SlidingWindows
from keepwire.net.scheduler import Scheduler
from keepwire.protocol import outbound
from keepwire.protocol.inbound import Member
from keepwire.protocol.names import CACHE_PREFIXES
from keepwire.settings.server import Settings
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import Refusal

_CHANNELS_A_PAGE = 400
_EVENTS_A_STEP = 32


class MemoryBroker:
    available = True

    def __init__(
        self,
        settings: Settings,
        scheduler: Scheduler,
        directory: Directory,
        apps: Apps,
        delivery: Delivery,
        hooks: Hooks,
        history_path: Path,
    ) -> None:
        self._scheduler, self._apps, self._delivery, self._hooks = scheduler, apps, delivery, hooks
        self._directory, memory = directory, settings.memory
        self.keys = idempotency.Keys(memory.keys)
        self.store = History(history_path, scheduler, directory, apps, self.keys, memory)
        self.limiter = SlidingWindows(limit=memory.rates)
        self.cache = Cache(memory.cache)
        self.counts = CountThrottle()
        self.handover = MemoryHandover(
            self.store, self.keys, self.limiter, self.cache, self.counts, directory, apps, delivery
        )

    @property
    def idle(self) -> bool:
        return not self.store.busy

    async def open(self) -> None:
        self.store.open()

    async def close(self) -> None:
        await self.store.close()

    def tick(self, now: float) -> None:
        for app_id, name in self.counts.due(now):
            if app := self._apps.get(app_id):
                self._send_count(app, name)
        self.store.tick()

    def sweep(self) -> None:
        expiry = chain(self.limiter.expire(), self.cache.expire(self._cache_ttl), self.keys.expire())
        self._scheduler.in_background(expiry)
        self.store.sweep()

    def reserve_connection(self, app: AppState, done: Callable[[None], None]) -> None:
        done(None)

    def release_connection(self, app: AppState) -> None:
        """The app's own count is all there is."""

    connections_changed = release_connection

    def publish(self, app: AppState, events: Sequence[Event], key: str | None, done: Done[bool]) -> None:
        policy = app.policy
        digest = idempotency.digest(app.id, key) if key else None
        if policy.rules and (kept := [event for event in events if policy.rule(event.channel).history]):
            self.store.append(policy, kept, digest, partial(self._committed, app, events, done))
        elif digest and digest in self.keys:
            done(False)
        else:
            if digest:
                self.keys.add(digest, time.time(), policy.owner)
            if len(events) <= _EVENTS_A_STEP:
                self._deliver(app, events)
                done(True)
            else:
                self._scheduler.in_steps(app.share, self._deliver_in_steps(app, events, done))

    def relay(
        self, app: AppState, channel: Channel, name: str, payload: bytes, sender: str, done: Done[None]
    ) -> None:
        self._delivery.event(app, channel, name, payload, sender)
        done(None)

    def join(
        self, app: AppState, channel: Channel, member: Member | None, age: float, done: Done[Joined]
    ) -> None:
        policy, settings, facts = app.policy, app.policy.settings, Joined(member)
        newcomer = member.id if member and member.id not in channel.members else None
        if newcomer and len(channel.members) >= settings.max_presence_members:
            done(too_many_members(app))
            return
        if settings.webhooks:
            if not channel.size:
                self._hooks.presence(policy, channel.name, None, True)
            if newcomer:
                self._hooks.presence(policy, channel.name, newcomer, True)
        if channel.rule(policy).history:
            facts.window = self.store.recoverable(policy, channel.name)
            if age and facts.window:
                facts.youngest = self.store.index.window(policy, channel.name, age).first
        if channel.kind.cache:
            self._add_cached(facts, app, channel)
        if self._count_is_due(app, channel, channel.size + 1):
            facts.count = channel.size + 1
            self._report_count(app, channel.name, facts.count)
        done(facts)

    def update_member(self, app: AppState, channel: str, member: Member, done: Done[bool]) -> None:
        if found := app.channels.get(channel):
            self._delivery.update_member(app, found, *member)
        done(found is not None and member.id in found.members)

    def left(self, app: AppState, channel: Channel, user_id: str | None) -> None:
        hooked = app.policy.settings.webhooks
        if user_id is not None and user_id not in channel.sockets:
            self._delivery.remove_member(app, channel, user_id)
            if hooked:
                self._hooks.presence(app.policy, channel.name, user_id, False)
        if hooked and not channel.size:
            self._hooks.presence(app.policy, channel.name, None, False)
        if self._count_is_due(app, channel, channel.size):
            self._send_count(app, channel.name)

    def sign_in(self, app: AppState, user_id: str, watchlist: Sequence[str], done: Done[list[str]]) -> None:
        if len(app.users.links[user_id]) == 1:
            self._delivery.user_status(app, user_id, True)
        done([watched for watched in watchlist if watched in app.users.links])

    def signed_out(self, app: AppState, user_id: str) -> None:
        self._delivery.user_status(app, user_id, False)

    def terminate(self, app: AppState, user_id: str, done: Done[None]) -> None:
        self._delivery.terminate(app, user_id)
        done(None)

    def occupied(self, app: AppState, prefix: str, cursor: Any, done: Done[Listing]) -> None:
        names, at = cursor or (tuple(app.channels), 0)
        end = at + _CHANNELS_A_PAGE
        page = [name for name in names[at:end] if name.startswith(prefix) and name in app.channels]
        found = {name: _occupancy(app.channels[name]) for name in page}
        done(Listing(found, (names, end) if end < len(names) else None))

    def occupancy(self, app: AppState, channels: Sequence[str], done: Done[list[Occupancy]]) -> None:
        done([_occupancy(app.channels.get(name)) for name in channels])

    def member_ids(self, app: AppState, channel: str, done: Done[list[str]]) -> None:
        done(list(app.channels[channel].members) if channel in app.channels else [])

    def members(self, app: AppState, channel: str, ids: Sequence[str], done: Done[list[Member]]) -> None:
        members = app.channels[channel].members if channel in app.channels else NOBODY
        done([Member(user_id, members.info(user_id)) for user_id in ids if user_id in members])

    def cached(self, app: AppState, channel: str, done: Done[Cached | None]) -> None:
        done(self._cached(app, channel))

    def history(
        self, app: AppState, channel: str, after: int, limit: int, done: Done[Page], fresh: bool = False
    ) -> None:
        self.store.read(app.policy, channel, after, limit, done)

    def delete_history(self, app: AppState, channel: str, seq: int | None, done: Done[None]) -> None:
        self.cache.forget(app.id, channel, seq)
        self.store.erase(app.policy, channel, seq, done)

    def figures(self, app: AppState, own: dict[str, Any], done: Done[dict[str, Any]]) -> None:
        done(own)

    def history_size(self, app_id: str) -> int:
        return self.store.size(app_id)

    def counters(self) -> dict[str, int]:
        return self.handover.counters()

    def budgets(self) -> dict[str, Budget[str]]:
        return {
            "cache": self.cache.budget,
            "keys": self.keys.budget,
            "rates": self.limiter.budget,
            "history_queue": self.store.queue_budget,
            "history_tail": self.store.tail_budget,
            "history_index": self.store.index_budget,
        }

    def _deliver_in_steps(self, app: AppState, events: Sequence[Event], done: Done[bool]) -> Iterator[None]:
        for start in range(0, len(events), _EVENTS_A_STEP):
            if start:
                yield
            self._deliver(app, events[start : start + _EVENTS_A_STEP])
        done(True)

    def _committed(
        self, app: AppState, events: Sequence[Event], done: Done[bool], payloads: list[bytes] | Refusal
    ) -> None:
        if isinstance(payloads, Refusal):
            done(payloads)
            return
        if payloads:
            self._deliver(app, events, payloads)
        done(bool(payloads))

    def _deliver(self, app: AppState, events: Sequence[Event], stored: Sequence[bytes] = ()) -> None:
        """`stored` has the payloads of those events that history has given a position."""
        channels, delivery, may_have_had_history = app.channels, self._delivery, self.store.knows(app.id)
        payloads = iter(stored)
        for event in events:
            name, position = event.channel, event.position
            channel = channels.get(name)
            if name.startswith(CACHE_PREFIXES):
                self._keep_in_cache(app, event)
            if position:
                payload = next(payloads)
                if channel:
                    delivery.numbered(app, channel, payload, position, event.sender)
                continue
            if may_have_had_history:
                self.store.skip(app.policy, name)
            if channel:
                payload = outbound.event(event.name, name, event.data)
                delivery.event(app, channel, event.name, payload, event.sender)

    def _keep_in_cache(self, app: AppState, event: Event) -> None:
        policy, channel = app.policy, event.channel
        expires, seq = time.time() + policy.settings.cache_ttl, event.position.seq if event.position else 0
        for key in (
            (channel, f"{channel}\n{event.name}") if policy.rule(channel).cache_by_name else (channel,)
        ):
            self.cache.put(CacheEntry(app.id, key, event.name, event.data, expires, seq), policy.owner)

    def _add_cached(self, facts: Joined, app: AppState, channel: Channel) -> None:
        facts.report_miss = bool(app.policy.settings.webhooks)
        if channel.rule(app.policy).cache_by_name and (entries := self.cache.by_name(app.id, channel.name)):
            sizes = accumulate(len(each.data) for each in reversed(entries))
            fitting = entries[-max(1, sum(size <= CACHED_SIZE for size in sizes)) :]
            facts.cached = [Cached(each.name, each.data, each.expires) for each in fitting]
            facts.more_cached = len(fitting) < len(entries)
        elif last := self._cached(app, channel.name):
            facts.cached = (last,)

    def _cache_ttl(self, app_id: str) -> float:
        policy = self._directory.by_identity.get(app_id)
        return policy.settings.cache_ttl if policy else math.inf

    def _cached(self, app: AppState, channel: str) -> Cached | None:
        entry = self.cache.get(app.id, channel)
        return Cached(entry.name, entry.data, entry.expires) if entry else None

    def _count_is_due(self, app: AppState, channel: Channel, count: int) -> bool:
        counting = app.policy.settings.subscription_count and not channel.kind.presence
        return counting and self.counts.changed(app.id, channel.name, count)

    def _send_count(self, app: AppState, name: str) -> None:
        if channel := app.channels.get(name):
            self._delivery.subscription_count(app, channel, channel.size)
        self._report_count(app, name, channel.size if channel else 0)

    def _report_count(self, app: AppState, name: str, count: int) -> None:
        if app.policy.settings.webhooks:
            event = {"name": "subscription_count", "channel": name, "subscription_count": count}
            self._hooks.emit(app.policy, event)


def _occupancy(channel: Channel | None) -> Occupancy:
    return Occupancy(channel.size, len(channel.members)) if channel else Occupancy()
