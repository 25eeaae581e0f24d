import asyncio
import time

import pytest

from keepwire.hub.broker import Event
from keepwire.protocol.inbound import Resume
from keepwire.settings.server import Settings
from keepwire.settings.tenancy import App
from keepwire.tenants.policy import Refusal
from keepwire.worker.node import Node

RULES = [{"match": "brief", "history": 100, "history_age": 60}, {"match": "*", "history": 100_000}]


class Rig:
    """A node without sockets, whose ticks the test gives. Its apps are "a" and "b"."""

    def __init__(self, folder):
        self.folder, self.node = folder, None
        self.apps = {name: {"channels": RULES} for name in "ab"}

    async def start(self):
        (self.folder / "run").mkdir(exist_ok=True)
        self.node = Node(Settings(data_dir=self.folder), 0, ())
        self.configure("a")
        await self.node.broker.open()
        self.history = self.node.broker.store
        return self

    async def stop(self):
        await self.settle()
        await self.node.close()

    async def kill(self):
        """Leaves the files as the death of the process would, though with the log folded in."""
        await self.settle()
        self.history.give_up()
        await self.node.close()

    def configure(self, app, **settings):
        self.apps[app] |= settings
        apps = [App(id=name, key=name, secret="secret", **each) for name, each in self.apps.items()]
        self.node.directory.replace_stored((), (), apps)

    def policy(self, app):
        return self.node.directory.by_id[app]

    def index(self, app):
        return self.history.index.app(self.policy(app).identity)

    def publish(self, app, *channels, data="x"):
        answer = asyncio.get_running_loop().create_future()
        events = [Event(channel, "e", data) for channel in channels]
        self.node.broker.publish(self.node.hub.apps.of(self.policy(app)), events, None, answer.set_result)
        return answer

    async def fill(self, app, channels, data="x"):
        for start in range(0, len(channels), 100):
            assert await self.publish(app, *channels[start : start + 100], data=data) is True

    def read(self, app, channel, after=0):
        answer = asyncio.get_running_loop().create_future()
        self.history.read(self.policy(app), channel, after, 500, answer.set_result)
        return answer

    async def position(self, app, channel):
        self.history.recoverable(self.policy(app), channel)
        await self.settle()
        return self.history.recoverable(self.policy(app), channel).position

    def recovers(self, app, channel, position):
        return self.history.recoverable(self.policy(app), channel).covers(Resume(*position))

    async def settle(self):
        while self.history.busy or not self.node.scheduler.idle:
            await asyncio.sleep(0.001)

    async def upkeep(self):
        self.history.sweep()
        self.history.tick()
        await self.settle()
        return True

    @staticmethod
    def refused(answers):
        return [each for each in answers if isinstance(each, Refusal)]


@pytest.fixture
async def rig(tmp_path):
    (tmp_path / "data").mkdir()
    rig = await Rig(tmp_path / "data").start()
    yield rig
    assert not rig.node.scheduler.counters["internal_errors"]
    await rig.stop()


@pytest.fixture
def clock(monkeypatch):
    """`clock(seconds)` sets how far the time of day is ahead."""
    real = time.time
    return lambda ahead: monkeypatch.setattr(time, "time", lambda: real() + ahead)
