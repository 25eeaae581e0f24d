"""Accepts connections for an asyncio program.

An asyncio server would drop those that it has just accepted when it is closed, and has no place for a bound.
"""

import asyncio
import socket
from collections.abc import Callable, Sequence

from keepwire.logs import log

_ACCEPTS_A_TURN = 16
_REST_SECONDS = 0.1


class Acceptor:
    def __init__(
        self, listeners: Sequence[socket.socket], on_accept: Callable[[socket.socket], None]
    ) -> None:
        self._loop, self._listeners, self._on_accept = asyncio.get_running_loop(), list(listeners), on_accept
        for listener in listeners:
            self._listen(listener)

    def close(self) -> None:
        while self._listeners:
            self._loop.remove_reader(listener := self._listeners.pop())
            listener.close()

    def _listen(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_A_TURN):
            try:
                sock, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # The listener stays readable, so trying again at once would spin.
                log.occasionally("cannot accept a connection", error=str(error))
                self._loop.remove_reader(listener)
                self._loop.call_later(_REST_SECONDS, self._listen, listener)
                return
            sock.setblocking(False)
            self._on_accept(sock)
