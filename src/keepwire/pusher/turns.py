"""Where a handler waits, so that its tenant takes no more than its share of the loop."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from keepwire.hub.state import AppState
from keepwire.net.http import HttpError
from keepwire.net.scheduler import Scheduler
from keepwire.net.share import Share
from keepwire.pusher.steps import result_of


class Turns:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._listings: dict[Share, deque[Callable[[None], None]]] = {}  # Those that wait for a running one.

    def next_round(self, app: AppState) -> Awaitable[None]:
        return result_of(lambda done: app.share.soon(partial(done, None)))

    @asynccontextmanager
    async def listing(self, app: AppState) -> AsyncIterator[None]:
        """One at a time for each tenant, since each holds memory in proportion to all of its channels."""
        share = app.share
        if share in self._listings:
            await result_of(self._listings[share].append)
        else:
            self._listings[share] = deque()
        try:
            if self._scheduler.holds_up_a_pause:
                raise HttpError(503, "overloaded", "too many listings of channels are waiting", 1)
            yield
        finally:
            if waiting := self._listings[share]:
                share.soon(partial(waiting.popleft(), None))
            else:
                del self._listings[share]
