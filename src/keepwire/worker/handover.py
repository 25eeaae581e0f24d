"""A worker gives all that it has to its successor, or to the holder. The keeper sets the pace."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, NoReturn

from keepwire.child import Child
from keepwire.logs import log
from keepwire.system.errors import UpgradeError
from keepwire.system.giver import Giver
from keepwire.system.handover import End
from keepwire.worker.capture import Capture
from keepwire.worker.node import Node
from keepwire.worker.records import FORMATS

_FREEZE_SECONDS = 2.0


class _Refused(UpgradeError):
    """The new worker will end because of this, and its own last words are beside the point."""


class Giving:
    """Obeys the keeper's orders: prepare or hold, then pause (for a hold), and commit or abort."""

    def __init__(self, node: Node, child: Child) -> None:
        self._node = node
        self._child = child
        self._attempt: asyncio.Task[None] | None = None
        self._pause, self._commit = asyncio.Event(), asyncio.Event()

    def on_order(self, order: dict[str, Any], fds: list[int]) -> None:
        match order["kind"]:
            case "prepare" | "hold" as kind:
                self._pause, self._commit = asyncio.Event(), asyncio.Event()
                steps = self._upgrade if kind == "prepare" else self._hold
                self._attempt = asyncio.create_task(self._give(steps, Giver(End(*fds)), self._attempt))
            case "pause":
                self._pause.set()
            case "commit":
                self._commit.set()
            case "abort" if self._attempt:
                self._attempt.cancel()

    async def abort(self) -> None:
        if self._attempt:
            self._attempt.cancel()
            await asyncio.wait([self._attempt])

    async def _give(
        self, steps: Callable[[Giver], Awaitable[None]], giver: Giver, earlier: "asyncio.Task[None] | None"
    ) -> None:
        node = self._node
        try:
            if earlier:
                await asyncio.wait([earlier])
            node.broker.handover.begin()
            await steps(giver)
        except Exception as error:  # noqa: BLE001 - whatever went wrong, we must go on serving
            if not isinstance(error, UpgradeError | TimeoutError):
                log.exception("cannot hand over")
            cause = str(error) or "timed out while getting ready to commit"
            refused = isinstance(error, _Refused)
            self._child.tell("failed", error=cause, refused=refused, holding=steps == self._hold)
        finally:
            self._leave_unless_owner(giver)
            giver.close()
            node.broker.handover.cancel()
            node.webhooks.resume()
            self._thaw()

    async def _upgrade(self, giver: Giver) -> NoReturn:
        node = self._node
        successor = (await giver.greet(FORMATS)).info
        self._check_successor(successor)
        capture = Capture(node)
        await self._copy(giver, capture)
        self._child.tell("prepared")
        await self._commit.wait()
        await node.webhooks.settle(1.0)
        await node.webhooks.pause()
        async with asyncio.timeout(_FREEZE_SECONDS * 2):
            paused_at = await self._stop_reading(giver, capture)
            await node.broker.handover.freeze()
            await self._fall_idle()
        self._check_successor(successor)
        # One step, with no await: whatever were sealed after the capture would repeat a nonce.
        giver.finish(*capture.final(paused_at), timeout=_FREEZE_SECONDS)
        self._retire(paused_at, linger=0.1)  # Closing every descriptor takes CPU that the new worker needs.

    async def _hold(self, giver: Giver) -> NoReturn:
        """Perhaps nobody will come for the state, so what belongs on the disk goes there too."""
        node, handover, capture = self._node, self._node.broker.handover, Capture(self._node)
        async with asyncio.timeout(_FREEZE_SECONDS) as limit:  # For each batch, to leave time for a drain.
            hold_time = (await giver.greet(FORMATS)).info["hold_time"]
            for state, fds in capture.slices():
                await giver.copy(state, fds)
                limit.reschedule(node.scheduler.loop.time() + _FREEZE_SECONDS)
        await node.webhooks.settle(1.0)
        self._child.tell("prepared")
        await self._pause.wait()
        async with asyncio.timeout(_FREEZE_SECONDS):
            await handover.prepare_to_hold()
            paused_at = await self._stop_reading(giver, capture)
            await self._fall_idle()
        self._child.tell("paused")
        await self._commit.wait()
        async with asyncio.timeout(_FREEZE_SECONDS):
            await handover.freeze_to_hold(hold_time)
            await self._fall_idle()
            await node.webhooks.pause()
            await self._fall_idle()
        giver.finish(*capture.final(paused_at), timeout=_FREEZE_SECONDS)
        handover.held()
        node.meter.flush()
        self._retire(paused_at)

    def _check_successor(self, info: dict[str, Any]) -> None:
        tls = self._node.ports.tls
        if len(self._node.reactor.streams) > info["capacity"]:
            raise _Refused(
                f"the new worker's descriptor limit has room for only {info['capacity']} connections"
            )
        if tls and not info.get("tls") and (count := tls.connections):
            raise _Refused(
                f"the new worker has no TLS, and TLS connections are open ({count}); restart instead"
            )

    @staticmethod
    def _leave_unless_owner(giver: Giver) -> None:
        """Whatever went wrong after a commit, or in asking about one, this process must not write again."""
        owner = False
        try:
            owner = giver.abort()
        finally:
            if not owner:
                os._exit(1)

    @staticmethod
    async def _copy(giver: Giver, capture: Capture) -> None:
        for state, fds in capture.slices():
            await giver.copy(state, fds)

    async def _stop_reading(self, giver: Giver, capture: Capture) -> float:
        """Sends the changes first. In a cluster, the new worker must know every channel before the freeze."""
        node = self._node
        if tls := node.ports.tls:
            await tls.pause()
        await self._copy(giver, capture)
        node.hub.deferring = True
        if node.settings.redis:
            while node.hub.joins_under_way:
                await asyncio.sleep(0.001)
            await self._copy(giver, capture)
        node.pause()
        return node.scheduler.paused_at

    async def _fall_idle(self) -> None:
        while not self._node.idle:
            await asyncio.sleep(0.001)

    def _thaw(self) -> None:
        node = self._node
        if not node.scheduler.running:
            node.start(paused_for=_FREEZE_SECONDS)
        if node.ports.tls:
            node.ports.tls.resume()
        if node.hub.deferring:
            node.hub.deferring = False
            node.reactor.resume_input()

    def _retire(self, paused_at: float, linger: float = 0.0) -> NoReturn:
        """Never returns to the loop: the sockets are no longer ours to touch."""
        pause_ms = round((monotonic() - paused_at) * 1000, 1)
        self._child.tell("retired", connections=len(self._node.reactor.streams), pause_ms=pause_ms)
        time.sleep(linger)
        log.flush()
        os._exit(0)
