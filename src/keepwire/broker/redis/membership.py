"""Joins the cluster, stays in it, buries its dead, and comes back after any trouble, for ever."""

import asyncio
import secrets
from collections.abc import Coroutine
from functools import partial
from time import monotonic

from keepwire.broker.redis import names, timings
from keepwire.broker.redis.broker import RedisBroker
from keepwire.broker.redis.member import LEASE_MS
from keepwire.broker.redis.names import NODES
from keepwire.broker.redis.resync import Resync
from keepwire.broker.redis.wire import Dialer, Failed, Wire
from keepwire.logs import log

_LOOK_SECONDS = 0.05


class Membership:
    def __init__(self, broker: RedisBroker, dialer: Dialer, post: str) -> None:
        self._broker = broker
        self._member = broker.member
        self._hub = broker.member.hub
        self._dialer = dialer
        self._post = post  # The machine and the worker's number: what all of this node's names start with.
        self._resync = Resync(broker)
        self._data: tuple[str, bytes] | None = None  # The era and mark of the data that we last agreed with.
        self.restoring = False  # Redis has lost data, and the other nodes may not have put theirs back yet.
        self._others: set[str] = set()  # Their posts, when we last heard.
        self._chores: set[asyncio.Task[None]] = set()
        self.tried = asyncio.Event()

    @property
    def identity(self) -> tuple[str, str, bytes]:
        return self._member.name, *(self._data or ("", b""))

    def assume(self, identity: tuple[str, str, bytes]) -> None:
        self._member.name, self._member.era, self._data = identity[0], identity[1], identity[1:]

    def adopt(self, wire: Wire) -> None:
        member, reactor = self._member, self._hub.reactor
        member.wire, member.topics, member.attached = wire, {}, set()
        wire.on_message = self._broker.replica.on_message

        def wait_for_fanout() -> None:  # What we cannot send yet is better left in Redis.
            if reactor.fanout.jobs and reactor.lag:
                wire.set_reading(False)
                reactor.soon(partial(wire.set_reading, True))

        wire.after_input = wait_for_fanout
        wire.call(member.insist, "SUBSCRIBE", names.topic(member.db, NODES, self._post))

    async def run(self) -> None:
        member = self._member
        while True:
            try:
                if not self._broker.available:
                    await self._enter()
                await self._stay()
            except Failed as error:
                member.wire.drop(str(error))
                log.occasionally("Redis is away; publishes get 503 until it is back", cause=str(error))
            except Exception:  # noqa: BLE001 - a node must never give up on its cluster
                log.exception("cannot stay in the cluster")
                member.wire.drop("an internal error")
            self._hub.reactor.counters["redis_outages"] += member.synced
            member.stated = member.synced = False
            self.tried.set()
            for chore in self._chores:
                chore.cancel()
            await asyncio.sleep(timings.REDIAL)
            self._resume_parked(only_closed=True)

    async def leave(self) -> None:
        """Another node finishes the burial, and so learns of the webhooks that are still to come."""
        await self._member.wire.ask(*self._member.nodes_command("leave"))
        for app in tuple(self._member.attached):
            await self._take_back(app, self._member.name)

    async def _enter(self) -> None:
        member, unreported = self._member, self._broker.unreported
        self.adopt(wire := await self._dialer.dial())
        server = (await wire.ask("INFO", "server")).partition(b"run_id:")[2][:16]
        member.name = f"{self._post}/{secrets.token_hex(4)}"
        era, born, earlier = await wire.ask(*member.nodes_command("enter", LEASE_MS, server))
        member.era = era.decode()
        self.restoring = self._data not in (None, (member.era, born))
        self._resync.state(restoring=self.restoring)
        renewing = self._start(self._renew_while_entering())
        for name in earlier:  # An old copy of the data holds people who left long ago, which is no news.
            await self._bury(name.decode(), quietly=self.restoring)
        gone = tuple(unreported)
        if self.restoring:
            for app, entry in (*member.leaves, *gone):
                member.attach(app)
                member.run(member.insist, app, "forgotten", entry)
        else:
            self._resync.refresh()
            if not earlier:  # Otherwise its burial has just sent the counts.
                self._resync.recount(restoring=False)
        await self._resync.fill_history()
        await self._wait_for_others()
        await wire.ask("PING")
        renewing.cancel()
        unreported.difference_update(gone)
        if self.restoring:
            self._start(self._finish_restoring(born))
        else:
            self._data = member.era, born
        member.synced = True
        log.info("joined the cluster", node=member.name)
        self.tried.set()
        self._resume_parked(only_closed=False)

    async def _wait_for_others(self) -> None:
        """What we published now would not reach those still on their way back. One that renews, listens."""
        awaited, until = set(self._others), monotonic() + timings.SETTLE
        first: dict[bytes, float] = {}
        while awaited and monotonic() < until:
            leases = await self._member.wire.ask("ZRANGE", f"{NODES}leases", 0, -1, "WITHSCORES")
            awaited -= {names.post_of(name) for name, end in leases if first.setdefault(name, end) != end}
            await asyncio.sleep(_LOOK_SECONDS)

    async def _finish_restoring(self, born: bytes) -> None:
        await asyncio.sleep(timings.SETTLE)
        self._resync.refresh()
        self._resync.recount(restoring=True)
        await self._member.wire.ask("PING")
        self._data, self.restoring = (self._member.era, born), False

    async def _renew_while_entering(self) -> None:
        while True:
            await asyncio.sleep(timings.RENEW)
            await self._renew(burying=False)

    def _renew(self, *, burying: bool) -> "asyncio.Future[list[list[bytes]]]":
        return self._member.wire.ask(*self._member.renewal(burying=burying), urgent=True)

    async def _stay(self) -> None:
        wire, since = self._member.wire, monotonic()
        while True:
            asked_at = monotonic()
            settled = asked_at - since > timings.SETTLE and self._hub.reactor.running
            expired, unfinished, living = await self._renew(burying=settled)
            self._others = set(map(names.post_of, living)) - {self._post}
            for name in expired:
                log.warning("burying a node whose lease has run out", node=name.decode())
                self._hub.reactor.counters["buried_nodes"] += 1
            for name in (*expired, *unfinished):
                self._start(self._bury(name.decode()))
            if monotonic() - asked_at > 2 * timings.RENEW:  # If Redis stalled, nobody could renew.
                since = monotonic()
            await asyncio.wait([lost := asyncio.create_task(wire.lost.wait())], timeout=timings.RENEW)
            lost.cancel()

    async def _bury(self, name: str, *, quietly: bool = False) -> None:
        member, apps = self._member, f"{NODES}apps:{name}"
        for app in await member.wire.ask("SMEMBERS", apps):
            member.attach(app.decode())  # If we die before its webhooks are due, our burial passes them on.
            await self._take_back(app.decode(), name, quietly=quietly)
            await member.wire.ask("SREM", apps, app)
        await member.wire.ask(*member.nodes_command("buried", name))

    async def _take_back(self, app: str, name: str, *, quietly: bool = False) -> None:
        while await self._member.ask(app, "bury", name, int(quietly)):
            pass

    def _resume_parked(self, *, only_closed: bool) -> None:
        parked = self._broker.parked
        for client in [each for each in parked if each.closing or not only_closed]:
            parked.pop(client)()

    def _start(self, work: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        def ended(chore: "asyncio.Task[None]") -> None:
            self._chores.discard(chore)
            if not chore.cancelled() and (error := chore.exception()):
                wire.drop(str(error))

        wire, chore = self._member.wire, asyncio.create_task(work)
        self._chores.add(chore)
        chore.add_done_callback(ended)
        return chore
