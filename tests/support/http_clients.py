"""Clients for the links over HTTP: pusher-js's two fallbacks, and server-sent events."""

import asyncio
import itertools
import json
import secrets
from typing import NamedTuple
from urllib.parse import urlencode

from tests.support.client import Closed, RawSocket, _Pusher
from tests.support.waiting import PATIENCE, eventually

_numbers = itertools.count()


async def request(sock, method, target, body=b"", headers=None):
    """Returns the answer's head. A body without a length is left to be read."""
    fields = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
    await sock.write(
        f"{method} {target} HTTP/1.1\r\nContent-Length: {len(body)}\r\n{fields}\r\n".encode() + body
    )
    return await sock.response()


async def read_line(sock):
    while (end := sock._buffer.find(b"\n")) < 0:
        await sock._fill()
    return await sock.read(end + 1)


async def chunks(sock, head):
    if "Content-Length" in head.headers:
        yield head.body
        return
    while size := int(await read_line(sock), 16):
        yield (await sock.read(size + 2))[:-2]
    await sock.read(2)


class Xhr(_Pusher):
    """As pusher-js does it. `dial` gives a RawSocket, or one like it over TLS."""

    def __init__(self, dial, app, action, *, prefix="", headers=None, server=None):
        self._dial, self.app, self._action, self._headers = dial, app, action, headers
        server = secrets.randbelow(1000) if server is None else server
        self.base = f"{prefix}/pusher/app/{app.key}/{server}/{secrets.token_hex(4)}"
        self.requests, self._lines, self._sender, self._sockets = 0, asyncio.Queue(), None, []
        self._sending, self.reading = asyncio.Lock(), asyncio.Event()
        self.reading.set()
        self._is_waiting = False
        self._task = asyncio.create_task(self._collect())

    @classmethod
    async def connect(cls, address, app, action, **options):
        return await cls(lambda: RawSocket.open(address), app, action, **options).established()

    async def _socket(self):
        self._sockets.append(await self._dial())
        return self._sockets[-1]

    def _target(self, action):
        return f"{self.base}/{action}?protocol=7&n={next(_numbers)}"

    async def _collect(self):
        try:
            sock = await self._socket()
            while True:
                await self.reading.wait()
                self.requests += 1
                head = await request(sock, "POST", self._target(self._action), headers=self._headers)
                if head.status != 200 or not (sock := await self._read_answer(sock, head)):
                    break
        except (Closed, ConnectionError):
            pass
        finally:
            self._lines.put_nowait("c[null,null]")

    async def _read_answer(self, sock, head):
        """The socket for the next request, if the session goes on."""
        unread, length, self._is_waiting = b"", 0, not sock._buffer or self._action != "xhr"
        async for chunk in chunks(sock, head):
            self._is_waiting = self._action != "xhr"
            *lines, unread = (unread + chunk).split(b"\n")
            for line in map(bytes.decode, lines):
                length += len(line.encode("utf-16-le")) // 2 + 1
                if line == "o" and self.requests > 1:
                    return None
                await self._post([]) if line == "h" and self._action != "xhr" else self._lines.put_nowait(
                    line
                )
                if line[0] == "c":
                    return None
                if length > 256 * 1024 and self._action != "xhr":
                    sock.abort()
                    return await self._socket()
            await self.reading.wait()
        assert not unread
        return sock if self._action == "xhr" else None

    async def _post(self, messages):
        async with self._sending:
            self._sender = self._sender or await self._socket()
            body = json.dumps(messages).encode()
            return await request(self._sender, "POST", self._target("xhr_send"), body, self._headers)

    async def send_text(self, text):
        assert (await self._post([text])).status in (204, 404)

    async def receive_text(self):
        while (line := await asyncio.wait_for(self._lines.get(), PATIENCE))[0] in "oh":
            pass
        if line[0] == "c":
            raise Closed(*json.loads(line[1:]))
        (message,) = json.loads(line[1:])
        return message

    async def close(self):
        """While a request is waiting, whose end the server can notice."""
        await eventually(lambda: self._is_waiting or self._task.done())
        self.abort()

    def abort(self):
        self._task.cancel()
        for sock in self._sockets:
            if (fd := getattr(sock, "wire", sock).sock.fileno()) >= 0:
                self._task.get_loop().remove_reader(fd)
                sock.abort()


class Event(NamedTuple):
    name: str
    data: str
    last_id: str


class EventSource:
    """Reads events as the HTML standard says."""

    def __init__(self, sock):
        self.sock, self.last_id = sock, ""

    async def start(self, app, *channels, headers=None, **params):
        query = urlencode([*(("channel", each) for each in channels), *params.items()])
        self.head = await request(self.sock, "GET", f"/app/{app.key}/sse?{query}", headers=headers)
        return self

    async def subscribed(self, count=1):
        assert self.head.status == 200, self.head.text
        await self.expect("pusher:connection_established")
        return [json.loads((await self.expect("pusher:subscription_succeeded")).data) for _ in range(count)]

    async def next(self):
        name, data = "message", []
        while (line := (await read_line(self.sock)).decode()[:-1]) or not data:
            field, _, value = line.partition(": ")
            name, self.last_id = value if field == "event" else name, value if field == "id" else self.last_id
            data += [value] * (field == "data")
        return Event(name, "\n".join(data), self.last_id)

    async def take(self, count):
        return [await self.next() for _ in range(count)]

    async def expect(self, name):
        event = await self.next()
        assert event.name == name, event
        return event

    def abort(self):
        self.sock.abort()
