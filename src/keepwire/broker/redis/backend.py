"""The life of a `RedisBroker`: upkeep, and how its place in Redis's messages passes through an upgrade.

The new worker has a wire of its own, subscribed to the same topics. Once the old one has frozen it
publishes a marker. Both see it at the same point: the old worker handles what comes before it, the new
one what comes after, and since the node keeps its name, nobody else notices.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from math import inf
from time import monotonic
from typing import Any

from msgspec import DecodeError, Struct, json

from keepwire.broker.redis import messages, names, timings
from keepwire.broker.redis.broker import RedisBroker
from keepwire.broker.redis.inquirer import distinct_figures
from keepwire.broker.redis.limiter import SharedWindows
from keepwire.broker.redis.member import Member
from keepwire.broker.redis.membership import Membership
from keepwire.broker.redis.messages import Marker, Question
from keepwire.broker.redis.replica import Replica, pairs
from keepwire.broker.redis.wire import Dialer, Failed, ignore
from keepwire.hub.broker import Done
from keepwire.hub.cluster_record import ClusterRecord
from keepwire.hub.hub import Hub
from keepwire.hub.space import Space
from keepwire.system.errors import UpgradeError
from keepwire.tenants.directory import Directory

Json = dict[str, Any]
_SCRIPTS = names.APP_SCRIPT, names.PUBLISH_SCRIPT, names.NODES_SCRIPT, names.LIMIT_SCRIPT
_REPORTS_A_TICK = 100
_MAX_QUESTIONS = 32
_COUNTERS = "redis_outages", "buried_nodes", "history_gaps", "unknown_cluster_messages", "unremembered_leaves"


class Clustered(RedisBroker):
    def __init__(
        self,
        hub: Hub,
        directory: Directory,
        post: str,
        figures: Callable[[Space], Json],
        answer: Callable[[Json], Awaitable[Json]],
    ) -> None:
        self._dialer = Dialer(hub.reactor.settings.redis or "", *_SCRIPTS)
        member = Member(hub, directory, self._dialer.location.db)
        super().__init__(member, Replica(member, self._on_own_topic))
        self.limiter = SharedWindows(lambda: member.wire)
        self._answer_console = answer
        self._own_topic = names.topic(member.db, names.NODES, post)
        self._membership = Membership(self, self._dialer, post)
        self._figures = figures
        self._running: asyncio.Task[None] | None = None
        self._questions: set[asyncio.Task[None]] = set()
        self._round: Iterator[Space] = iter(())
        self._reported: dict[Space, tuple[str, Json]] = {}
        self._attempt = ""
        self._past_marker: list[tuple[bytes, bytes]] | None = None

    @property
    def idle(self) -> bool:
        return self.member.wire.idle and not self._questions and not self.parked

    @property
    def joins_under_way(self) -> int:
        return len(self.joining)

    async def open(self) -> None:
        """A node that cannot reach Redis starts all the same, and is not ready."""
        self._running = asyncio.create_task(self._membership.run())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._membership.tried.wait(), 5)

    async def close(self) -> None:
        if self._running:
            self._running.cancel()
        with suppress(Failed, TimeoutError):
            await asyncio.wait_for(self._membership.leave(), 0.5)

    def tick(self, now: float) -> None:
        member = self.member
        if not self.available or member.hub.deferring:
            return
        for app in list(islice((app for app, due in member.due.items() if due <= now), _REPORTS_A_TICK)):
            del member.due[app]
            if policy := member.directory.by_id.get(app):
                member.due[app] = now + timings.SWEEP
                member.attach(app)
                member.run(partial(self._swept, app), app, "sweep", policy.history_size)
                if space := member.hub.spaces.get(app):
                    self.seats.changed(space)  # For news of the others' seats, and of a new account.
            else:
                member.leaves.reported(app, inf)
        some = list(islice(self._round, _REPORTS_A_TICK))
        if len(some) < _REPORTS_A_TICK:
            self._round = iter(tuple(member.hub.spaces.values()))
        for space in some:
            self._report(space)

    def sweep(self) -> None:
        self.limiter.alone.free_idle_keys()
        if len(self._reported) > len(self.member.hub.spaces):
            self._reported.clear()

    def figures(self, space: Space, own: Json, done: Done[Json]) -> None:
        def total(answer: Any) -> Json:
            for node, figures in pairs(answer[0]):
                if node.decode() != self.member.name:
                    _add(own, json.decode(figures))
            distinct = distinct_figures(answer[1])
            return own | distinct | {"occupancy": own["occupancy"] | distinct["occupancy"]}

        self._read(self._then(done, total), space, "figures")

    def history_size(self, app: str) -> int:
        return 0  # It is in Redis, and `figures` asks.

    def counters(self) -> dict[str, int]:
        return {name: self.member.hub.reactor.counters[name] for name in _COUNTERS}

    def begin_handover(self) -> None:
        if not self.available:
            raise UpgradeError("Redis is away")
        if self._membership.restoring:
            raise UpgradeError("Redis has only just come back; try again in a few seconds")
        self._attempt = f"{self.member.name} {secrets.token_hex(4)}"

    async def freeze(self) -> None:
        wire = self.member.wire
        if not (self.available and self._attempt.startswith(self.member.name)):
            raise UpgradeError("Redis went away during the upgrade")
        wire.call(self.member.insist, "PUBLISH", self._own_topic, messages.encode(Marker(self._attempt)))
        try:
            await wire.ask("PING")
        except Failed as error:
            raise UpgradeError(f"Redis went away during the upgrade: {error}") from None

    def capture(self, sent: Mapping[Hashable, Struct]) -> Iterator[tuple[Hashable, Struct]]:
        member = self.member
        attached, due, leaves = sorted(member.attached), dict(member.due), member.leaves.capture()
        yield "cluster", ClusterRecord(self._membership.identity, self._attempt, attached, due, leaves)

    def cancel_handover(self) -> None:
        if not self._attempt.startswith(self.member.name):  # A new wire has made up for those messages.
            self._past_marker = None
        self._attempt = ""
        self._release_messages()

    async def prepare(self) -> None:
        try:
            self._membership.adopt(await self._dialer.dial())
        except Failed as error:
            raise UpgradeError(f"Redis: {error}") from None
        self.member.wire.on_message = self._wait_for_marker

    def restore(self, record: ClusterRecord) -> None:
        self._membership.assume(record.identity)
        self._attempt = record.attempt
        self.member.attached, self.member.due = set(record.attached), record.due
        self.member.leaves.restore(record.leaves)

    async def catch_up(self, opened: Iterable[tuple[str, str]], *, final: bool) -> None:
        """The old worker joins no channel once it is about to freeze, so the last batch adds no topic."""
        member = self.member
        if not member.wire.open:
            raise UpgradeError(f"Redis: {member.wire.cause}")
        if final:
            return
        for app in member.hub.spaces:
            member.subscribe(app)
        for app, name in opened:
            member.subscribe(app, name)
        await member.wire.ask("PING")

    def take_over(self) -> None:
        member = self.member
        member.stated = member.synced = True
        for app in member.attached:  # A burial attaches apps that have had no client here.
            member.subscribe(app)
        self._running = asyncio.create_task(self._membership.run())
        member.hub.reactor.soon(self._release_messages)
        member.hub.reactor.loop.call_later(1, self._unsubscribe_unused)

    def _swept(self, app: str, until: Any) -> None:
        self.member.insist(until)
        if not isinstance(until, Failed):
            self.member.leaves.reported(app, until)

    def _unsubscribe_unused(self) -> None:
        for app, name in tuple(self.member.topics.values()):
            if name and not self.member.hub.channel(app, name):
                self.member.unsubscribe(app, name)

    def _wait_for_marker(self, topic: bytes, data: bytes) -> None:
        if topic.decode() == self._own_topic:
            with suppress(DecodeError, UnicodeDecodeError):
                if isinstance(message := messages.decode(data), Marker):
                    self._on_own_topic(message)

    def _on_own_topic(self, message: Question | Marker) -> None:
        if isinstance(message, Question):
            if len(self._questions) < _MAX_QUESTIONS:
                self._questions.add(task := asyncio.create_task(self._answer(message)))
                task.add_done_callback(self._questions.discard)
        elif message.attempt == self._attempt:
            held = self._past_marker = []
            self.member.wire.on_message = lambda topic, data: held.append((topic, data))
            if self._running and self.member.hub.reactor.running:  # The new worker, which is already serving.
                self._release_messages()

    def _release_messages(self) -> None:
        if self._past_marker is not None:
            held, self._past_marker, self._attempt = self._past_marker, None, ""
            self.member.wire.on_message = self.replica.on_message
            for message in held:
                self.replica.on_message(*message)

    async def _answer(self, question: Question) -> None:
        answer = json.encode([question.id, await self._answer_console(question.request)])
        self.member.wire.call(ignore, "PUBLISH", question.reply_to, answer)

    def _report(self, space: Space) -> None:
        member, report = self.member, (self.member.name, self._figures(space))
        if report != self._reported.get(space):
            self._reported[space] = report
            member.attach(space.id)
            member.due.setdefault(space.id, monotonic() + timings.SWEEP)
            member.run(member.insist, space.id, "report", json.encode(report[1]))


def _add(total: Json, other: Json) -> None:
    for name, value in other.items():
        if isinstance(value, dict):
            _add(total.setdefault(name, {}), value)
        elif isinstance(value, int):
            total[name] = total.get(name, 0) + value
