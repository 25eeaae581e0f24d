"""Joins the cluster, stays in it, reaps its dead nodes, and comes back after any trouble, for ever."""

import asyncio
import secrets
from collections.abc import Coroutine
from contextlib import suppress
from time import monotonic

from keepwire.broker.redis import names, timings
from keepwire.broker.redis.names import NODES
from keepwire.broker.redis.registration import LEASE_MS, Registration
from keepwire.broker.redis.replica import Replica
from keepwire.broker.redis.resync import Resync
from keepwire.broker.redis.wire import Dialer, Failed, Wire
from keepwire.logs import log
from keepwire.net.scheduler import Scheduler

_POLL_SECONDS = 0.05


class Membership:
    def __init__(
        self, redis: Registration, dialer: Dialer, scheduler: Scheduler, replica: Replica, resync: Resync
    ) -> None:
        self._redis, self._dialer, self._scheduler = redis, dialer, scheduler
        self._replica, self._resync = replica, resync
        self.data: tuple[str, bytes] | None = (
            None  # The era of the data that we last agreed with, and its start.
        )
        self.restoring = False  # Redis has lost data, and the other nodes may not have put theirs back yet.
        self.held: dict[str, int] = {}  # The names whose clients it has from the holder, and since when.
        self._others: set[str] = set()  # The other nodes, when we last heard.
        self._running: asyncio.Task[None] | None = None
        self._chores: set[asyncio.Task[None]] = set()
        self._tried = asyncio.Event()

    async def open(self) -> None:
        """A node that cannot reach Redis starts all the same, and is not ready."""
        self.start()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._tried.wait(), 5)

    def start(self) -> None:
        self._running = asyncio.create_task(self._run())

    async def close(self) -> None:
        if self._running:
            self._running.cancel()
            with suppress(Failed, TimeoutError):
                await asyncio.wait_for(self._leave(), 0.5)
        self._redis.wire.drop("the node has stopped")

    def adopt(self, wire: Wire) -> None:
        redis = self._redis
        redis.use(wire)
        wire.on_message = self._replica.on_message
        wire.call(redis.drop_on_failure, "SUBSCRIBE", redis.own_topic)

    async def _run(self) -> None:
        redis = self._redis
        while True:
            try:
                if not redis.available:
                    await self._enter()
                await self._stay()
            except Failed as error:
                redis.wire.drop(str(error))
                log.occasionally("Redis is away; publishes get 503 until it is back", cause=str(error))
            except Exception:  # noqa: BLE001 - a node must never give up on its cluster
                log.exception("cannot stay in the cluster")
                redis.wire.drop("an internal error")
            self._scheduler.counters["redis_outages"] += redis.synced
            redis.registered = redis.synced = False
            self._tried.set()
            for chore in self._chores:
                chore.cancel()
            await asyncio.sleep(timings.REDIAL)
            while not redis.lanes.idle:  # A failure that is handled late would drop the next wire.
                await asyncio.sleep(_POLL_SECONDS)

    async def _leave(self) -> None:
        """Another node reaps its name, and so takes on the webhooks that are not yet due."""
        await self._redis.wire.ask(*self._redis.nodes_command("leave"))
        for app_id in tuple(self._redis.attached):
            await self._remove_entries(app_id, self._redis.name)

    async def _enter(self) -> None:
        redis = self._redis
        self.adopt(wire := await self._dialer.dial())
        server = (await wire.ask("INFO", "server")).partition(b"run_id:")[2][:16]
        redis.name = f"{redis.node}/{secrets.token_hex(4)}"
        held_at = min(self.held.values(), default=0)
        entering = redis.nodes_command("enter", LEASE_MS, server, held_at, *self.held)
        era, born, earlier_names, others_served = await wire.ask(*entering)
        redis.era = era.decode()
        self.restoring = self.data not in (None, (redis.era, born))
        await self._resync.subscribe()
        await redis.lanes.settle()  # Before any renewal: see `_wait_for_others`.
        renewing = self._start(self._renew_while_entering())
        await self._resync.register(restoring=self.restoring)
        for name in earlier_names:
            # Data from an old copy lists members who left long ago. Their removal is due no webhook.
            await self._reap(name.decode(), quietly=self.restoring)
        ended = tuple(redis.unreported)
        if self.restoring:
            for app_id, entry in (*redis.leaves, *ended):
                redis.attach(app_id)
                redis.run(redis.drop_on_failure, app_id, "forgotten", entry)
        else:
            await self._resync.refresh()
            if self.held or not earlier_names:  # Otherwise reaping those has just sent the counts.
                await self._resync.recount(restoring=bool(self.held))
        await self._resync.fill_history()
        if self.held and (others_served or self.restoring):
            await self._resync.make_up_for_hold(held_at)
        await self._wait_for_others()
        await redis.lanes.settle()
        renewing.cancel()
        redis.unreported.difference_update(ended)
        if self.restoring:
            self._start(self._finish_restoring(born))
        else:
            self.data = redis.era, born
        redis.synced, self.held = True, {}
        log.info("joined the cluster", node=redis.name)
        self._tried.set()

    async def _wait_for_others(self) -> None:
        """What we published now would not reach nodes that are still reconnecting.

        A node subscribes before it renews its lease, so a lease that moves shows that its node can hear us.
        """
        awaited, until = set(self._others), monotonic() + timings.SETTLE
        first: dict[bytes, float] = {}
        while awaited and monotonic() < until:
            leases = await self._redis.wire.ask("ZRANGE", f"{NODES}leases", 0, -1, "WITHSCORES")
            awaited -= {names.node_of(name) for name, end in leases if first.setdefault(name, end) != end}
            await asyncio.sleep(_POLL_SECONDS)

    async def _finish_restoring(self, born: bytes) -> None:
        await asyncio.sleep(timings.SETTLE)
        await self._resync.refresh()
        await self._resync.recount(restoring=True)
        await self._redis.lanes.settle()
        self.data, self.restoring = (self._redis.era, born), False

    async def _renew_while_entering(self) -> None:
        while True:
            await asyncio.sleep(timings.RENEW)
            await self._renew(reaping=False)

    def _renew(self, *, reaping: bool) -> "asyncio.Future[list[list[bytes]]]":
        return self._redis.wire.ask(*self._redis.renewal(reaping=reaping))

    async def _stay(self) -> None:
        wire, since = self._redis.wire, monotonic()
        while True:
            asked_at = monotonic()
            settled = asked_at - since > timings.SETTLE and self._scheduler.running
            expired, half_reaped, living = await self._renew(reaping=settled)
            self._others = set(map(names.node_of, living)) - {self._redis.node}
            for name in expired:
                log.warning("reaping a node whose lease has run out", node=name.decode())
                self._scheduler.counters["buried_nodes"] += 1
            for name in (*expired, *half_reaped):
                self._start(self._reap(name.decode()))
            if monotonic() - asked_at > 2 * timings.RENEW:  # If Redis stalled, nobody could renew.
                since = monotonic()
            await asyncio.wait([lost := asyncio.create_task(wire.lost.wait())], timeout=timings.RENEW)
            lost.cancel()

    async def _reap(self, name: str, *, quietly: bool = False) -> None:
        redis, apps = self._redis, f"{NODES}apps:{name}"
        for app in await redis.wire.ask("SMEMBERS", apps):
            # If we die before the app's leave webhooks are due, whoever reaps us then takes them on.
            redis.attach(app.decode())
            await self._remove_entries(app.decode(), name, quietly=quietly)
            await redis.wire.ask("SREM", apps, app)
        await redis.wire.ask(*redis.nodes_command("reaped", name))

    async def _remove_entries(self, app_id: str, name: str, *, quietly: bool = False) -> None:
        while await self._redis.ask(app_id, "reap", name, int(quietly), int(name in self.held)):
            pass

    def _start(self, work: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        def ended(chore: "asyncio.Task[None]") -> None:
            self._chores.discard(chore)
            if not chore.cancelled() and (error := chore.exception()):
                wire.drop(str(error))

        wire, chore = self._redis.wire, asyncio.create_task(work)
        self._chores.add(chore)
        chore.add_done_callback(ended)
        return chore
