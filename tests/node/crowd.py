"""Traffic of every awkward kind, which must not notice what a test does to the server meanwhile."""

import asyncio
import json
import uuid
from contextlib import ExitStack, asynccontextmanager

from tests.support.client import Client, RawSocket, frame
from tests.support.server import APP
from tests.support.waiting import eventually

BACKLOG = 40
# For a server that has a crowd: the slow reader stalls throughout, and half of the events are committed.
CONFIG = {"write_timeout": 100, "apps": [APP.config(channels=[{"match": "kept-*", "history": 10}])]}


@asynccontextmanager
async def crowd(server, idle=0):
    """Runs during the block, then checks that nothing was lost, repeated, reordered or closed."""
    with ExitStack() as sockets:
        people = _Crowd(server, sockets)
        await people.gather(idle)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(people.publish())
            tasks.create_task(people.come_and_go())
            await eventually(lambda: people.published and people.visits)
            yield
            published, visits = people.published, people.visits
            await eventually(lambda: people.published > published + 1 and people.visits > visits + 1)
            people.done = True
        await people.check()


class _Crowd:
    def __init__(self, server, sockets):
        self.server, self.api, self._sockets = server, server.api(), sockets
        self.name = uuid.uuid4().hex[:8]
        self.tickers, self.room = [f"ticker-{self.name}", f"kept-{self.name}"], f"presence-{self.name}"
        self.published = self.visits = 0
        self.done = False

    def _keep(self, client):
        self._sockets.callback(client.abort)
        return client

    async def _join(self, kind, channel, user_id=None, **options):
        client = self._keep(await kind.connect(self.server.address, self.server.app, **options))
        await client.subscribe(channel, user_id)
        return client

    async def gather(self, idle):
        self.back_end = self._keep(await RawSocket.open(self.server.address))
        self.listeners = [await self._join(Client, ticker) for ticker in self.tickers]
        self.watcher = await self._join(Client, self.room, "watcher")
        self.idlers = [await self._join(RawSocket, f"idle-{self.name}") for _ in range(idle)]

        self.slow = await self._join(RawSocket, f"slow-{self.name}", receive_buffer=4096)
        events = [self.api.publish_wire(f"slow-{self.name}", data=str(n).ljust(9999)) for n in range(BACKLOG)]
        await self.back_end.pipeline(events)

        self.halfway = self._keep(await RawSocket.connect(self.server.address, self.server.app))
        self.half_frame = frame(json.dumps({"event": "pusher:subscribe", "data": {"channel": self.name}}))
        await self.halfway.write(self.half_frame[:20])

    async def publish(self):
        while not self.done:
            event = {"name": "e", "channels": self.tickers, "data": str(self.published)}
            request = self.api.wire("POST", "events", event)
            await self.back_end.write(request[:-9])
            await asyncio.sleep(0.005)  # The pace, spent with a request half sent.
            await self.back_end.write(request[-9:])
            assert (await self.back_end.response()).status == 200
            self.published += 1

    async def come_and_go(self):
        while not self.done:
            visitor = await self._join(RawSocket, self.room, f"visitor-{self.visits}")
            await asyncio.sleep(0.02)  # The length of a visit.
            visitor.abort()
            self.visits += 1

    async def check(self):
        await self.api.publish([*self.tickers, f"slow-{self.name}", f"idle-{self.name}"], "end")
        plain, kept = [await listener.until("end") for listener in self.listeners]
        assert [m.payload for m in plain] == [m.payload for m in kept] == list(range(self.published))
        assert [m["seq"] - 1 for m in kept] == list(range(self.published))
        assert len({m["epoch"] for m in kept}) == 1
        assert [m.payload for m in await self.slow.until("end")] == list(range(BACKLOG))
        for idler in self.idlers:
            await idler.expect("end")

        await self.halfway.write(self.half_frame[20:])
        assert (await self.halfway.next())["channel"] == self.name

        changes = await self.watcher.take(2 * self.visits)
        for event in ("pusher_internal:member_added", "pusher_internal:member_removed"):
            users = [m.payload["user_id"] for m in changes if m.event == event]
            assert sorted(users) == sorted(f"visitor-{n}" for n in range(self.visits))
        assert await self.watcher.sync() == []
        assert await self.api.get(f"channels/{self.room}/users") == {"users": [{"id": "watcher"}]}
