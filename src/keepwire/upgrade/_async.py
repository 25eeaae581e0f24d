import socket
from collections.abc import AsyncIterator
from typing import Self

from ._base import BaseUpgrader
from ._hooks import Hooks, Outcome, Report
from ._waiting import Accepted, next_client_async


class AsyncUpgrader(BaseUpgrader):
    """For a server on asyncio or uvloop. Use it with `async with`; hooks run on your loop."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._closed:
            try:
                await self._generation.wind_down()
            finally:
                self._close(error)

    def ready(self, hooks: Hooks | None = None) -> None:
        """Take over from the old process, if there is one. On failure, report why and exit at once.

        It blocks the loop on purpose: what restore() registers there cannot run before the commit.
        """
        self._generation.ready(hooks or Hooks())

    async def upgrade(self) -> Report:
        """Start the installed code and hand over to it, or raise UpgradeError and serve on."""
        return await self._generation.upgrade()

    async def wait(self) -> Outcome:
        """Wait until this process has been upgraded or told to stop."""
        return await self._generation.wait()

    async def accept(self, listener: socket.socket, *, through_stop: bool = False) -> AsyncIterator[Accepted]:
        """Non-blocking clients and their addresses, until an upgrade or, unless `through_stop`, a stop."""
        with self._accepting(through_stop) as end:
            while client := await next_client_async(listener, end):
                yield client

    async def drain(self, timeout: float | None = None) -> bool:
        """Wait for every hold() to end. False if time ran out first, or the new process crashed."""
        return await self._generation.drain(timeout)

    async def wait_for_predecessors(self) -> None:
        """Wait until every earlier process has exited."""
        await self._generation.wait_for_predecessors()
