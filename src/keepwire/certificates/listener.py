"""TLS for the console and the intake, through Python's `ssl`. These connections cannot move in an upgrade."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Sequence
from functools import partial

from keepwire.acceptor import Acceptor
from keepwire.net.tls.certificates import Certificate, CertificateError, Certificates
from keepwire.settings.server import Settings

MAX_HANDSHAKES = 256
_CLOSING_SECONDS = 1.0


class TlsListener:
    def __init__(
        self,
        settings: Settings,
        sockets: Sequence[socket.socket],
        make_protocol: Callable[[], asyncio.Protocol],
        count_refusal: Callable[[str], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._make_protocol, self._count_refusal = make_protocol, count_refusal
        self._timeout = settings.request_timeout
        self._certificates = Certificates(settings.certificates, _context)
        self._context = _context(())
        self._context.sni_callback = self._choose
        self.handshakes: dict[asyncio.Task[object], None] = {}  # The oldest first.
        self._watching = asyncio.create_task(self._watch())
        self._acceptor = Acceptor(sockets, self._accept)

    def close(self) -> None:
        """Handshakes that have begun go on."""
        self._watching.cancel()
        self._acceptor.close()

    async def wait_closed(self) -> None:
        if self.handshakes:
            await asyncio.wait(self.handshakes, timeout=_CLOSING_SECONDS)

    def _accept(self, sock: socket.socket) -> None:
        if len(self.handshakes) >= MAX_HANDSHAKES:
            del self.handshakes[oldest := next(iter(self.handshakes))]
            oldest.cancel()
            self._count_refusal("max_handshakes")
        task = asyncio.create_task(self._shake_hands(sock))
        task.add_done_callback(partial(self._ended, sock))
        self.handshakes[task] = None

    async def _shake_hands(self, sock: socket.socket) -> object:
        return await self._loop.connect_accepted_socket(
            self._make_protocol,
            sock,
            ssl=self._context,
            ssl_handshake_timeout=self._timeout,
            ssl_shutdown_timeout=self._timeout,
        )

    def _ended(self, sock: socket.socket, task: asyncio.Task[object]) -> None:
        self.handshakes.pop(task, None)
        if task.cancelled():
            sock.close()
        elif task.exception():
            sock.close()
            self._count_refusal("tls_handshake")

    def _choose(self, connection: ssl.SSLObject, name: str | None, _: ssl.SSLContext) -> int | None:
        if context := self._certificates.for_name(name or ""):
            connection.context = context
            return None
        return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME  # The first order is not done yet.

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            if self._certificates.changed:
                await asyncio.to_thread(self._certificates.reload)


def _context(certificates: Sequence[Certificate]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0
    context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
    context.set_alpn_protocols(["http/1.1"])
    for each in certificates:
        try:
            context.load_cert_chain(each.path, each.key_path, password="")  # Or OpenSSL may ask a terminal.
        except OSError as error:
            raise CertificateError(f"{each.path}: {error}") from None
    return context
