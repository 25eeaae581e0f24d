"""Small realtime servers, each with the fault that one drill looks for. As a program, it runs one."""

import asyncio
import os
import subprocess
import sys
from collections import defaultdict, deque
from contextlib import contextmanager, suppress

from aiohttp import web

from tests.bench.faulty import Faulty
from tests.support.services import ROOT


class FixedWindow(Faulty):
    """Allows 10 in each second. Its clock follows the drill's schedule, which a busy machine might not."""

    async def accept(self, number):
        second = 0 if number == 1 else int(0.8 + (number - 2) / 50)
        self.counts[second] += 1
        return web.Response(status=429) if self.counts[second] > 10 else None


class StaysShut(Faulty):
    """Allows 3, promises more in a second, and never does."""

    async def accept(self, number):
        return web.Response(status=429, headers={"Retry-After": "1"}) if number > 3 else None


class Queues(Faulty):
    """Gives each client a queue, and discards without a word what is beyond `bound`."""

    def __init__(self, bound):
        super().__init__()
        self.bound, self.queues, self.senders = bound, defaultdict(asyncio.Queue), {}

    async def deliver(self, channel, number, frame):
        for socket in self.channels[channel]:
            if id(socket) not in self.senders:
                self.senders[id(socket)] = asyncio.create_task(self._send(socket))
            if self.queues[id(socket)].qsize() < self.bound:
                self.queues[id(socket)].put_nowait(frame)

    async def _send(self, socket):
        with suppress(ConnectionError):
            while frame := await self.queues[id(socket)].get():
                await socket.send_str(frame)

    @contextmanager
    def running(self):
        with super().running() as port:
            yield port
            for sender in self.senders.values():
                sender.get_loop().call_soon_threadsafe(sender.cancel)


class NeverFreesAConnection(Faulty):
    async def admit(self, socket):
        if self.connections > 40:
            await socket.close(code=4004, message=b"over quota")
        return not socket.closed


class ClosesOnRestart(Faulty):
    """Closes every connection, once `signal` exists."""

    def __init__(self, signal):
        super().__init__()
        self.signal = signal

    async def accept(self, number):
        if self.signal.exists():
            self.signal.unlink()
            everyone = [socket for sockets in self.channels.values() for socket in sockets]
            await asyncio.gather(*(socket.close(code=4200) for socket in everyone))


class SharesItsConnections(Faulty):
    """Has room for 25 sockets of all apps together, and closes the oldest to admit one more."""

    def __init__(self):
        super().__init__()
        self.sockets = []

    async def admit(self, socket):
        self.sockets = [*(each for each in self.sockets if not each.closed), socket]
        if len(self.sockets) > 25:
            await self.sockets.pop(0).close(code=4100)
        return True


class SharesItsKeys(Faulty):
    """Remembers the last `room` idempotency keys of all apps together."""

    def __init__(self, room):
        super().__init__()
        self.keys = deque(maxlen=room)

    async def _publish(self, request):
        if key := request.headers.get("Idempotency-Key"):
            if key in self.keys:
                return web.json_response({})
            self.keys.append(key)
        return await super()._publish(request)


class Leaks(Faulty):
    """Keeps 8 MB and 8 descriptors of every visitor."""

    def __init__(self):
        super().__init__()
        self.kept = []

    async def admit(self, socket):
        if self.connections < 100:
            self.kept += [b"x" * (8 << 20), *(os.dup(1) for _ in range(8))]
        return True


class Crashes(Faulty):
    """Its helper process ends at the third event of a channel, and is started again."""

    def __init__(self):
        super().__init__()
        self.helper = subprocess.Popen("cat", stdin=subprocess.PIPE)

    async def accept(self, number):
        if number == 3:
            self.helper.communicate()
            self.helper = subprocess.Popen("cat", stdin=subprocess.PIPE)


@contextmanager
def as_process(kind):
    """Yields the port and the pid."""
    command = [sys.executable, "-m", "tests.drills.faulty", kind.__name__]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline()), process.pid
        finally:
            process.kill()


if __name__ == "__main__":
    with globals()[sys.argv[1]]().running() as port:
        print(port, flush=True)
        sys.stdin.read()
