"""Waiting for a client or for the end, whichever comes first, in a thread or on a loop."""

import asyncio
import errno
import logging
import select
import socket
from typing import Any

Accepted = tuple[socket.socket, Any]

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_SHORTAGE_PAUSE = 0.2

log = logging.getLogger("keepwire.upgrade")


class Latch:
    """Set once, on the loop. Coroutines await it and threads poll it."""

    def __init__(self) -> None:
        self._event = asyncio.Event()
        self._reader, self._writer = socket.socketpair()
        self.is_set, self.wait = self._event.is_set, self._event.wait

    def set(self) -> None:
        if not self.is_set():
            self._event.set()
            self._writer.send(b".")

    def fileno(self) -> int:
        return self._reader.fileno()

    def close(self) -> None:
        self._event.set()
        self._writer.close()
        self._reader.close()


def _try_accept(listener: socket.socket) -> Accepted | float:
    """A client, or else the seconds for which to leave the listener alone."""
    try:
        return listener.accept()
    except (BlockingIOError, ConnectionError):  # The other process was quicker, or the client left.
        return 0.0
    except OSError as error:
        if error.errno not in _SHORTAGES:
            raise
        log.warning("cannot accept a connection: %s", error.strerror)
        return _SHORTAGE_PAUSE


def next_client(listener: socket.socket, end: Latch) -> Accepted | None:
    while not end.is_set():
        result = _try_accept(listener)
        if isinstance(result, tuple):
            result[0].setblocking(True)  # On BSD it takes after the listener.
            return result
        poller = select.poll()
        for file in (end,) if result else (end, listener):
            poller.register(file, select.POLLIN)
        poller.poll(1000 * result or None)
    return None


async def next_client_async(listener: socket.socket, end: Latch) -> Accepted | None:
    """Unlike loop.sock_accept(), this cannot lose a client when it is cancelled."""
    await asyncio.sleep(0)  # A flood of clients must not starve the loop.
    while not end.is_set():
        result = _try_accept(listener)
        if isinstance(result, tuple):
            result[0].setblocking(False)
            return result
        await (asyncio.sleep(result) if result else _readable(listener.fileno(), end))
    return None


async def _readable(fd: int, end: Latch) -> None:
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    ending = loop.create_task(end.wait())
    ending.add_done_callback(lambda _: woken.set())
    loop.add_reader(fd, woken.set)
    try:
        await woken.wait()
    finally:
        loop.remove_reader(fd)
        ending.cancel()
