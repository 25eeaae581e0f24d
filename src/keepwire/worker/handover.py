"""The two workers of an upgrade. The keeper sets the pace."""

import asyncio
import os
import time
from time import monotonic
from typing import Any, NoReturn

from keepwire.child import Child
from keepwire.logs import log
from keepwire.system.errors import UpgradeError
from keepwire.system.handover import End, Giver, Taker
from keepwire.worker.capture import Capture
from keepwire.worker.node import Node
from keepwire.worker.records import FORMATS
from keepwire.worker.restore import Restore

_FREEZE_SECONDS = 2.0


class _Refused(UpgradeError):
    """The new worker will end because of this, and its own last words are beside the point."""


class Giving:
    """Obeys the keeper's orders to prepare, commit or abort."""

    def __init__(self, node: Node, child: Child) -> None:
        self._node = node
        self._child = child
        self._attempt: asyncio.Task[None] | None = None
        self._commit = asyncio.Event()

    def on_order(self, order: dict[str, Any], fds: list[int]) -> None:
        match order["kind"]:
            case "prepare":
                self._commit = asyncio.Event()
                self._attempt = asyncio.create_task(self._give(Giver(End(*fds)), self._attempt))
            case "commit":
                self._commit.set()
            case "abort" if self._attempt:
                self._attempt.cancel()

    async def abort(self) -> None:
        if self._attempt:
            self._attempt.cancel()
            await asyncio.wait([self._attempt])

    async def _give(self, giver: Giver, earlier: "asyncio.Task[None] | None") -> None:
        node = self._node
        try:
            if earlier:
                await asyncio.wait([earlier])
            node.broker.handover.begin()
            successor = (await giver.greet(FORMATS)).info
            self._check_successor(successor)
            capture = Capture(node)
            await self._copy(giver, capture)
            self._child.tell("prepared")
            await self._commit.wait()
            await node.webhooks.settle(1.0)
            await node.webhooks.pause()
            async with asyncio.timeout(_FREEZE_SECONDS * 2):
                if tls := node.ports.tls:
                    await tls.pause()
                await self._stop_joins(giver, capture)
                paused_at = await self._freeze()
            self._check_successor(successor)
            # One step, with no await: whatever were sealed after the capture would repeat a nonce.
            giver.finish(*capture.final(paused_at), timeout=_FREEZE_SECONDS)
            self._retire(paused_at)
        except Exception as error:  # noqa: BLE001 - whatever went wrong, we must go on serving
            if not isinstance(error, UpgradeError | TimeoutError):
                log.exception("cannot hand over")
            cause = str(error) or "timed out while the workers got ready to commit"
            self._child.tell("failed", error=cause, refused=isinstance(error, _Refused))
        finally:
            self._leave_unless_owner(giver)
            giver.close()
            node.broker.handover.cancel()
            node.webhooks.resume()
            self._thaw()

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

    async def _stop_joins(self, giver: Giver, capture: Capture) -> None:
        """Sends the changes. In a cluster, the new worker must know every channel before the freeze."""
        node = self._node
        await self._copy(giver, capture)
        node.hub.deferring = True
        if node.settings.redis:
            while node.hub.joins_under_way:
                await asyncio.sleep(0.001)
            await self._copy(giver, capture)

    async def _freeze(self) -> float:
        node, paused_at = self._node, monotonic()
        node.pause()
        await node.broker.handover.freeze()
        while not node.idle:
            await asyncio.sleep(0.001)
        return paused_at

    def _thaw(self) -> None:
        node = self._node
        if not node.scheduler.running:
            node.start(paused_for=_FREEZE_SECONDS)
        if node.ports.tls:
            node.ports.tls.resume()
        if node.hub.deferring:
            node.hub.deferring = False
            node.reactor.resume_input()

    def _retire(self, paused_at: float) -> NoReturn:
        """Never returns to the loop: the sockets are no longer ours to touch."""
        pause_ms = round((monotonic() - paused_at) * 1000, 1)
        self._child.tell("retired", connections=len(self._node.reactor.streams), pause_ms=pause_ms)
        time.sleep(0.1)  # Closing every descriptor takes CPU that the new worker needs to catch up.
        log.flush()
        os._exit(0)


async def take_over(node: Node, end: End) -> None:
    """Returns once the node owns every connection, and serves."""
    taker, restore = Taker(end, node.settings.start_timeout), Restore(node)
    try:
        taker.greet(FORMATS, {"capacity": node.ports.listeners[0].capacity, "tls": bool(node.ports.tls)})
        await node.broker.handover.prepare()
        batches, final = taker.batches(), False
        while not final:
            state, fds, final = await asyncio.to_thread(next, batches)  # Meanwhile Redis must be read.
            await restore.apply(state, fds, final)
        restore.finish()
        taker.commit()
    except Exception as error:
        for stream in tuple(node.reactor.streams.by_fd.values()):
            stream.detach()  # Which drops its keys, so that nothing can be written while we exit.
        taker.fail(f"the new worker cannot load the state: {error}")
        raise
    finally:
        taker.close()
    node.broker.handover.take_over()
    node.webhooks.start(resumed=True)
    node.start(paused_for=monotonic() - restore.paused_at)
    restore.resume()
