"""The old process's side of a handover, while its event loop goes on serving. See handover.py."""

import asyncio
from collections.abc import Sequence

from keepwire.system.handover import GivingSide, Greeting
from keepwire.system.packets import TOO_MANY_FDS_RETRY, Kind, Message


class Giver(GivingSide):
    async def greet(self, formats: Sequence[int]) -> Greeting:
        """Wait for the new process to introduce itself."""
        return self._welcome(await self._exchange(), formats)

    async def copy(self, state: bytes, fds: Sequence[int] = ()) -> None:
        """Send a batch while still serving, and return when the new process has applied it.

        The caller may close `fds` as soon as this coroutine first suspends.
        """
        self._socket.queue(Kind.COPY, state, fds)
        if not self._socket.flush():
            self._socket.hold_queued_fds()
        self._check_applied(await self._exchange())

    async def _exchange(self) -> Message:
        loop, sock, fd = asyncio.get_running_loop(), self._socket, self._socket.fileno()
        while True:
            flushed = sock.flush()
            if message := sock.receive():
                return message
            if sock.too_many_fds:
                await asyncio.sleep(TOO_MANY_FDS_RETRY)
                continue
            woken = asyncio.Event()
            loop.add_reader(fd, woken.set)
            if not flushed:
                loop.add_writer(fd, woken.set)
            try:
                await woken.wait()
            finally:
                loop.remove_reader(fd)
                loop.remove_writer(fd)
