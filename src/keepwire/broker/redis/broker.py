"""The broker of a cluster: Redis decides, and every node, this one too, hears of it from Redis."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from keepwire.broker.redis import messages, names, replies
from keepwire.broker.redis.handover import RedisHandover
from keepwire.broker.redis.limiter import SharedWindows
from keepwire.broker.redis.members import MemberLoader
from keepwire.broker.redis.membership import Membership
from keepwire.broker.redis.names import history_bounds
from keepwire.broker.redis.publisher import Publisher
from keepwire.broker.redis.quotas import ConnectionQuotas
from keepwire.broker.redis.registration import AWAY, BEHIND, Registration, entry
from keepwire.broker.redis.replica import Replica
from keepwire.broker.redis.replies import Json
from keepwire.broker.redis.responder import Responder
from keepwire.broker.redis.resync import Resync
from keepwire.broker.redis.upkeep import Upkeep
from keepwire.broker.redis.wire import Argument, Dialer, Failed, Reply
from keepwire.hub.broker import Cached, Done, Event, Hooks, Joined, Listing, Occupancy, Page, too_many_members
from keepwire.hub.channel import Channel
from keepwire.hub.delivery import Delivery
from keepwire.hub.state import Apps, AppState
from keepwire.limits.budget import Budget
from keepwire.limits.window import SlidingWindows
from keepwire.net.scheduler import Scheduler
from keepwire.protocol.inbound import Member
from keepwire.settings.server import Settings
from keepwire.tenants.directory import Directory

T = TypeVar("T")
_SCRIPTS = names.APP_SCRIPT, names.PUBLISH_SCRIPT, names.NODES_SCRIPT, names.LIMIT_SCRIPT
_COUNTERS = (
    "redis_outages",
    "buried_nodes",
    "history_gaps",
    "hold_gaps",
    "unknown_cluster_messages",
    "unremembered_leaves",
    "dropped_cluster_events",
    "cache_evictions",
    "idempotency_evictions",
)


class RedisBroker:
    def __init__(
        self,
        settings: Settings,
        scheduler: Scheduler,
        directory: Directory,
        apps: Apps,
        delivery: Delivery,
        hooks: Hooks,
        node: str,
        figures: Callable[[AppState], Json],
        answer_console: Callable[[Json], Awaitable[Json]],
    ) -> None:
        dialer = Dialer(settings.redis or "", *_SCRIPTS)
        self._scheduler, self._counters = scheduler, scheduler.counters
        self._redis = redis = Registration(node, dialer.location.db, settings, directory, hooks, scheduler)
        self._responder = Responder(redis, answer_console)
        self._quotas = ConnectionQuotas(redis, scheduler)
        self._upkeep = Upkeep(redis, directory, apps, self._quotas, figures)
        replica = Replica(redis, apps, delivery, self._responder, self._counters)
        self._publisher, self._members = (
            Publisher(redis, settings.memory, self._counters),
            MemberLoader(redis, delivery),
        )
        resync = Resync(redis, apps, delivery, replica, self._quotas, self._members)
        self._membership = Membership(redis, dialer, scheduler, replica, resync)
        self.limiter = SharedWindows(
            lambda app_id: redis.lanes[app_id], SlidingWindows(limit=settings.memory.rates)
        )
        self.handover = RedisHandover(redis, dialer, scheduler, apps, replica, self._membership)
        self._joining: Counter[tuple[Channel, str]] = Counter()  # Members whose join awaits its reply.
        self._reads: dict[object, list[Done[Page]]] = {}

    @property
    def available(self) -> bool:
        return self._redis.available

    @property
    def idle(self) -> bool:
        return self._redis.lanes.idle and self._responder.idle

    async def open(self) -> None:
        await self._membership.open()

    async def close(self) -> None:
        await self._membership.close()

    def tick(self, now: float) -> None:
        if self.available:
            self._upkeep.tick(now)

    def sweep(self) -> None:
        self._scheduler.in_background(self.limiter.alone.expire())
        self._redis.lanes.forget_idle()

    def reserve_connection(self, app: AppState, done: Callable[[None], None]) -> None:
        self._quotas.reserve(app, done)

    def release_connection(self, app: AppState) -> None:
        self._quotas.release(app)

    def connections_changed(self, app: AppState) -> None:
        self._quotas.changed(app)

    def publish(self, app: AppState, events: Sequence[Event], key: str | None, done: Done[bool]) -> None:
        self._publisher.publish(app, events, key, done)

    def relay(
        self, app: AppState, channel: Channel, name: str, payload: bytes, sender: str, done: Done[None]
    ) -> None:
        lane, data = (
            self._redis.lanes[app.id],
            messages.encode(messages.Plain(name, sender, payload.decode())),
        )
        if not self.available:
            done(AWAY)
        elif not lane.has_room(len(data)):
            done(BEHIND)
        else:
            lane.call(_then(done, lambda _: None), "PUBLISH", self._redis.topic(app.id, channel.name), data)

    def terminate(self, app: AppState, user_id: str, done: Done[None]) -> None:
        self._ask(_then(done, lambda _: None), app, "terminate", user_id)

    def join(
        self, app: AppState, channel: Channel, member: Member | None, age: float, done: Done[Joined]
    ) -> None:
        self._redis.attach(app.id)
        self._redis.subscribe(app.id, channel.name)
        # Once anyone is here or has got past this, the channel's messages keep its members up to date.
        is_first = not channel.size and channel.joining == 1
        join = partial(self._join, app, channel, member, age, done)
        if channel.kind.presence and (is_first or channel in self._members.loading):
            self._members.load(app, channel, lambda ok: join() if ok else done(AWAY))
        else:
            join()

    def _join(
        self, app: AppState, channel: Channel, member: Member | None, age: float, done: Done[Joined]
    ) -> None:
        redis, (user_id, info), rule = self._redis, member or ("", b""), channel.rule(app.policy)
        cache = ("names" if rule.cache_by_name else "last") if channel.kind.cache else ""

        def joined(answer: Any) -> None:
            redis.drop_on_failure(answer)
            self._joining[channel, user_id] -= 1
            if not self._joining[channel, user_id]:
                del self._joining[channel, user_id]
            if isinstance(answer, Failed):  # Nothing to release: all of this name's entries will be reaped.
                done(AWAY)
            elif answer:
                done(replies.joined(answer, user_id))
            else:
                done(too_many_members(app))
                self.left(app, channel, user_id)  # Later joins have counted this one.

        self._joining[channel, user_id] += 1
        redis.run(
            joined,
            app.id,
            "join",
            *(channel.name, channel.size + channel.joining, user_id, info),
            *(app.policy.settings.max_presence_members, cache),
            *history_bounds(rule),
            *(app.policy.history_size, int(age * 1000)),
            large=channel.kind.cache,
        )

    def update_member(self, app: AppState, channel: str, member: Member, done: Done[bool]) -> None:
        self._ask(_then(done, bool), app, "update_member", channel, *member)

    def left(self, app: AppState, channel: Channel, user_id: str | None) -> None:
        counts = {entry(channel.name): (sockets := channel.size + channel.joining)}
        if user_id and user_id not in channel.sockets and (channel, user_id) not in self._joining:
            counts = {entry(channel.name, user_id): 0} | counts
        self._redis.release(app.id, counts)
        if not sockets:
            self._redis.unsubscribe(app.id, channel.name)

    def sign_in(self, app: AppState, user_id: str, watchlist: Sequence[str], done: Done[list[str]]) -> None:
        def answered(online: Any) -> None:
            self._redis.drop_on_failure(online)
            done(AWAY if isinstance(online, Failed) else [each.decode() for each in online])

        self._redis.attach(app.id)
        self._redis.run(answered, app.id, "sign_in", user_id, *watchlist)

    def signed_out(self, app: AppState, user_id: str) -> None:
        self._redis.release(app.id, {f"u{user_id}": 0})

    def occupied(self, app: AppState, prefix: str, cursor: Any, done: Done[Listing]) -> None:
        self._ask(_then(done, replies.listing), app, "occupied", prefix, cursor or 0)

    def occupancy(self, app: AppState, channels: Sequence[str], done: Done[list[Occupancy]]) -> None:
        reply = _then(done, lambda rows: [Occupancy(*counts) for _, *counts in rows])
        self._ask(reply, app, "occupancy", *channels)

    def member_ids(self, app: AppState, channel: str, done: Done[list[str]]) -> None:
        self._ask(_then(done, lambda ids: list(map(bytes.decode, ids))), app, "member_ids", channel)

    def members(self, app: AppState, channel: str, ids: Sequence[str], done: Done[list[Member]]) -> None:
        reply = _then(done, lambda infos: [Member(*each) for each in zip(ids, infos, strict=True) if each[1]])
        self._ask(reply, app, "member_infos", channel, *ids)

    def cached(self, app: AppState, channel: str, done: Done[Cached | None]) -> None:
        self._ask(_then(done, replies.cached), app, "cached", channel)

    def history(
        self, app: AppState, channel: str, after: int, limit: int, done: Done[Page], fresh: bool = False
    ) -> None:
        """After an outage many clients want the same page, and one read serves them all."""
        key = (app.id, channel, after, limit) if not fresh else object()
        if key in self._reads:
            self._reads[key].append(done)
            return

        def share(answer: Any) -> None:
            page = AWAY if isinstance(answer, Failed) else replies.page(answer, channel)
            for reader in self._reads.pop(key):
                reader(page)

        self._reads[key] = [done]
        bounds = *history_bounds(app.policy.rule(channel)), app.policy.history_size
        self._ask(share, app, "read", channel, after, limit, *bounds)

    def delete_history(self, app: AppState, channel: str, seq: int | None, done: Done[None]) -> None:
        which = ("delete_history", channel) if seq is None else ("delete_event", channel, seq)
        self._ask(_then(done, lambda _: None), app, *which)

    def figures(self, app: AppState, own: Json, done: Done[Json]) -> None:
        self._ask(_then(done, partial(replies.cluster_figures, self._redis.name, own)), app, "figures")

    def history_size(self, app_id: str) -> int:
        return 0  # It is in Redis, and `figures` asks.

    def counters(self) -> dict[str, int]:
        evictions = {"limiter_evictions": self.limiter.alone.evicted}
        return {name: self._counters[name] for name in _COUNTERS} | evictions

    def budgets(self) -> dict[str, Budget[str]]:
        return {"redis": self._redis.budget, "rates": self.limiter.alone.budget}

    def _ask(self, reply: Reply, app: AppState, operation: str, *arguments: Argument) -> None:
        if self.available:
            self._redis.run(reply, app.id, operation, *arguments)
        else:
            reply(Failed(self._redis.wire.cause))


def _then(done: Done[T], convert: Callable[[Any], T]) -> Reply:
    return lambda answer: done(AWAY if isinstance(answer, Failed) else convert(answer))
