"""A worker's node inside the test process. It starts in milliseconds, where a Server takes seconds."""

import asyncio
import socket
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import uvloop

from keepwire.settings.server import Settings
from keepwire.worker.node import Node
from tests.support.api import Api
from tests.support.server import DEFAULTS
from tests.support.waiting import PATIENCE


class InProcessNode(ExitStack):
    """`with InProcessNode(config) as node`. It has no keeper and no console, and logs to standard error.

    Its loop has a thread of its own, so that it can outlive a test's event loop.
    """

    def __init__(self, config=None):
        super().__init__()
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="keepwire-")))
            (folder / "run").mkdir()
            # A process has one io_uring, which belongs to the first thread that uses it.
            own = {"data_dir": folder, "send_path": "c"}
            settings = Settings.model_validate(DEFAULTS | own | (config or {}))
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
            listener.setblocking(False)
            self.address = f"127.0.0.1:{listener.getsockname()[1]}"

            self._loop = uvloop.new_event_loop()
            stack.callback(self._loop.close)
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)

            node = self._run(_open(settings, listener))
            stack.callback(lambda: self._run(node.close()))
            self.push(stack.pop_all())

    def api(self, app):
        return Api(self.address, app)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE)


async def _open(settings, listener):
    node = Node(settings, 0, [listener])
    await node.open()
    return node
