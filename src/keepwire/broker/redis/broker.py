"""The broker of a cluster: Redis decides, and every node, this one too, hears of it from Redis."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec import json

from keepwire.broker.redis import messages
from keepwire.broker.redis.member import AWAY, Member
from keepwire.broker.redis.names import PUBLISH_SCRIPT, app_keys
from keepwire.broker.redis.replica import Replica, history_bounds, page_of, pairs
from keepwire.broker.redis.seats import Seats
from keepwire.broker.redis.wire import Argument, Failed
from keepwire.hub import idempotency
from keepwire.hub.broker import Cached, Done, Event, Join, Occupancy, Page, too_many_members
from keepwire.hub.space import Channel, Client, Space
from keepwire.logs import log
from keepwire.net.frames import payload_of
from keepwire.protocol import inbound, outbound
from keepwire.protocol.names import CACHE_PREFIXES
from keepwire.protocol.outbound import Position

T = TypeVar("T")


def entry(channel: str, user_id: str | None = None) -> str:
    """See presence.lua."""
    return f"o{channel}" if user_id is None else f"m{channel}\n{user_id}"


class RedisBroker:
    def __init__(self, member: Member, replica: Replica) -> None:
        self.member = member
        self.replica = replica
        self.seats = Seats(member)
        self.parked: dict[Client, Callable[[], None]] = {}  # Joins and sign-ins that wait for Redis.
        self.unreported: set[tuple[str, str]] = set()  # Let go meanwhile: at most all that it held.
        self.joining: Counter[tuple[Channel, str | None]] = Counter()
        self._hub = member.hub
        self._reads: dict[tuple[str, str, int, int], list[Done[Page]]] = {}

    @property
    def available(self) -> bool:
        return self.member.synced and self.member.wire.open

    def claim_seat(self, space: Space, done: Callable[[], None]) -> None:
        self.seats.claim(space, done)

    def release_seat(self, space: Space) -> None:
        self.seats.release(space)

    def seats_changed(self, space: Space) -> None:
        self.seats.changed(space)

    def publish(self, space: Space, events: Sequence[Event], key: str | None, done: Done[None]) -> None:
        member, policy, app = self.member, space.policy, space.policy.settings
        published = partial(self._published, space, events, done)
        if not self.available or member.wire.crowded:
            done(AWAY)
            return
        rows: list[Argument] = []
        needs_script = bool(key) or len(events) != 1
        for event in events:
            count, age = history_bounds(policy.rule(event.channel)) if app.channels else (0, 0)
            ttl = max(1, int(app.cache_ttl * 1000)) if event.channel.startswith(CACHE_PREFIXES) else 0
            payload = outbound.event(event.name, event.channel, event.data)
            rows += event.channel, event.name, event.sender or "", payload, count, age, ttl
            needs_script |= bool(count or ttl)
        if not needs_script:
            # As publish.lua does: an event without a number ends the channel's epoch, if it has one.
            member.wire.call(member.insist, "DEL", f"{app_keys(space.id)}head:{event.channel}")
            self._tell(
                space,
                event.channel,
                messages.Plain(event.name, event.sender or "", payload.decode()),
                published,
            )
            return
        head = "EVALSHA", PUBLISH_SCRIPT.sha, 1, app_keys(space.id), member.topic(space.id), member.era
        digest = idempotency.digest(space.id, key).hex() if key else ""
        member.wire.call(
            published, *head, digest, policy.history_size, self._hub.reactor.settings.cache_budget, *rows
        )

    def relay(self, client: Client, channel: Channel, name: str, frame: bytes, done: Done[None]) -> None:
        message = messages.Plain(name, client.socket_id, payload_of(frame).decode())
        self._tell(client.space, channel.name, message, self._then(done, lambda _: None))

    def terminate(self, space: Space, user_id: str, done: Done[None]) -> None:
        self._tell(space, "", messages.Terminate(user_id), self._then(done, lambda _: None))

    def join(self, join: Join, done: Done[None]) -> None:
        member, space = self.member, join.client.space
        if join.client.closing:
            done(None)
        elif not self.available:  # A client does not ask again after a refusal, so it waits.
            self.parked[join.client] = partial(self.join, join, done)
        else:
            channel = space.open(join.channel)
            user_id, info = join.member or (None, b"")
            channel.joining += 1
            self.joining[channel, user_id] += 1
            member.attach(space.id)
            member.subscribe(space.id, channel.name)
            first = not channel.subscribers  # Otherwise messages have kept its members up to date.
            member.run(
                partial(self._joined, join, channel, first, done),
                space.id,
                "join",
                *(channel.name, len(channel.subscribers) + channel.joining, user_id or "", info),
                *(space.policy.settings.max_presence_members, int(channel.kind.cache)),
                *(int(first and channel.kind.presence), *history_bounds(channel.rule)),
                large=channel.kind.cache or (first and channel.kind.presence),
            )

    def left(self, client: Client, channel: Channel, user_id: str | None) -> None:
        app, sockets = client.space.id, len(channel.subscribers) + channel.joining
        fallen = {entry(channel.name): sockets}
        if user_id is not None and user_id not in channel.sockets and (channel, user_id) not in self.joining:
            fallen = {entry(channel.name, user_id): 0} | fallen
        self._release(app, fallen)
        if not sockets:
            self.member.unsubscribe(app, channel.name)

    def signed_in(self, client: Client, user_id: str, done: Done[Iterable[str]]) -> None:
        def answered(online: Any) -> None:
            self.member.insist(online)
            if isinstance(online, Failed):
                self.signed_in(client, user_id, done)
            else:
                done([each.decode() for each in online])

        if client.closing:
            done(())
        elif self.available:
            self.member.attach(client.space.id)
            self.member.run(answered, client.space.id, "sign_in", user_id, *client.watchlist)
        else:
            self.parked[client] = partial(self.signed_in, client, user_id, done)

    def signed_out(self, client: Client, user_id: str) -> None:
        if user_id not in client.space.users:
            self._release(client.space.id, {f"u{user_id}": 0})

    def occupied(self, space: Space, prefix: str, done: Done[dict[str, Occupancy]]) -> None:
        found: dict[str, Occupancy] = {}

        def gather(answer: Any) -> None:
            if isinstance(answer, Failed):
                done(AWAY)
                return
            found.update({name.decode(): Occupancy(*counts) for name, *counts in answer[1]})
            if answer[0] == b"0":
                done(found)
            else:
                self._read(gather, space, "occupied", prefix, answer[0])

        self._read(gather, space, "occupied", prefix, 0)

    def occupancy(self, space: Space, channels: Sequence[str], done: Done[list[Occupancy]]) -> None:
        reply = self._then(done, lambda rows: [Occupancy(*counts) for _, *counts in rows])
        self._read(reply, space, "occupancy", *channels)

    def members(self, space: Space, channel: str, done: Done[list[inbound.Member]]) -> None:
        reply = self._then(
            done, lambda state: [inbound.Member(id.decode(), info) for id, info in pairs(state[0])]
        )
        self._read(reply, space, "look", channel, 1, 0, 0)

    def cached(self, space: Space, channel: str, done: Done[Cached | None]) -> None:
        self._read(self._then(done, partial(_cached, space, channel)), space, "cached", channel)

    def history(self, space: Space, channel: str, after: int, limit: int, done: Done[Page]) -> None:
        """After an outage many clients want the same page, and one read serves them all."""
        key = space.id, channel, after, limit
        if key in self._reads:
            self._reads[key].append(done)
            return

        def share(answer: Any) -> None:
            page = AWAY if isinstance(answer, Failed) else page_of(answer)
            for reader in self._reads.pop(key):
                reader(page)

        self._reads[key] = [done]
        self._read(share, space, "read", channel, after, limit, *history_bounds(space.policy.rule(channel)))

    def _tell(self, space: Space, channel: str, message: object, reply: Callable[[Any], None]) -> None:
        if self.available:
            told = partial(_counted_as_one, reply)
            self.member.wire.call(
                told, "PUBLISH", self.member.topic(space.id, channel), messages.encode(message)
            )
        else:
            reply(Failed(self.member.wire.cause))

    def _read(self, reply: Callable[[Any], None], space: Space, operation: str, *arguments: Argument) -> None:
        if self.available:
            self.member.run(reply, space.id, operation, *arguments)
        else:
            reply(Failed(self.member.wire.cause))

    @staticmethod
    def _then(done: Done[T], convert: Callable[[Any], T]) -> Callable[[Any], None]:
        return lambda answer: done(AWAY if isinstance(answer, Failed) else convert(answer))

    def _published(self, space: Space, events: Sequence[Event], done: Done[None], accepted: Any) -> None:
        if isinstance(accepted, Failed):
            log.occasionally("Redis did not take a publish", error=str(accepted))
            done(AWAY)
            return
        space.counters.duplicate_publishes += not accepted
        for event in events if accepted else ():
            space.count_event(event.channel, event.name, event.data)
        done(None)

    def _joined(self, join: Join, channel: Channel, first: bool, done: Done[None], answer: Any) -> None:
        client, space, hub = join.client, join.client.space, self._hub
        user_id = join.member.id if join.member else None
        self.member.insist(answer)
        channel.joining -= 1
        self.joining[channel, user_id] -= 1
        if not self.joining[channel, user_id]:
            del self.joining[channel, user_id]
        if isinstance(answer, Failed):  # Nothing to release: this name is about to be buried.
            space.close_if_empty(channel)
            self.join(join, done)
            return
        if not answer:
            self._undo(client, channel, user_id)
            done(too_many_members(space))
            return
        (members, window), info, count, last, missed = answer
        if first:
            self.replica.set_members(channel, members)
        if user_id is not None:
            hub.add_member(channel, user_id, info)  # Redis may send our own messages after this reply.
        if window:
            self.replica.follow(channel, Position(window[0].decode(), window[2]))
        if client.closing:
            self._undo(client, channel, user_id)
        else:
            recovered = None
            if resume := join.resume:
                recovered = (
                    bool(window)
                    and resume.epoch == window[0].decode()
                    and window[1] - 1 <= resume.seq <= window[2]
                )
            hub.admit(join, channel, recovered)
            if channel.kind.cache and not recovered:
                hub.serve_cache(client, channel, _cached(space, channel.name, last))
                if missed:
                    hub.hooks.emit(space.policy, {"name": "cache_miss", "channel": channel.name})
            if count >= 0:
                hub.announce(channel, outbound.subscription_count(channel.name, count))
        done(None)

    def _undo(self, client: Client, channel: Channel, user_id: str | None) -> None:
        client.space.close_if_empty(channel)
        self.left(client, channel, user_id)

    def _release(self, app: str, fallen: dict[str, int]) -> None:
        def released(answer: Any) -> None:
            self.member.insist(answer)
            if isinstance(answer, Failed):
                self.unreported.update(
                    (app, each) for each, count in fallen.items() if not count and each[0] != "u"
                )

        if self.member.stated and app in self.member.attached:
            self.member.run(released, app, "release", *(part for pair in fallen.items() for part in pair))
        else:
            released(Failed(self.member.wire.cause))


def _counted_as_one(reply: Callable[[Any], None], listeners: Any) -> None:
    """PUBLISH answers with how many nodes heard it, and none is still a success."""
    reply(listeners if isinstance(listeners, Failed) else 1)


def _cached(space: Space, channel: str, last: Any) -> Cached | None:
    if not last:
        return None
    frame = json.decode(last[0])
    return Cached(space.id, channel, frame["event"], frame["data"], last[1] / 1000)
