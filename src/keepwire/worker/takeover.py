"""A new worker takes the connections: from the old worker in an upgrade, or from the holder at a start."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from keepwire.child import Child
from keepwire.holder import MAX_HOLD_TIME
from keepwire.logs import log
from keepwire.system.handover import End, Taker
from keepwire.worker.held import HeldRestore
from keepwire.worker.node import Node
from keepwire.worker.records import FORMATS
from keepwire.worker.restore import Restore

_CATCH_UP_SECONDS = 2.0


async def take_over(node: Node, end: End) -> None:
    """Returns once the node owns every connection, and serves."""
    taker, restore = Taker(end, node.settings.start_timeout), Restore(node)
    with _taking(node, [taker]):
        taker.greet(FORMATS, {"capacity": node.ports.listeners[0].capacity, "tls": bool(node.ports.tls)})
        await node.broker.handover.prepare()
        batches, final = taker.batches(), False
        while not final:
            state, fds, final = await asyncio.to_thread(next, batches)  # Meanwhile Redis must be read.
            await restore.apply(state, fds, final)
        restore.finish()
    node.broker.handover.take_over()
    node.webhooks.start(resumed=True)
    node.start(paused_for=monotonic() - restore.paused_at)
    restore.resume()


async def take_back(node: Node, child: Child) -> None:
    """Likewise. With fewer workers than before it gets several workers' state, and with more perhaps none."""
    takers = {index: Taker(End(*end), node.settings.start_timeout) for index, end in child.held or ()}
    restores: dict[int, HeldRestore] = {}
    with _taking(node, list(takers.values())):
        node.broker.handover.prepare_to_return()
        for index, taker in sorted(takers.items()):
            taker.greet(FORMATS, {})
            restores[index] = HeldRestore(node, list(taker.batches()), is_own=index == child.index)
        loaded_at = monotonic()
        await child.wait_for_order("loaded")
    for restore in restores.values():
        restore.close_unusable()
    node.webhooks.start(resumed=any(each.is_whole for each in restores.values()))
    for index in restores.keys() - {child.index}:
        node.webhooks.adopt_journal(index)
    for restore in restores.values():
        restore.resume()
    await node.broker.handover.rejoin()
    await child.wait_for_order("rejoined")
    node.start(paused_for=monotonic() - loaded_at)
    if restores:
        pause = monotonic() - min(each.paused_at for each in restores.values())
        node.gateway.catch_up(min(pause, MAX_HOLD_TIME), _CATCH_UP_SECONDS)
        log.info("took the held connections", connections=len(node.reactor.streams), pause=round(pause, 3))
    if any(each.is_foreign for each in restores.values()):
        log.warning("draining the held connections, since redis has been turned on or off")
        node.start_dismissing("the server's settings have changed; connect again")


@contextmanager
def _taking(node: Node, takers: list[Taker]) -> Iterator[None]:
    """Commits at the end of the block."""
    try:
        yield
        for taker in takers:
            taker.commit()
    except Exception as error:
        for stream in tuple(node.reactor.streams.by_fd.values()):
            stream.detach()  # Which drops its keys, so that nothing can be written while we exit.
        for taker in takers:
            taker.fail(f"the new worker cannot load the state: {error}")
        raise
    finally:
        for taker in takers:
            taker.close()
