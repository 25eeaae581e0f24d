"""Two Pusher clients: a well-behaved one on the websockets library, and a raw one that can misbehave."""

import asyncio
import json
import socket
import struct

from multidict import CIMultiDict
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from tests.support.api import Response
from tests.support.waiting import PATIENCE

SUBSCRIBED = "pusher_internal:subscription_succeeded"
CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10


class Message(dict):
    """One Pusher frame."""

    @property
    def event(self):
        return self["event"]

    @property
    def payload(self):
        """`data`, decoded if it is JSON inside a string."""
        return json.loads(self["data"]) if isinstance(self["data"], str) else self["data"]


class Closed(Exception):
    """The server ended the connection. `code` is None when no close frame came."""

    def __init__(self, code, reason=""):
        super().__init__(f"closed with {code} {reason}")
        self.code, self.reason = code, reason


class _Pusher:
    """The protocol, over `send_text` and `receive_text`. Nothing is read until a test asks."""

    app = None
    socket_id = None

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.abort()

    async def established(self):
        self.socket_id = (await self.expect("pusher:connection_established")).payload["socket_id"]
        return self

    async def send(self, event, data=None, **fields):
        await self.send_text(json.dumps({"event": event, "data": {} if data is None else data, **fields}))

    async def next(self):
        return Message(json.loads(await self.receive_text()))

    async def take(self, count):
        return [await self.next() for _ in range(count)]

    async def expect(self, event):
        message = await self.next()
        assert message.event == event, f"expected {event}, got {str(message)[:500]}"
        return message

    async def until(self, event):
        """The messages before the next `event`."""
        earlier = []
        while (message := await self.next()).event != event:
            earlier.append(message)
        return earlier

    async def sync(self):
        """A round trip. Returns the messages that came before its end."""
        await self.send("pusher:ping")
        return await self.until("pusher:pong")

    def subscription(self, channel, user_id=None, user_info=None, **fields):
        """The data of a subscribe, signed if the channel needs it."""
        if user_id is not None:
            member = {"user_id": user_id} | ({} if user_info is None else {"user_info": user_info})
            fields["channel_data"] = json.dumps(member)
        if channel.startswith(("private-", "presence-")):
            member_data = [fields["channel_data"]] if fields.get("channel_data") else []
            fields.setdefault("auth", self.app.auth(self.socket_id, channel, *member_data))
        return {"channel": channel, **fields}

    async def subscribe(self, channel, user_id=None, user_info=None, **fields):
        """Returns the acknowledgement, which must be the next message."""
        await self.send("pusher:subscribe", self.subscription(channel, user_id, user_info, **fields))
        return await self.expect(SUBSCRIBED)

    async def unsubscribe(self, channel):
        await self.send("pusher:unsubscribe", {"channel": channel})

    async def send_signin(self, user_id, **fields):
        user_data = json.dumps({"id": user_id, **fields})
        auth = self.app.auth(self.socket_id, "", "user", "", user_data)
        await self.send("pusher:signin", {"auth": auth, "user_data": user_data})

    async def signin(self, user_id, **fields):
        await self.send_signin(user_id, **fields)
        return await self.expect("pusher:signin_success")

    async def closed(self):
        """Reads to the end and returns the close code. What came before it is kept in `last_messages`."""
        self.last_messages = []
        try:
            while True:
                self.last_messages.append(await self.next())
        except Closed as end:
            return end.code


class Client(_Pusher):
    @classmethod
    async def connect(cls, address, app, **options):
        return await (await cls.open(address, app, **options)).established()

    @classmethod
    async def open(cls, address, app, *, prefix="", query="protocol=7", headers=None, **options):
        """Upgrades and reads nothing. A refusal raises websockets' InvalidStatus."""
        if address.startswith("unix:"):
            options |= {"unix": True, "path": address.removeprefix("unix:")}
            address = "localhost"
        self = cls()
        self.app = app
        self.ws = await connect(
            f"ws://{address}{prefix}/app/{app.key}?{query}",
            additional_headers=headers,
            **{"proxy": None, "ping_interval": None, "max_size": None, "max_queue": None} | options,
            open_timeout=PATIENCE,
        )
        return self

    async def send_text(self, text):
        await self.ws.send(text)

    async def receive_text(self):
        try:
            async with asyncio.timeout(PATIENCE):
                return await self.ws.recv()
        except ConnectionClosed as end:
            raise (Closed(end.rcvd.code, end.rcvd.reason) if end.rcvd else Closed(None)) from None

    async def close(self):
        await self.ws.close()

    def abort(self):
        self.ws.transport.abort()


def frame(payload=b"", opcode=TEXT, *, fin=True, rsv=0, mask=b"\x37\xfa\x21\x3d", length=None):
    """A client's WebSocket frame. `length` declares another size than the payload's."""
    payload = payload.encode() if isinstance(payload, str) else payload
    size = len(payload) if length is None else length
    first, masked = fin << 7 | rsv << 4 | opcode, 0x80 if mask else 0
    if size < 126:
        head = struct.pack("!BB", first, masked | size)
    elif size < 65536:
        head = struct.pack("!BBH", first, masked | 126, size)
    else:
        head = struct.pack("!BBQ", first, masked | 127, size)
    if not mask:
        return head + payload
    key = (mask * (len(payload) // 4 + 1))[: len(payload)]
    return head + mask + (int.from_bytes(payload) ^ int.from_bytes(key)).to_bytes(len(payload))


def handshake(app, headers=None, target=None):
    """An upgrade request. A header that is None is left out."""
    fields = {
        "Host": "localhost",
        "Upgrade": "websocket",
        "Connection": "Upgrade",
        "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
        "Sec-WebSocket-Version": "13",
    } | (headers or {})
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
    return f"GET {target or f'/app/{app.key}?protocol=7'} HTTP/1.1\r\n{lines}\r\n".encode()


class RawSocket(_Pusher):
    """Takes bytes from the kernel only while a test reads, and answers no ping."""

    def __init__(self, sock):
        self.sock = sock
        self._buffer = bytearray()

    @classmethod
    async def open(cls, address, *, receive_buffer=None, source=None):
        """A bare connection. A small `receive_buffer` makes a client that stalls soon."""
        if address.startswith("unix:"):
            family, peer = socket.AF_UNIX, address.removeprefix("unix:")
        else:
            host, _, port = address.rpartition(":")
            family, peer = socket.AF_INET6 if ":" in host else socket.AF_INET, (host.strip("[]"), int(port))
        sock = socket.socket(family)
        try:
            sock.setblocking(False)
            if family != socket.AF_UNIX:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if receive_buffer:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
            if source:
                sock.bind((source, 0))
            async with asyncio.timeout(PATIENCE):
                await asyncio.get_running_loop().sock_connect(sock, peer)
        except BaseException:
            sock.close()
            raise
        return cls(sock)

    @classmethod
    async def connect(cls, address, app, *, headers=None, **options):
        self = await cls.open(address, **options)
        self.app = app
        try:
            await self.write(handshake(app, headers))
            response = await self.response()
            assert response.status == 101, f"{response.status}: {response.text}"
            return await self.established()
        except BaseException:
            self.abort()
            raise

    async def write(self, data):
        async with asyncio.timeout(PATIENCE):
            await asyncio.get_running_loop().sock_sendall(self.sock, data)

    async def read(self, count):
        while len(self._buffer) < count:
            await self._fill()
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data

    async def read_to_end(self):
        try:
            while True:
                await self._fill()
        except Closed:
            return await self.read(len(self._buffer))

    async def _fill(self):
        try:
            async with asyncio.timeout(PATIENCE):
                data = await asyncio.get_running_loop().sock_recv(self.sock, 65536)
        except ConnectionError:
            data = b""
        if not data:
            raise Closed(None)
        self._buffer += data

    async def response(self):
        while (end := self._buffer.find(b"\r\n\r\n")) < 0:
            await self._fill()
        status, *lines = (await self.read(end + 4)).decode().rstrip().split("\r\n")
        assert status.startswith("HTTP/1.1 "), status
        headers = CIMultiDict((name, value.strip()) for name, value in (line.split(":", 1) for line in lines))
        return Response(
            int(status.split()[1]), headers, await self.read(int(headers.get("Content-Length", 0)))
        )

    async def pipeline(self, requests):
        """Sends every request without waiting, and returns the answers."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(asyncio.get_running_loop().sock_sendall(self.sock, b"".join(requests)))
            return [await self.response() for _ in requests]

    async def next_frame(self):
        """(opcode, payload)"""
        first, size = await self.read(2)
        assert first & 0xF0 == 0x80, f"not the start of a whole, plain frame: {first:#x}"
        assert size < 128, "a server must not mask"
        if size >= 126:
            size = int.from_bytes(await self.read(2 if size == 126 else 8))
        return first & 0x0F, await self.read(size)

    async def send_text(self, text):
        await self.write(frame(text))

    async def receive_text(self):
        while True:
            opcode, payload = await self.next_frame()
            if opcode == TEXT:
                return payload.decode()
            if opcode == CLOSE:
                raise Closed(int.from_bytes(payload[:2]) if payload else 1005, payload[2:].decode())
            assert opcode in (PING, PONG), f"unexpected opcode {opcode}"

    def abort(self):
        self.sock.close()

    def reset(self):
        """Closes with a TCP reset."""
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.sock.close()
