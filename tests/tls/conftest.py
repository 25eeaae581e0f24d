import os
import socket
import time
from contextlib import AsyncExitStack

import pytest

from keepwire.hub.broker import Event
from keepwire.worker.capture import Capture
from keepwire.worker.restore import Restore
from tests.node.conftest import faults  # noqa: F401
from tests.support import tls
from tests.support.client import RawSocket
from tests.support.server import APP
from tests.support.waiting import eventually
from tests.support.worker import node_in
from tests.tls.peer import TlsSocket


class Rig:
    """A worker with TLS on the test's own loop, which can hand over to another."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack

    async def start(self, app=None, **settings):
        self._settings = {"apps": [APP.config(**app or {})]} | settings
        if "tls_cert" not in settings:
            self._settings |= tls.certificate(self.folder)
        self.node = await self.successor()
        await self.node.open()
        return self

    async def successor(self):
        return await self._stack.enter_async_context(node_in(self.folder, **self._settings))

    @property
    def counters(self):
        return self.node.scheduler.counters

    def stream_of(self, client):
        wire = getattr(client, "wire", client)
        return next(each for each in self.node.reactor.streams.by_fd.values() if each.id == wire.stream_id)

    def wire(self, address="192.0.2.7"):
        """A new connection to the TLS port, whose kernel buffers are small."""
        ours, theirs = socket.socketpair()
        self._stack.callback(ours.close)
        ours.setblocking(False)
        theirs.setblocking(False)
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        service, wire = self.node.ports.tls, RawSocket(ours)
        stream = self.node.reactor.streams.open(theirs.detach(), address, service.stream_kind)
        service.accept(stream)
        stream.expect_input()
        wire.stream_id = stream.id
        return wire

    def client(self, version=None, **options):
        return TlsSocket(self.wire(), tls.client_context(version), **options)

    async def publish(self, channel, data="", event="e"):
        answers = []
        app = self.node.hub.apps.of(self.node.directory.by_id[APP.id])
        self.node.hub.publish(app, [Event(channel, event, data)], None, answers.append)
        await eventually(lambda: answers and self.node.scheduler.idle)

    async def hand_over(self, commit=True):
        """The steps of worker/handover.py. Without `commit` the old worker goes on."""
        old, new = self.node, await self.successor()
        capture, restore = Capture(old), Restore(new)
        await new.broker.handover.prepare()
        for state, fds in capture.slices():
            await restore.apply(state, list(map(os.dup, fds)), False)
        await old.ports.tls.pause()
        old.pause()
        await eventually(lambda: old.idle)
        state, fds = capture.final(time.monotonic())
        await restore.apply(state, list(map(os.dup, fds)), True)
        restore.finish()
        for stream in tuple((old if commit else new).reactor.streams.by_fd.values()):
            os.close(stream.detach())
        if commit:
            self.node = new
            new.broker.handover.take_over()
            new.start()
            restore.resume()
        else:
            old.start()
            old.ports.tls.resume()


@pytest.fixture
async def rig(tmp_path):
    async with AsyncExitStack() as stack:
        rig = Rig(tmp_path, stack)
        yield rig
        assert not (hasattr(rig, "node") and rig.counters["internal_errors"])
