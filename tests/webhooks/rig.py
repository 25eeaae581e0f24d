"""The service as a worker drives it, on a clock that tests can move on."""

import asyncio
import time

import msgspec

from keepwire.settings.server import Settings
from keepwire.settings.tenancy import App
from keepwire.tenants.directory import Directory
from keepwire.webhooks.service import Record, Webhooks
from tests.support.server import APP
from tests.support.waiting import eventually


class Clock:
    """Stands still between skips, so that a loaded machine cannot use up a delay."""

    def __init__(self):
        self.now = time.monotonic()

    def __call__(self):
        return self.now


class Rig:
    def __init__(self, folder, clock, hooks, stored, limits, settings):
        self.clock, self.limits = clock, limits
        self.settings = Settings(data_dir=folder, apps=[] if stored else [self.app(hooks)], **settings)
        self.directory = Directory(self.settings)
        if stored:
            self.store(hooks)
        self.policy = self.directory.by_id[APP.id]
        self.all = []
        self._replace().start(resumed=False)
        self._ticker = asyncio.create_task(self._tick())

    @staticmethod
    def app(hooks, **fields):
        hooks = [hook if isinstance(hook, dict) else {"url": hook.url} for hook in hooks]
        return App(**APP.config(webhooks=hooks) | fields)

    def store(self, hooks, **fields):
        self.directory.replace_stored((), (), [self.app(hooks, **fields)])

    def emit(self, data="", channel="private-room", policy=None):
        event = {"name": "client_event", "channel": channel, "event": "client-x", "socket_id": "1.2"}
        self.service.emit(policy or self.policy, event | {"data": str(data)})

    def presence(self, channel, user_id, present):
        self.service.presence(self.policy, channel, user_id, present)

    def skip(self, seconds):
        self.clock.now += seconds
        self.service.tick(self.clock.now)

    @property
    def counters(self):
        return self.service.counters(APP.id)

    @property
    def deliveries(self):
        return self.service.deliveries(APP.id)

    async def counted(self, **expected):
        def check():
            assert {name: self.counters[name] for name in expected} == expected
            return True

        await eventually(check)

    async def idle(self):
        await self.counted(pending=0)

    async def restart(self):
        await self.service.close(0)
        self._replace().start(resumed=False)

    async def upgrade(self, in_the_pause=lambda: None):
        await self.service.pause()
        in_the_pause()
        wire = msgspec.msgpack.encode(dict(self.service.capture()))
        old = self.service
        self._replace().restore(msgspec.msgpack.decode(wire, type=dict[str, Record]).values())
        self.service.start(resumed=True)
        await old.close(0)

    async def close(self):
        self._ticker.cancel()
        for service in self.all:
            await service.close(0)

    def _replace(self):
        self.service = Webhooks(self.settings, self.directory, 0, **self.limits)
        self.all.append(self.service)
        return self.service

    async def _tick(self):
        while True:
            await asyncio.sleep(0.01)
            self.service.tick(self.clock.now)
