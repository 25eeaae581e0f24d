"""The suites that keepwire offers, and a tap that sees which one a connection got."""

import asyncio
from contextlib import suppress
from typing import NamedTuple


class Suite(NamedTuple):
    number: int
    cipher: str
    signature: str | None = None  # Only TLS 1.2 has it in the suite.

    @property
    def name(self):
        """As registered."""
        exchange = f"ECDHE_{self.signature}_WITH_" if self.signature else ""
        return f"TLS_{exchange}{self.cipher}_SHA{384 if '256' in self.cipher else 256}"

    @property
    def openssl_name(self):
        if not self.signature:
            return self.name
        name = self.name.removeprefix("TLS_").replace("_WITH", "").replace("AES_", "AES")
        return name.replace("POLY1305_SHA256", "POLY1305").replace("_", "-")


AES_128 = Suite(0x1301, "AES_128_GCM")
AES_256 = Suite(0x1302, "AES_256_GCM")
CHACHA = Suite(0x1303, "CHACHA20_POLY1305")
TLS_12 = [
    Suite(0xC02B, "AES_128_GCM", "ECDSA"),
    Suite(0xC02C, "AES_256_GCM", "ECDSA"),
    Suite(0xCCA9, "CHACHA20_POLY1305", "ECDSA"),
    Suite(0xC02F, "AES_128_GCM", "RSA"),
    Suite(0xC030, "AES_256_GCM", "RSA"),
    Suite(0xCCA8, "CHACHA20_POLY1305", "RSA"),
]
SUITES = [AES_128, AES_256, CHACHA, *TLS_12]


class Tap:
    """Passes bytes on unchanged. `chosen` has the suite in each connection's ServerHello."""

    def __init__(self, server, suite):
        self.suite, self.chosen = suite, []
        self._address, self._writers = server.tls_address.split(":"), []

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._pass_on, "127.0.0.1", 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _pass_on(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection(*self._address)
        self._writers += [to_client, to_server]
        sending = asyncio.create_task(_copy(from_client, to_server))
        hello = await from_server.readexactly(44)  # Up to the length of the session id.
        hello += await from_server.readexactly(hello[-1] + 2)
        self.chosen.append(int.from_bytes(hello[-2:]))
        to_client.write(hello)
        await _copy(from_server, to_client)
        await sending


async def _copy(reader, writer):
    with suppress(ConnectionError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()
