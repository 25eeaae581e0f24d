"""Divides one wire among tenants, in both directions.

A tenant has only so much on its way to Redis and back. The rest waits here, in its own lane, so another
tenant's call is never behind much, and Redis never holds enough for us to cut the link. What comes back is
handled in the tenant's share of the loop. Within a lane, calls and what comes back both keep their order,
and that is all the order that anything here needs: an app's state depends on no other's.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from hiredis import pack_command

from keepwire.broker.redis.wire import Argument, Failed, Reply, Wire, settler
from keepwire.limits.budget import Budget
from keepwire.net.scheduler import Scheduler
from keepwire.net.share import Share

# A call fills the window with its own size, and with an allowance for Redis's time or for a large reply.
# A script's time grows with its arguments. A full window takes Redis about 2 ms.
_WINDOW, _COMMAND, _ARGUMENT, _LARGE_REPLY = 512 * 1024, 2048, 1536, 160 * 1024
_OVERHEAD = 400  # Bytes of memory for a waiting call or message, beyond its own.


class Lane:
    def __init__(self, wire: Wire, share: Share, budget: Budget[str]) -> None:
        self._wire, self._share, self._budget = wire, share, budget
        self._held: deque[tuple[Reply, bytes, int, bool]] = deque()
        self._in_flight = 0
        self._unhandled = 0

    @property
    def idle(self) -> bool:
        return not (self._held or self._in_flight or self._unhandled)

    def has_room(self, size: int) -> bool:
        """For what may be refused or dropped. Everything else is bounded by the app's tables."""
        return self.idle or self._budget.admits(self._share.name, size)

    def call(self, reply: Reply, *command: Argument, large: bool = False) -> None:
        """A SUBSCRIBE or UNSUBSCRIBE must name exactly one topic. `large` is about the reply."""
        packed = pack_command(command)  # type: ignore[arg-type]
        weight = len(packed) + _LARGE_REPLY * large
        weight += _ARGUMENT * len(command) if command[0] == "EVALSHA" else _COMMAND
        if not self._wire.open and self.idle:
            reply(Failed(self._wire.cause))
        elif self._held or self._in_flight >= _WINDOW:
            self._held.append((reply, packed, weight, large))
            self._budget.add(self._share.name, len(packed) + _OVERHEAD)
        else:
            self._send(reply, packed, weight, large)

    def ask(self, *command: Argument) -> "asyncio.Future[Any]":
        future = asyncio.get_running_loop().create_future()
        self.call(settler(future), *command)
        return future

    def receive(self, handle: Callable[[], None], size: int = 0) -> None:
        self._unhandled += 1
        self._budget.add(self._share.name, size + _OVERHEAD)
        self._share.soon(partial(self._handle, handle, size + _OVERHEAD))

    def _send(self, reply: Reply, packed: bytes, weight: int, large: bool) -> None:
        self._in_flight += weight
        self._wire.send(partial(self._answered, reply, weight, large), packed)

    def _answered(self, reply: Reply, weight: int, large: bool, answer: Any) -> None:
        # A large reply keeps its place until it is handled, or they could pile up here instead of in Redis.
        self._in_flight -= 0 if large else weight
        self.receive(partial(self._reply, reply, answer, weight if large else 0))
        if self._held and self._wire.open:
            self._send_held()

    def _reply(self, reply: Reply, answer: Any, weight: int) -> None:
        self._in_flight -= weight
        if self._held:
            self._send_held()
        reply(answer)

    def _send_held(self) -> None:
        """On a wire that is lost, they fail one after another."""
        while self._held and self._in_flight < _WINDOW:
            reply, packed, weight, large = self._held.popleft()
            self._budget.add(self._share.name, -len(packed) - _OVERHEAD)
            self._send(reply, packed, weight, large)
            if not self._wire.open:
                return

    def _handle(self, handle: Callable[[], None], size: int) -> None:
        self._unhandled -= 1
        self._budget.add(self._share.name, -size)
        try:
            handle()
        except Exception as error:
            self._wire.drop(repr(error))  # Starting afresh puts any state right.
            raise


class Lanes:
    """The lanes of one wire. An app that changes account keeps its lane, and so its order, until idle."""

    def __init__(
        self, wire: Wire, scheduler: Scheduler, budget: Budget[str], owner_of: Callable[[str], str]
    ) -> None:
        self._wire, self._scheduler, self._budget, self._owner_of = wire, scheduler, budget, owner_of
        self._by_owner: dict[str, Lane] = {}
        self._by_app: dict[str, Lane] = {}

    def __getitem__(self, app_id: str) -> Lane:
        if (lane := self._by_app.get(app_id)) is None:
            if (lane := self._by_owner.get(owner := self._owner_of(app_id))) is None:
                lane = self._by_owner[owner] = Lane(self._wire, self._scheduler.share_of(owner), self._budget)
            self._by_app[app_id] = lane
        return lane

    @property
    def idle(self) -> bool:
        return self._wire.idle and all(lane.idle for lane in self._by_owner.values())

    def forget_idle(self) -> None:
        self._by_app = {app_id: lane for app_id, lane in self._by_app.items() if not lane.idle}
        self._by_owner = {owner: lane for owner, lane in self._by_owner.items() if not lane.idle}

    async def settle(self) -> None:
        """Returns once every call so far has been answered, and its answer handled. Raises Failed."""
        lanes = [lane for lane in self._by_owner.values() if not lane.idle]
        await asyncio.gather(self._wire.ask("PING"), *(lane.ask("PING") for lane in lanes))
