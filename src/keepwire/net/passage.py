"""Passes a connection, with the request that it has just made, to the worker that can answer it.

Each worker reads a datagram socket in the data folder. That socket travels in the snapshot, so whatever is
on its way during an upgrade or a hold waits in it. The sender forgets a stream in the step that sends it, so
a TLS counter still has one owner.
"""

import errno
import os
import socket
from pathlib import Path

from msgspec import Struct, msgpack

from keepwire.logs import log
from keepwire.net.http import HttpError, Request
from keepwire.net.http_link import HttpLink, Router, Switch
from keepwire.net.poller import READ
from keepwire.net.reactor import Reactor
from keepwire.net.stream import Stream
from keepwire.system.sockets import bind_unix, connect_unix

_LARGEST = 200 * 1024  # Linux's default for a datagram is a little more.
_ARRIVALS_A_TURN = 32
_RETRY_SECONDS = 0.005
_OWN_HEADERS = {b"content-length", b"transfer-encoding", b"expect"}


class _Passed(Struct):
    """Workers of two releases exchange it during an upgrade, so it may only gain fields."""

    address: str
    inbox: bytes
    tls: tuple[bytes, bytes] | None


class Passage:
    def __init__(self, reactor: Reactor, index: int) -> None:
        self._reactor, self._settings, self.index = reactor, reactor.streams.settings, index
        self.fd: int | None = None

    def worker_for(self, number: int) -> int:
        return number % self._settings.workers

    def open(self, router: Router, secure_kind: type[Stream] | None) -> None:
        """Unless `fd` has come in a snapshot, it makes its socket anew."""
        if self._settings.workers == 1 or self.fd in self._reactor.acceptors:
            return
        if self.fd is None:
            try:
                self._path(self.index).unlink(missing_ok=True)
                self.fd = bind_unix(self._path(self.index), 0o600, kind=socket.SOCK_DGRAM).detach()
            except OSError as error:
                log.error("other workers cannot pass on xhr sessions' requests", error=error.strerror)
                return
        fd = self.fd
        self._reactor.acceptors[fd] = lambda: self._receive(fd, router, secure_kind)
        self._reactor.streams.poller.register(fd, READ)

    def to(self, index: int, request: Request, router: Router) -> Switch:
        def take_over(stream: Stream, rest: bytes) -> None:
            _Leaving(stream, router, self._path(index)).leave_with(_as_bytes(request) + rest)

        return Switch(take_over)

    def _path(self, index: int) -> Path:
        return self._settings.data_dir / "run" / f"passage-{index}.sock"

    def _receive(self, fd: int, router: Router, secure_kind: type[Stream] | None) -> None:
        table, sock = self._reactor.streams, socket.socket(fileno=fd)
        try:
            for _ in range(_ARRIVALS_A_TURN):
                data, fds, _, _ = socket.recv_fds(sock, _LARGEST, 1)
                passed = msgpack.decode(data, type=_Passed)
                if not fds or len(table) >= table.descriptors.limit or (passed.tls and not secure_kind):
                    table.scheduler.counters["descriptor_refusals"] += 1
                    for each in fds:
                        os.close(each)
                    continue
                stream = table.open(fds[0], passed.address, secure_kind if passed.tls else None)
                HttpLink(stream, router).inbox = passed.inbox
                stream.adopt_tls(passed.tls)
                stream.set_timer(table.scheduler.now + self._settings.request_timeout)
                stream.interrupt()
        except BlockingIOError:
            pass
        finally:
            sock.detach()


class _Leaving(HttpLink):
    """To a snapshot it is a link whose request has yet to be read, so the next worker routes that again."""

    __slots__ = ("_path",)

    def __init__(self, stream: Stream, router: Router, path: Path) -> None:
        super().__init__(stream, router)
        self._path = path

    def leave_with(self, inbox: bytes) -> None:
        self.inbox = inbox
        self._set_deadline()
        self.stream.interrupt()
        self._count_input()

    def resume(self) -> None:
        stream, scheduler = self.stream, self.stream.table.scheduler
        if stream.closing or not self.inbox or not scheduler.running:
            return
        if stream.outbox is not None:
            stream.when_drained(self.resume)
            return
        data = msgpack.encode(_Passed(stream.address, bytes(self.inbox), stream.export_tls()))
        try:
            if len(data) > _LARGEST:
                raise OSError(errno.EMSGSIZE, "the request is too large")
            with connect_unix(self._path, 0, socket.SOCK_DGRAM) as sock:
                socket.send_fds(sock, [data], [stream.fd])
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.ETOOMANYREFS):
                scheduler.loop.call_later(_RETRY_SECONDS, stream.share.soon, self.resume)
            else:
                message = f"the request cannot reach the worker that has its session: {error.strerror}"
                self._fail(HttpError(503, "worker_away", message, 1))
        else:
            scheduler.counters["passed_requests"] += 1
            os.close(stream.detach())


def _as_bytes(request: Request) -> bytes:
    head = request.head
    start = (
        f"{head.method} {request.target} HTTP/1.{int(head.plain)}\r\nContent-Length: {len(request.body)}\r\n"
    )
    headers = b"".join(b"%b: %b\r\n" % each for each in head.headers.items() if each[0] not in _OWN_HEADERS)
    return b"%b%b\r\n%b" % (start.encode(), headers, request.body)
