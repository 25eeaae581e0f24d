"""The worker's listeners, and what a new connection on each must pass before it speaks HTTP."""

import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from keepwire.net.http_link import HttpLink
from keepwire.net.listener import Listener
from keepwire.net.proxy_header import ProxyHeader
from keepwire.net.reactor import Reactor
from keepwire.net.records import OpeningRecord
from keepwire.net.stream import Stream
from keepwire.pusher.proxies import Proxies
from keepwire.pusher.router import PublicRouter
from keepwire.settings.server import Settings

if TYPE_CHECKING:
    from keepwire.net.tls.service import Tls


def send_path(settings: Settings) -> str:
    if not settings.certificates:
        return settings.send_path
    from keepwire.net.tls import compiled

    return compiled.enable(settings.send_path)


class Ports:
    def __init__(
        self,
        reactor: Reactor,
        router: PublicRouter,
        proxies: Proxies,
        plain: Sequence[socket.socket],
        secure: Sequence[socket.socket],
    ) -> None:
        self._table, self._proxies = reactor.streams, proxies
        self._speak_http = partial(HttpLink.accept, router)
        self.tls: Tls | None = None
        self.listeners = [Listener(reactor, sock, self._entrance(self._speak_http)) for sock in plain]
        if self._table.settings.certificates:
            from keepwire.net.tls import service  # Its libraries take 10 MB.

            self.tls = tls = service.Tls(self._table, self._speak_http)
            self.listeners += [
                Listener(reactor, sock, self._entrance(tls.accept), tls.stream_kind) for sock in secure
            ]

    def report(self) -> dict[str, Any]:
        if self.tls is None:
            return {}
        certificates = self.tls.certificates
        return {"certificates": certificates.report(), "certificate_problem": certificates.problem}

    def capture(self, stream: Stream, fields: dict[str, Any]) -> OpeningRecord:
        """For a stream that has not come to HTTP. An early round may show a handshake that cannot move."""
        handler = stream.handler
        if isinstance(handler, ProxyHeader):
            return OpeningRecord(**fields, inbox=handler.inbox, expects_proxy_header=True)
        if self.tls and isinstance(handler, self.tls.handshake_kind):
            return OpeningRecord(**fields, inbox=handler.inbox, expects_proxy_header=False)
        raise TypeError(f"the snapshot has no record for {type(handler).__name__}")

    def restore(self, stream: Stream, record: OpeningRecord) -> None:
        tls = None if type(stream) is Stream else self.tls
        if record.expects_proxy_header:
            ProxyHeader(stream, tls.accept if tls else self._speak_http, record.inbox)
        else:
            assert tls
            tls.handshake_kind(stream, tls).inbox = record.inbox
            self._table.unfinished_records.set(stream, len(record.inbox))

    def _entrance(self, accept: Callable[[Stream], None]) -> Callable[[Stream], None]:
        return partial(self._expect_proxy_header, accept) if self._table.settings.proxy_protocol else accept

    def _expect_proxy_header(self, accept: Callable[[Stream], None], stream: Stream) -> None:
        if self._proxies.trusts(stream.address):
            ProxyHeader(stream, accept)
        else:
            accept(stream)
