"""Clients that can cut TLS anywhere, and a second record layer, written apart from the server's."""

import ssl
import struct
import tempfile
from contextlib import suppress

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from tests.support.client import Closed, RawSocket, handshake
from tests.support.server import APP
from tests.support.tls import client_context

V12, V13 = ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3
ALERT, HANDSHAKE, DATA = 21, 22, 23


def split_records(wire):
    while wire:
        size = 5 + int.from_bytes(wire[3:5])
        yield wire[:size]
        wire = wire[size:]


class Direction:
    """One direction of TLS_AES_128_GCM_SHA256."""

    def __init__(self, secret):
        self.secret, self.number = secret, 0

    def _expand(self, label, size):
        info = struct.pack(">HB", size, len(label) + 6) + b"tls13 " + label + b"\0"
        return HKDFExpand(hashes.SHA256(), size, info).derive(self.secret)

    def _next(self):
        nonce = bytes(a ^ b for a, b in zip(self._expand(b"iv", 12), self.number.to_bytes(12), strict=True))
        self.number += 1
        return AESGCM(self._expand(b"key", 16)), nonce

    def update(self):
        self.secret, self.number = self._expand(b"traffic upd", 32), 0

    def seal(self, content, kind=DATA, padding=0):
        inner = content + bytes([kind]) + bytes(padding)
        header, (aead, nonce) = struct.pack(">BHH", DATA, 0x0303, len(inner) + 16), self._next()
        return header + aead.encrypt(nonce, inner, header)

    def key_update(self, request):
        record = self.seal(b"\x18\0\0\1%c" % request, HANDSHAKE)
        self.update()
        return record

    def open(self, record):
        aead, nonce = self._next()
        inner = aead.decrypt(nonce, record[5:], record[:5]).rstrip(b"\0")
        return inner[-1], inner[:-1]


class TlsSocket(RawSocket):
    """OpenSSL through memory buffers. `wire` is the socket underneath."""

    app = APP

    def __init__(self, wire, context=None, name="localhost"):
        super().__init__(wire.sock)
        self.wire, self._in, self._out = wire, ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = (context or client_context()).wrap_bio(self._in, self._out, server_hostname=name)
        self.sizes = []  # Of the records that have come.
        self.notified = False  # By close_notify.

    def step(self):
        """The next flight of the handshake, and whether the handshake needs no more input."""
        with suppress(ssl.SSLWantReadError):
            self.tls.do_handshake()
            return self._out.read(), True
        return self._out.read(), False

    async def take_record(self):
        header = await self.wire.read(5)
        self.sizes.append(int.from_bytes(header[3:]))
        return header + await self.wire.read(self.sizes[-1])

    async def shake_hands(self, hold_last=False):
        """With `hold_last`, returns the last flight instead of sending it."""
        while True:
            flight, done = self.step()
            if done and hold_last:
                return flight
            if flight:
                await self.wire.write(flight)
            if done:
                return self
            self._in.write(await self.take_record())

    async def join(self, *channels):
        await self.shake_hands()
        await self.write(handshake(self.app))
        assert (await self.response()).status == 101
        await self.established()
        for channel in channels:
            await self.subscribe(channel)
        return self

    def seal(self, data):
        self.tls.write(data)
        return self._out.read()

    async def write(self, data):
        await self.wire.write(self.seal(data))

    async def _fill(self):
        while True:
            with suppress(ssl.SSLWantReadError):
                if data := self.tls.read(65536):
                    self._buffer += data
                    return
                self.notified = True
                raise Closed(None)
            self._in.write(await self.take_record())


class OwnRecords(TlsSocket):
    """TLS 1.3 that goes on with `Direction` after the handshake, so that it can send any record."""

    def __init__(self, wire):
        self._log, context = tempfile.NamedTemporaryFile("r"), client_context(V13)  # noqa: SIM115
        context.keylog_filename = self._log.name
        super().__init__(wire, context)
        self.updates, self.alerts = 0, []

    async def shake_hands(self):
        await super().shake_hands()
        with self._log:
            secrets = {words[0]: words[-1] for words in map(str.split, self._log)}
        self.sending = Direction(bytes.fromhex(secrets["CLIENT_TRAFFIC_SECRET_0"]))
        self.receiving = Direction(bytes.fromhex(secrets["SERVER_TRAFFIC_SECRET_0"]))
        return self

    def seal(self, data):
        return self.sending.seal(data)

    async def _fill(self):
        kind, content = self.receiving.open(await self.take_record())
        if kind == HANDSHAKE:
            assert content == b"\x18\0\0\1\0"
            self.receiving.update()
            self.updates += 1
        elif kind == ALERT:
            self.alerts.append(content[1])
        else:
            self._buffer += content
