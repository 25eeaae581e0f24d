"""Joins the cluster, stays in it, buries its dead, and comes back after any trouble, for ever."""

import asyncio
import secrets
from collections.abc import Coroutine, Iterator
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any

from keepwire.cluster import names
from keepwire.cluster.broker import RedisBroker, entry
from keepwire.cluster.names import NODES
from keepwire.cluster.replica import history_bounds, page_of
from keepwire.cluster.wire import Argument, Dialer, Failed, Wire
from keepwire.hub.space import Channel, Space
from keepwire.logs import log

LEASE_MS = 8000
_RETRY_SECONDS = 0.25
_RENEW_SECONDS = 0.5
# After an outage every node needs a moment to come back. Until then, none is taken for dead or absent.
_SETTLE_SECONDS = 3.0
_ENTRIES_A_CALL = 500


class Membership:
    def __init__(self, broker: RedisBroker, dialer: Dialer, post: str) -> None:
        self._broker = broker
        self._member = broker.member
        self._hub = broker.member.hub
        self._dialer = dialer
        self._post = post  # The machine and the worker's number: what all of this node's names start with.
        self._born = b""
        self._chores: set[asyncio.Task[None]] = set()
        self.tried = asyncio.Event()

    @property
    def identity(self) -> tuple[str, str, bytes]:
        return self._member.name, self._member.era, self._born

    def assume(self, identity: tuple[str, str, bytes]) -> None:
        self._member.name, self._member.era, self._born = identity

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
            await asyncio.sleep(_RETRY_SECONDS)
            self._resume_parked(only_closed=True)

    async def leave(self) -> None:
        await self._member.wire.ask(*self._member.nodes_command("leave"))
        await self._bury(self._member.name)

    async def _enter(self) -> None:
        member, broker = self._member, self._broker
        self.adopt(wire := await self._dialer.dial())
        era = (await wire.ask("INFO", "server")).partition(b"run_id:")[2][:16].decode()
        member.name = f"{self._post}/{secrets.token_hex(4)}"
        born, earlier = await wire.ask(*member.nodes_command("enter", LEASE_MS))
        data_lost = bool(member.era) and (era, born) != (member.era, self._born)
        member.era = era
        # From here to `stated` nothing else runs, so that every later change follows what is stated.
        channels = [
            (space, channel) for space in self._hub.spaces.values() for channel in space.channels.values()
        ]
        broker.replica.filling = {channel for _, channel in channels if channel.position}
        for space in self._hub.spaces.values():
            self._state(space, data_lost)
        for app, gone in broker.unreported if data_lost else ():
            member.run(member.insist, app, "forgotten", gone)
        broker.unreported.clear()
        member.stated = True
        renewing = self._start(self._renew_while_entering())
        for name in earlier:
            await self._bury(name.decode())
        self._refresh_members(channels, removing=not data_lost)
        await asyncio.gather(*(self._fill(*each) for each in channels if each[1].position))
        await wire.ask("PING")
        renewing.cancel()
        self._born, member.synced = born, True
        if data_lost:
            self._start(self._refresh_members_later(channels))
        log.info("joined the cluster", node=member.name)
        self.tried.set()
        self._resume_parked(only_closed=False)

    def _state(self, space: Space, restoring: bool) -> None:
        member, held = self._member, _held(space)
        member.attach(space.id)
        self._broker.seats.changed(space)
        for name in space.channels:
            member.subscribe(space.id, name)
        while some := list(islice(held, _ENTRIES_A_CALL)):
            member.run(
                member.insist, space.id, "attach", int(restoring), *(part for each in some for part in each)
            )

    async def _renew_while_entering(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            await self._member.wire.ask(*self._member.nodes_command("renew", LEASE_MS, 0))

    async def _stay(self) -> None:
        member, wire, since = self._member, self._member.wire, monotonic()
        if self._dialer.location.master:
            self._start(self._follow_sentinels())
        while True:
            asked_at = monotonic()
            settled = asked_at - since > _SETTLE_SECONDS and self._hub.reactor.running
            for name in await wire.ask(*member.nodes_command("renew", LEASE_MS, int(settled))):
                log.warning("burying a node whose lease has run out", node=name.decode())
                self._hub.reactor.counters["buried_nodes"] += 1
                self._start(self._bury(name.decode()))
            if monotonic() - asked_at > 2 * _RENEW_SECONDS:  # If Redis stalled, nobody could renew.
                since = monotonic()
            await asyncio.wait([lost := asyncio.create_task(wire.lost.wait())], timeout=_RENEW_SECONDS)
            lost.cancel()

    async def _follow_sentinels(self) -> None:
        """A master that was cut off does not know that it has been replaced."""
        while True:
            await asyncio.sleep(1)
            try:
                if await self._dialer.master() != self._member.wire.address:
                    self._member.wire.drop("the sentinels have chosen another master")
            except Failed as error:
                log.occasionally("cannot ask the sentinels", cause=str(error))

    async def _bury(self, name: str) -> None:
        member = self._member
        for app in await member.wire.ask("SMEMBERS", f"{NODES}apps:{name}"):
            while await member.ask(app.decode(), "bury", name):
                pass
        await member.wire.ask(*member.nodes_command("buried", name))

    def _refresh_members(self, channels: list[tuple[Space, Channel]], *, removing: bool) -> None:
        def apply(channel: Channel, state: Any) -> None:  # At once, before any later message.
            self._member.insist(state)
            if not isinstance(state, Failed):
                self._broker.replica.set_members(channel, state[0], removing=removing)

        for space, channel in channels:
            if channel.kind.presence:
                self._member.run(partial(apply, channel), space.id, "look", channel.name, 1, 0, 0)

    async def _refresh_members_later(self, channels: list[tuple[Space, Channel]]) -> None:
        await asyncio.sleep(_SETTLE_SECONDS)
        self._refresh_members(channels, removing=True)

    async def _fill(self, space: Space, channel: Channel) -> None:
        member, replica = self._member, self._broker.replica

        def apply(answer: Any) -> None:  # At once, before any later message.
            member.insist(answer)
            if not isinstance(answer, Failed):
                replica.fill(space, channel, page_of(answer))

        while channel in replica.filling and channel.position:
            after = channel.position.seq
            member.run(
                apply, space.id, "read", channel.name, after, _ENTRIES_A_CALL, *history_bounds(channel.rule)
            )
            await member.wire.ask("PING")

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


def _held(space: Space) -> Iterator[tuple[Argument, ...]]:
    for name, channel in space.channels.items():
        yield entry(name), len(channel.subscribers), ""
        for user_id in channel.sockets:
            yield entry(name, user_id), 1, bytes(channel.members.get(user_id) or b"null")
    for user_id in space.users:
        yield f"u{user_id}", 1, ""
