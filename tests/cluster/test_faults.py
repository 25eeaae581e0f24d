"""Three nodes under joins, leaves and publishes, while a seeded schedule breaks things.

CLUSTER_SEEDS=1,2,3 runs other schedules. The seed fixes what happens and its order, but not the timing.
"""

import asyncio
import os
import random
from collections import Counter
from contextlib import suppress
from itertools import count

import aiohttp
import pytest

from tests.cluster.rig import ADDED, GAP, HURRIED, REMOVED, Cluster, users
from tests.support.client import SUBSCRIBED, Closed, RawSocket
from tests.support.server import APP
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]
ROOMS = [f"presence-kept-{number}" for number in range(3)]
FAULTS = ["kill node", "freeze node", "restart redis", "restart from a save", "freeze redis", "cut", "stall"]


class Visitor:
    """Follows one room, and holds the server to its promises about each frame as it arrives."""

    def __init__(self, node, room, user):
        self.node, self.room, self.user = node, room, user
        self.members = self.position = self.since = None
        self.events = []  # The data of each, or GAP.

    async def follow(self, clock):
        with suppress(Closed, ConnectionError):
            async with await RawSocket.connect(self.node.address, APP) as client:
                await client.send("pusher:subscribe", client.subscription(self.room, self.user))
                while True:
                    with suppress(TimeoutError):
                        self._take(await client.next(), next(clock))

    def _take(self, message, now):
        if message.event == SUBSCRIBED:
            self.members, self.since = set(message.payload["presence"]["ids"]), now
        elif message.event == ADDED:
            assert message.payload["user_id"] not in self.members
            self.members.add(message.payload["user_id"])
        elif message.event == REMOVED:
            assert message.payload["user_id"] != self.user
            self.members.remove(message.payload["user_id"])
        elif message.event == GAP:
            self.events.append(GAP)
        else:
            epoch, seq = self.position
            assert message["seq"] == seq + 1 and (message["epoch"] == epoch or seq == 0), (
                message,
                epoch,
                seq,
            )
            self.events.append(message.payload)
        if "seq" in message:
            self.position = message["epoch"], message["seq"]

    def check(self, acknowledged):
        """An event that is missing must lie where a gap was reported."""
        got = [event for event in self.events if event != GAP and event in acknowledged]
        assert got == sorted(set(got)), "repeated or out of order"
        owed, gap = iter(event for event in acknowledged if event > self.since), False
        for event in self.events:
            if event == GAP:
                gap = True
            elif event in acknowledged and event > self.since:
                missed = list(iter(owed.__next__, event))
                assert gap or not missed, f"{self.user} missed {missed} in {self.room}, and was not told"
                gap = False
        assert list(owed) == []


class Storm:
    def __init__(self, cluster, seed):
        self.cluster, self.seed = cluster, seed
        self.clock = count()  # Orders publishes and acknowledgements. An event's data is its time.
        self.acknowledged = {room: {} for room in ROOMS}
        self.visitors, self.everyone = {}, []
        self.calm = False

    def arrive(self, tasks, node, room, user):
        visitor = Visitor(node, room, user)
        self.visitors[visitor] = tasks.create_task(visitor.follow(self.clock))
        self.visitors[visitor].add_done_callback(lambda _: self.visitors.pop(visitor))
        self.everyone.append(visitor)

    async def come_and_go(self, tasks):
        rng = random.Random(self.seed)
        while not self.calm:
            self.arrive(tasks, rng.choice(self.cluster.nodes), rng.choice(ROOMS), f"user-{rng.randrange(30)}")
            if len(passing := [each for each in self.visitors if each.user.startswith("user")]) > 40:
                self.visitors[rng.choice(passing)].cancel()
            await asyncio.sleep(0.05)  # The pace.

    async def publish(self, room):
        rng = random.Random(f"{self.seed} {room}")
        while not self.calm:
            event, node = next(self.clock), rng.choice(self.cluster.nodes)
            with suppress(aiohttp.ClientError, TimeoutError):
                answer = await asyncio.wait_for(node.api().try_publish(room, data=str(event)), 0.5)
                assert answer.status in (200, 503), answer.text
                if answer.status == 200:
                    self.acknowledged[room][event] = None
            await asyncio.sleep(0.01)  # The pace.

    async def break_things(self, tasks):
        cluster, rng = self.cluster, random.Random(self.seed)
        for fault in rng.sample(FAULTS, len(FAULTS)):
            node, link = rng.choice(list(zip(cluster.nodes, cluster.links, strict=True)))
            for room in ROOMS:
                self.arrive(tasks, node, room, f"stayer-{rng.randrange(5)}")
            if fault == "restart from a save":
                cluster.redis.client.save()
            await asyncio.sleep(HURRIED * rng.uniform(0.3, 1))  # So the next fault may meet a recovery.
            print(fault, cluster.nodes.index(node))
            if fault == "kill node":
                await asyncio.to_thread(node.kill)
                await asyncio.to_thread(node.start)
            elif fault == "freeze node":
                names = cluster.names()
                cluster.freeze(node)
                await eventually(lambda names=names: names - cluster.names())
                cluster.thaw(node)
            elif fault.startswith("restart"):
                await asyncio.to_thread(cluster.restart_redis)
                (cluster.redis.folder / "dump.rdb").unlink(missing_ok=True)
            elif fault == "cut":
                link.cut()
            else:
                begin, end = (
                    (link.stall, link.resume)
                    if fault == "stall"
                    else (cluster.redis.freeze, cluster.redis.thaw)
                )
                begin()
                await asyncio.sleep(HURRIED * rng.uniform(2, 5))  # Nodes give up on a wire after about 3.
                end()

    async def presence_is_true(self):
        for room in ROOMS:
            here = [visitor for visitor in self.visitors if visitor.room == room]
            truth = {visitor.user for visitor in here}
            assert [visitor.members for visitor in here] == [truth] * len(here)
            for node in self.cluster.nodes:
                assert await users(node, room) == sorted(truth)
        sockets = Counter(visitor.room for visitor in self.visitors)
        assert self.cluster.redis.client.hgetall("kw:{1}:channels") == {
            room.encode(): b"%d" % sockets[room] for room in ROOMS
        }
        return True


@pytest.mark.parametrize("seed", os.environ.get("CLUSTER_SEEDS", "1").split(","))
async def test_presence_ends_true_and_no_event_is_lost_in_silence(seed):
    with Cluster({}, {}, {}, time_scale=HURRIED) as cluster:
        storm = Storm(cluster, int(seed))
        async with asyncio.TaskGroup() as tasks:
            traffic = [
                tasks.create_task(each) for each in (storm.come_and_go(tasks), *map(storm.publish, ROOMS))
            ]
            await storm.break_things(tasks)
            storm.calm = True
            await asyncio.wait(traffic)
            await cluster.heal()
            await eventually(storm.presence_is_true)

            last = next(storm.clock)
            await cluster.nodes[0].api().publish(ROOMS, data=str(last))
            await eventually(lambda: all(last in visitor.events for visitor in storm.visitors))
            for visitor, following in tuple(storm.visitors.items()):
                visitor.check(storm.acknowledged[visitor.room] | {last: None})
                following.cancel()

        assert min(map(len, storm.acknowledged.values())) > 20
        assert any(GAP in visitor.events for visitor in storm.everyone)
        await eventually(lambda: not cluster.redis.client.exists("kw:{1}:holders", "kw:{:nodes}:seats"))
        assert len(cluster.redis.client.keys("kw:{1}:node:*")) == 3
        for node in cluster.nodes:
            assert "Traceback" not in node.logs, node.logs
