"""Webhook endpoints on loopback. Those under /dead/ never answer, and the others answer after 50 ms."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from aiohttp import web

_ANSWER_SECONDS = 0.05


class WebhookSink:
    def __init__(self) -> None:
        self.answered = self.unanswered = 0
        self._changed, self._closing = asyncio.Event(), asyncio.Event()

    async def __aenter__(self) -> Self:
        self._runner = web.ServerRunner(web.Server(self._handle), shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing.set()
        await self._runner.cleanup()

    async def wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Waits that long at most for a condition on the counts, and returns whether it holds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
        return condition()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        if request.path.startswith("/dead/"):
            self.unanswered += 1
            self._changed.set()
            await self._closing.wait()
        else:
            await asyncio.sleep(_ANSWER_SECONDS)
            self.answered += 1
            self._changed.set()
        return web.Response()
