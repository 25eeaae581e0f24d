"""The server under load, and how to reach it."""

import asyncio
import errno
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from keepwire.system.trust import client_context

_IP_BIND_ADDRESS_NO_PORT = 24


@dataclass(frozen=True)
class Target:
    host: str
    port: int
    app_id: str
    key: str
    secret: str = field(repr=False)
    tls: bool = False
    prefix: str = ""
    ip: str | None = None  # What `host` resolves to, so that it is looked up once.
    sources: tuple[str, ...] = ()  # Local addresses to connect from, in turn.
    ca_file: Path | None = None  # The authorities to trust, if not the system's.

    @classmethod
    def parse(cls, address: str, app_id: str, key: str, secret: str, tls: bool = False) -> Self:
        """`address` is HOST[:PORT][/PREFIX], with or without a scheme. Raises ValueError."""
        try:
            url = urlsplit(address if "://" in address else f"//{address}")
            host, port = url.hostname, url.port
        except ValueError:
            host = port = None
        if not host or port == 0:
            raise ValueError(f"expected HOST or HOST:PORT, got {address!r}")
        tls = tls or url.scheme in ("https", "wss")
        return cls(host, port or (443 if tls else 80), app_id, key, secret, tls, url.path.rstrip("/"))

    def resolved(self) -> Self:
        """Picks the first of the host's addresses that accepts a connection. Raises OSError without any."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in found]
        for ip in addresses if len(addresses) > 1 else ():
            with suppress(OSError), socket.create_connection((ip, self.port), 3):
                return replace(self, ip=ip)
        return replace(self, ip=addresses[0])

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    async def connect(self, protocol: asyncio.Protocol, turn: int = 0) -> None:
        loop, ip = asyncio.get_running_loop(), self.ip or self.host
        sock = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.sources:
                with suppress(OSError):  # Linux then picks the port at connect, which is far quicker.
                    sock.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
                sock.bind((self.sources[turn % len(self.sources)], 0))
            await loop.sock_connect(sock, (ip, self.port))
        except BaseException:
            sock.close()
            raise
        context, name = (tls_context(self.ca_file), self.host) if self.tls else (None, None)
        await loop.create_connection(lambda: protocol, sock=sock, ssl=context, server_hostname=name)


@cache
def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    return client_context(ca_file)


def cause_of(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "timeout"
    if isinstance(error, ssl.SSLError):
        return "TLS"
    return errno.errorcode.get(error.errno or 0, "connection lost")
