"""A small Pusher server with one chosen fault, on a thread of its own."""

import asyncio
import json
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress

from aiohttp import web


class Faulty:
    """Has no fault. A subclass overrides `admit`, `accept` or `deliver`."""

    activity_timeout = 120

    def __init__(self):
        self.channels = defaultdict(list)
        self.counts = defaultdict(int)
        self.connections = self.pings = 0

    async def admit(self, socket):
        return True

    async def accept(self, number):
        """An answer other than None refuses the publish."""

    async def deliver(self, channel, number, frame):
        for socket in self.channels[channel]:
            with suppress(ConnectionError):
                await socket.send_str(frame)

    async def _socket(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        self.connections += 1
        if await self.admit(socket):
            greeting = json.dumps({"socket_id": "1.2", "activity_timeout": self.activity_timeout})
            await socket.send_json({"event": "pusher:connection_established", "data": greeting})
            async for message in socket:
                if message.json()["event"] == "pusher:ping":
                    self.pings += 1
                    await socket.send_json({"event": "pusher:pong", "data": {}})
                    continue
                channel = message.json()["data"]["channel"]
                self.channels[channel].append(socket)
                await socket.send_json(
                    {"event": "pusher_internal:subscription_succeeded", "channel": channel}
                )
        return socket

    async def _publish(self, request):
        body = await request.json()
        channel = body["channels"][0]
        self.counts[channel] += 1
        number = self.counts[channel]
        if (refusal := await self.accept(number)) is not None:
            return refusal
        frame = json.dumps({"event": body["name"], "channel": channel, "data": body["data"]})
        await self.deliver(channel, number, frame)
        return web.json_response({})

    @contextmanager
    def running(self, tls=None):
        """Yields the port."""
        app = web.Application()
        app.add_routes([web.get("/app/{key}", self._socket), web.post("/apps/{id}/events", self._publish)])
        loop, runner = asyncio.new_event_loop(), web.AppRunner(app, shutdown_timeout=0.1)
        thread = threading.Thread(target=loop.run_forever)
        thread.start()

        def run(coroutine):
            asyncio.run_coroutine_threadsafe(coroutine, loop).result()

        try:
            run(runner.setup())
            run(web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start())
            yield runner.addresses[0][1]
        finally:
            run(runner.cleanup())
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


class Loses(Faulty):
    async def deliver(self, channel, number, frame):
        if number % 2:
            await super().deliver(channel, number, frame)


class Repeats(Faulty):
    async def deliver(self, channel, number, frame):
        for _ in range(2 if number == 2 else 1):
            await super().deliver(channel, number, frame)


class Reorders(Faulty):
    """Accepts the first event, and delivers it after the second."""

    async def deliver(self, channel, number, frame):
        if number == 1:
            self.held = frame
            return
        await super().deliver(channel, number, frame)
        if number == 2:
            await super().deliver(channel, 1, self.held)


class Misroutes(Faulty):
    async def deliver(self, channel, number, frame):
        for each in self.channels:
            await super().deliver(each, number, frame)


class Silent(Faulty):
    async def deliver(self, channel, number, frame):
        pass


class Stalls(Faulty):
    """Answers no publish until it has been `seconds` since the first."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds, self.stall = seconds, None

    async def accept(self, number):
        self.stall = self.stall or asyncio.ensure_future(asyncio.sleep(self.seconds))
        await asyncio.shield(self.stall)


class RefusesPublishes(Faulty):
    async def accept(self, number):
        return web.Response(status=429, text="<b>slow down</b>\x1b[2J") if number % 2 == 0 else None


class HasQuota(Faulty):
    async def admit(self, socket):
        if self.connections <= 5:
            return True
        await socket.send_json({"event": "pusher:error", "data": {"code": 4004, "message": "over quota"}})
        await socket.close(code=4004)
        return False


class Drops(Faulty):
    async def deliver(self, channel, number, frame):
        for socket in self.channels.pop(channel, ()):
            await socket.close(code=4200, message=b"restarting")
