"""One real worker in this process, with no keeper and no console. A reset replaces it, on the same port."""

import asyncio
import shutil
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from keepwire.settings.server import Settings
from keepwire.tools.ephemeral.recorder import Recorder
from keepwire.worker.node import Node


class Ephemeral:
    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        """It owns the data folder, and empties it."""
        self.settings = settings
        self._listener = listener
        self._lock = asyncio.Lock()

    async def open(self) -> None:
        (self.settings.data_dir / "run").mkdir(parents=True)
        self._node = node = Node(self.settings, 0, [self._listener])
        self.app = node.hub.apps.of(node.directory.by_id[self.settings.apps[0].id])
        self.app.monitor = self.recorder = Recorder(
            self.app.id, self.settings.verbose, self.app.monitor.trace
        )
        await node.open()

    async def close(self) -> None:
        await self._node.close()
        await asyncio.to_thread(shutil.rmtree, self.settings.data_dir)

    async def reset(self) -> None:
        await self.close()
        await self.open()

    @asynccontextmanager
    async def at_rest(self) -> AsyncIterator[None]:
        """One caller at a time, once the worker has acted on what it was sent before."""
        async with self._lock:
            await self._settle()
            yield
            await self._settle()

    async def _settle(self) -> None:
        for _ in range(1000):  # Under steady traffic it may never rest.
            await asyncio.sleep(0.001)
            if self._node.idle:
                return
