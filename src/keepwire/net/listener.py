"""Accepts connections, and refuses them cheaply once descriptors run short."""

import os
import resource
import socket
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from keepwire.logs import log
from keepwire.net.http import HttpError
from keepwire.net.poller import READ
from keepwire.net.reactor import Reactor
from keepwire.net.stream import Stream
from keepwire.system.sockets import tune_for_clients

_ACCEPTS_A_TURN = 32
_EVICTION_SAMPLE = 64
_FULL = HttpError(503, "descriptor_limit", "this server has no descriptor left", 15).response(closing=True)


class Listener:
    def __init__(
        self,
        reactor: Reactor,
        sock: socket.socket,
        on_stream: Callable[[Stream], None],
        kind: type[Stream] = Stream,
    ) -> None:
        """`on_stream` must give each new stream its handler."""
        self._kind = kind
        self._streams = reactor.streams
        self._scheduler = reactor.scheduler
        self._socket = sock
        self._on_stream = on_stream
        self._is_tcp = sock.family != socket.AF_UNIX
        tune_for_clients(sock)  # A keeper of 0.1.0 has not.
        # Some descriptors are kept back for the disk, webhooks, the console's questions and an upgrade.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.capacity = self._streams.descriptors.limit = limit - min(256, max(48, limit // 8))
        self.defer: Callable[[], bool] | None = None  # Whether to leave the next one to another worker.
        reactor.acceptors[sock.fileno()] = self._accept
        reactor.streams.poller.register(sock.fileno(), READ)

    @property
    def full(self) -> bool:
        """For a worker with siblings: whether a new client is better off with one of them."""
        return len(self._streams) >= self.capacity or self._streams.descriptors.crowded

    def _accept(self) -> None:
        # A call that finds nobody costs almost as much as a turn, and an idle loop's next turn is at once.
        # At the limit each one closes another, which must first have had some turns in which to be read.
        is_idle = self._scheduler.quiet and not self._scheduler.has_work
        if is_idle or len(self._streams) >= self.capacity:
            self._accept_one()
        else:
            all(self._accept_one() for _ in range(_ACCEPTS_A_TURN))

    def _accept_one(self) -> bool:
        """Returns whether to try for another."""
        if self.defer and self.defer():
            self._rest(0.002)
            return False
        try:
            # `accept` would wrap it in a socket object, which costs more than the system call.
            fd, peer = self._socket._accept()  # type: ignore[attr-defined]
        except (BlockingIOError, ConnectionAbortedError):
            return False
        except OSError as error:  # The listener stays readable, so trying again at once would spin.
            log.occasionally("cannot accept connections", error=error.strerror)
            self._scheduler.counters["accept_errors"] += 1
            self._rest(0.1)
            return False
        os.set_blocking(fd, False)
        if len(self._streams.by_fd) >= self.capacity and not self._make_room():
            self._refuse(fd)
        else:
            address = sys.intern(peer[0].removeprefix("::ffff:")) if self._is_tcp else "unix"
            self._on_stream(stream := self._streams.open(fd, address, self._kind))
            stream.expect_input()
        return True

    def _make_room(self) -> bool:
        """Closes the oldest spare stream of whoever has most of the oldest ones."""
        if oldest := list(islice(self._streams.spare, _EVICTION_SAMPLE)):
            ((owner, _),) = Counter(each.owner for each in oldest).most_common(1)
            self._scheduler.counters["descriptor_evictions"] += 1
            next(each for each in oldest if each.owner is owner).abort()
        return bool(oldest)

    def _refuse(self, fd: int) -> None:
        self._scheduler.counters["descriptor_refusals"] += 1
        log.occasionally("refusing connections at the descriptor limit", connections=self.capacity)
        with suppress(OSError), socket.socket(fileno=fd) as sock:
            if self._kind is Stream:  # A TLS client could not read it.
                sock.send(_FULL)
            sock.recv(65536)

    def _rest(self, seconds: float) -> None:
        poller, fd = self._streams.poller, self._socket.fileno()
        poller.modify(fd, 0)
        self._scheduler.loop.call_later(seconds, poller.modify, fd, READ)
