"""The broker of a cluster: Redis decides, and every node, this one too, hears of it from Redis."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from keepwire.broker import idempotency
from keepwire.broker.redis import messages, names, replies
from keepwire.broker.redis.handover import RedisHandover
from keepwire.broker.redis.limiter import SharedWindows
from keepwire.broker.redis.membership import Membership
from keepwire.broker.redis.names import PUBLISH_SCRIPT, app_keys, history_bounds
from keepwire.broker.redis.quotas import ConnectionQuotas
from keepwire.broker.redis.registration import AWAY, Registration, entry
from keepwire.broker.redis.replica import Replica
from keepwire.broker.redis.replies import Json
from keepwire.broker.redis.responder import Responder
from keepwire.broker.redis.resync import Resync
from keepwire.broker.redis.upkeep import Upkeep
from keepwire.broker.redis.wire import Argument, Dialer, Failed, Reply
from keepwire.hub.broker import Cached, Done, Event, Hooks, Joined, Occupancy, Page, too_many_members
from keepwire.hub.channel import Channel
from keepwire.hub.delivery import Delivery
from keepwire.hub.state import Apps, AppState
from keepwire.logs import log
from keepwire.net.scheduler import Scheduler
from keepwire.protocol import outbound
from keepwire.protocol.inbound import Member
from keepwire.protocol.names import CACHE_PREFIXES
from keepwire.settings.server import Settings
from keepwire.tenants.directory import Directory

T = TypeVar("T")
_SCRIPTS = names.APP_SCRIPT, names.PUBLISH_SCRIPT, names.NODES_SCRIPT, names.LIMIT_SCRIPT
_COUNTERS = "redis_outages", "buried_nodes", "history_gaps", "unknown_cluster_messages", "unremembered_leaves"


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
        self._cache_budget, self._counters = settings.cache_budget, scheduler.counters
        self._redis = redis = Registration(
            node, dialer.location.db, settings, directory, hooks, self._counters
        )
        self._responder = Responder(redis, answer_console)
        self._quotas = ConnectionQuotas(redis, scheduler)
        self._upkeep = Upkeep(redis, directory, apps, self._quotas, figures)
        replica = Replica(redis, apps, delivery, self._responder, self._counters)
        resync = Resync(redis, apps, delivery, replica, self._quotas)
        self._membership = Membership(redis, dialer, scheduler, replica, resync)
        self.limiter = SharedWindows(lambda: redis.wire)
        self.handover = RedisHandover(redis, dialer, scheduler, apps, replica, self._membership)
        self._joining: Counter[tuple[Channel, str]] = Counter()  # Members whose join awaits its reply.
        self._reads: dict[tuple[str, str, int, int], list[Done[Page]]] = {}

    @property
    def available(self) -> bool:
        return self._redis.available

    @property
    def idle(self) -> bool:
        return self._redis.wire.idle and self._responder.idle

    async def open(self) -> None:
        await self._membership.open()

    async def close(self) -> None:
        await self._membership.close()

    def tick(self, now: float) -> None:
        if self.available:
            self._upkeep.tick(now)

    def sweep(self) -> None:
        self.limiter.alone.free_idle_keys()

    def reserve_connection(self, app: AppState, done: Callable[[None], None]) -> None:
        self._quotas.reserve(app, done)

    def release_connection(self, app: AppState) -> None:
        self._quotas.release(app)

    def connections_changed(self, app: AppState) -> None:
        self._quotas.changed(app)

    def publish(self, app: AppState, events: Sequence[Event], key: str | None, done: Done[bool]) -> None:
        redis, policy = self._redis, app.policy
        if not self.available or redis.wire.crowded:
            done(AWAY)
            return
        rows: list[Argument] = []
        needs_script = bool(key) or len(events) != 1
        for event in events:
            count, age = history_bounds(policy.rule(event.channel)) if policy.rules else (0, 0)
            ttl = (
                max(1, int(policy.settings.cache_ttl * 1000))
                if event.channel.startswith(CACHE_PREFIXES)
                else 0
            )
            payload = outbound.event(event.name, event.channel, event.data)
            rows += event.channel, event.name, event.sender or "", payload, count, age, ttl
            needs_script |= bool(count or ttl)
        if needs_script:
            head = "EVALSHA", PUBLISH_SCRIPT.sha, 1, app_keys(app.id), redis.topic(app.id), redis.era
            digest = idempotency.digest(app.id, key).hex() if key else ""
            reply = partial(_published, done, False)
            redis.wire.call(reply, *head, digest, policy.history_size, self._cache_budget, *rows)
        else:
            # As publish.lua does: an event without a number ends the channel's epoch, if it has one.
            redis.wire.call(redis.drop_on_failure, "DEL", f"{app_keys(app.id)}head:{event.channel}")
            message = messages.Plain(event.name, event.sender or "", payload.decode())
            self._tell(partial(_published, done, True), app, event.channel, message)

    def relay(
        self, app: AppState, channel: Channel, name: str, payload: bytes, sender: str, done: Done[None]
    ) -> None:
        self._tell(
            _then(done, lambda _: None), app, channel.name, messages.Plain(name, sender, payload.decode())
        )

    def terminate(self, app: AppState, user_id: str, done: Done[None]) -> None:
        self._tell(_then(done, lambda _: None), app, "", messages.Terminate(user_id))

    def join(self, app: AppState, channel: Channel, member: Member | None, done: Done[Joined]) -> None:
        redis, kind, (user_id, info) = self._redis, channel.kind, member or ("", b"")
        # With a subscriber here, the channel's messages have kept its members up to date.
        wants_members = kind.presence and not channel.size

        def joined(answer: Any) -> None:
            redis.drop_on_failure(answer)
            self._joining[channel, user_id] -= 1
            if not self._joining[channel, user_id]:
                del self._joining[channel, user_id]
            if isinstance(answer, Failed):  # Nothing to release: all of this name's entries will be reaped.
                done(AWAY)
            elif answer:
                done(replies.joined(answer, user_id, wants_members))
            else:
                done(too_many_members(app))
                self.left(app, channel, user_id)  # Later joins have counted this one.

        self._joining[channel, user_id] += 1
        redis.attach(app.id)
        redis.subscribe(app.id, channel.name)
        redis.run(
            joined,
            app.id,
            "join",
            *(channel.name, channel.size + channel.joining, user_id, info),
            *(app.policy.settings.max_presence_members, int(kind.cache), int(wants_members)),
            *history_bounds(channel.rule(app.policy)),
            large=kind.cache or wants_members,
        )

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

    def occupied(self, app: AppState, prefix: str, done: Done[dict[str, Occupancy]]) -> None:
        found: dict[str, Occupancy] = {}

        def gather(answer: Any) -> None:
            if isinstance(answer, Failed):
                done(AWAY)
                return
            found.update({name.decode(): Occupancy(*counts) for name, *counts in answer[1]})
            if answer[0] == b"0":
                done(found)
            else:
                self._read(gather, app, "occupied", prefix, answer[0])

        self._read(gather, app, "occupied", prefix, 0)

    def occupancy(self, app: AppState, channels: Sequence[str], done: Done[list[Occupancy]]) -> None:
        reply = _then(done, lambda rows: [Occupancy(*counts) for _, *counts in rows])
        self._read(reply, app, "occupancy", *channels)

    def members(self, app: AppState, channel: str, done: Done[list[Member]]) -> None:
        reply = _then(done, lambda state: [Member(*each) for each in replies.members(state[0]).items()])
        self._read(reply, app, "look", channel, 1, 0, 0)

    def cached(self, app: AppState, channel: str, done: Done[Cached | None]) -> None:
        self._read(_then(done, replies.cached), app, "cached", channel)

    def history(self, app: AppState, channel: str, after: int, limit: int, done: Done[Page]) -> None:
        """After an outage many clients want the same page, and one read serves them all."""
        key = app.id, channel, after, limit
        if key in self._reads:
            self._reads[key].append(done)
            return

        def share(answer: Any) -> None:
            page = AWAY if isinstance(answer, Failed) else replies.page(answer)
            for reader in self._reads.pop(key):
                reader(page)

        self._reads[key] = [done]
        self._read(share, app, "read", channel, after, limit, *history_bounds(app.policy.rule(channel)))

    def figures(self, app: AppState, own: Json, done: Done[Json]) -> None:
        self._read(_then(done, partial(replies.cluster_figures, self._redis.name, own)), app, "figures")

    def history_size(self, app_id: str) -> int:
        return 0  # It is in Redis, and `figures` asks.

    def counters(self) -> dict[str, int]:
        return {name: self._counters[name] for name in _COUNTERS}

    def _tell(self, reply: Reply, app: AppState, channel: str, message: object) -> None:
        if self.available:
            self._redis.wire.call(
                reply, "PUBLISH", self._redis.topic(app.id, channel), messages.encode(message)
            )
        else:
            reply(Failed(self._redis.wire.cause))

    def _read(self, reply: Reply, app: AppState, operation: str, *arguments: Argument) -> None:
        if self.available:
            self._redis.run(reply, app.id, operation, *arguments)
        else:
            reply(Failed(self._redis.wire.cause))


def _then(done: Done[T], convert: Callable[[Any], T]) -> Reply:
    return lambda answer: done(AWAY if isinstance(answer, Failed) else convert(answer))


def _published(done: Done[bool], is_plain: bool, answer: Any) -> None:
    """The script answers whether the key was new. A plain PUBLISH answers how many nodes heard it."""
    if isinstance(answer, Failed):
        log.occasionally("Redis did not take a publish", error=str(answer))
        done(AWAY)
    else:
        done(is_plain or bool(answer))
