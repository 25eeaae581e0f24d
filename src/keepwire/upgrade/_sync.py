import asyncio
import socket
import threading
from collections.abc import Coroutine, Iterator
from typing import Self, TypeVar

from ._base import BaseUpgrader
from ._hooks import Hooks, Outcome, Report
from ._waiting import Accepted, next_client

T = TypeVar("T")


class Upgrader(BaseUpgrader):
    """For a server without asyncio. Use it with `with`; hooks run on a thread of its own."""

    _loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> Self:
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="upgrader", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        loop = self._loop
        if loop is None:
            return
        try:
            self._call(self._wind_down())
        finally:
            self._loop = None
            loop.call_soon_threadsafe(loop.stop)
            self._thread.join()
            self._close(error)
            loop.close()

    def ready(self, hooks: Hooks | None = None) -> None:
        """Take over from the old process, if there is one. On failure, report why and exit at once."""

        async def ready() -> None:
            self._generation.ready(hooks or Hooks())

        self._call(ready())

    def upgrade(self) -> Report:
        """Start the installed code and hand over to it, or raise UpgradeError and serve on."""
        return self._call(self._generation.upgrade())

    def stop(self, *, partial: bool = False) -> None:
        if self._loop and not self._generation.loop:  # Not ready yet, but a thread may be in wait().
            self._loop.call_soon_threadsafe(self._generation.request_stop, partial)
        else:
            super().stop(partial=partial)

    def wait(self) -> Outcome:
        """Wait until this process has been upgraded or told to stop."""
        return self._call(self._generation.wait())

    def accept(self, listener: socket.socket, *, through_stop: bool = False) -> Iterator[Accepted]:
        """Blocking clients and their addresses, until an upgrade or, unless `through_stop`, a stop."""
        with self._accepting(through_stop) as end:
            while client := next_client(listener, end):
                yield client

    def drain(self, timeout: float | None = None) -> bool:
        """Wait for every hold() to end. False if time ran out first, or the new process crashed."""
        return self._call(self._generation.drain(timeout))

    def wait_for_predecessors(self) -> None:
        """Wait until every earlier process has exited."""
        self._call(self._generation.wait_for_predecessors())

    async def _wind_down(self) -> None:
        await self._generation.wind_down()
        # Other threads' calls must end too, or they would wait for ever on a stopped loop.
        if calls := asyncio.all_tasks() - {asyncio.current_task()}:
            for call in (await asyncio.wait(calls, timeout=0.1))[1]:
                call.cancel()
            await asyncio.wait(calls)

    def _call(self, coroutine: Coroutine[None, None, T]) -> T:
        if self._loop is None or threading.current_thread() is self._thread:
            coroutine.close()
            raise RuntimeError("call this inside `with Upgrader(...)`, and not from a hook")
        result = asyncio.run_coroutine_threadsafe(_caught(coroutine), self._loop).result()
        if isinstance(result, BaseException):
            raise result
        return result


async def _caught(coroutine: Coroutine[None, None, T]) -> T | SystemExit:
    """A hook's sys.exit() belongs to the calling thread; in a task it would stop the loop."""
    try:
        return await coroutine
    except SystemExit as error:
        return error
