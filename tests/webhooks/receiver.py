"""A back end on loopback that checks every webhook with the official Python SDK.

Import the fixtures `listen` and `receiver` into a conftest.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

import pusher
import pytest
from aiohttp import web

from tests.support.server import APP
from tests.support.waiting import eventually


@dataclass
class Call:
    request: web.BaseRequest
    port: int  # The sender's, which tells connections apart.
    verified: dict[str, Any] | None

    @property
    def id(self):
        return self.request.headers["X-Keepwire-Delivery"]

    @property
    def events(self):
        assert self.verified, "the SDK rejected the webhook"
        return self.verified["events"]


class Receiver:
    """Answers with `status` once `gate` is set, or with whatever the coroutine `answer` returns."""

    def __init__(self):
        self.secret, self.status, self.answer = APP.secret, 200, None
        self.calls, self.accepted = [], []
        self.gate = asyncio.Event()
        self.gate.set()

    async def start(self, ssl_context=None):
        self._runner = web.ServerRunner(web.Server(self._handle), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=ssl_context).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{self.port}/hook"
        return self

    async def close(self):
        await self._runner.cleanup()

    @property
    def events(self):
        """Those of the calls that were answered with 2xx."""
        return [event for call in self.accepted for event in call.events]

    @property
    def summary(self):
        return [(event["name"], event.get("user_id", event["channel"])) for event in self.events]

    async def wait_for(self, count):
        await eventually(lambda: len(self.events) >= count)
        return self.events

    async def _handle(self, request):
        sdk = pusher.Pusher(APP.id, APP.key, self.secret, host="127.0.0.1")
        port, headers = request.transport.get_extra_info("peername")[1], request.headers
        body = await request.text()
        verified = sdk.validate_webhook(headers["X-Pusher-Key"], headers["X-Pusher-Signature"], body)
        self.calls.append(call := Call(request, port, verified))
        status = self.status
        await self.gate.wait()
        response = await self.answer(request) if self.answer else web.Response(status=status, text="thanks")
        if response.status < 300:
            self.accepted.append(call)
        return response


@pytest.fixture
async def listen():
    """`await listen()` gives another Receiver."""
    receivers = []

    async def listen(**options):
        receivers.append(await Receiver().start(**options))
        return receivers[-1]

    yield listen
    for receiver in receivers:
        await receiver.close()


@pytest.fixture
async def receiver(listen):
    return await listen()
