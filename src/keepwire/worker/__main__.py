"""A worker, as the keeper starts it. It imports all that it will ever need now: its files may go later."""

import asyncio
import gc
import os
import sys

import uvloop

from keepwire import __version__
from keepwire.child import Child
from keepwire.logs import log
from keepwire.system.control import serve_control
from keepwire.system.handover import End
from keepwire.system.memory import trim_heap
from keepwire.system.sockets import grow_descriptor_table
from keepwire.worker.handover import Giving
from keepwire.worker.heap import Heap
from keepwire.worker.node import Node
from keepwire.worker.selftest import self_test
from keepwire.worker.takeover import take_back, take_over


async def _work(child: Child) -> None:
    if child.handover or child.held:
        await self_test(child.settings)
    node = Node(child.settings, child.index, child.listeners["public"], child.listeners.get("tls", ()))
    heap = Heap(node.scheduler)
    if child.handover:
        await take_over(node, End(*child.handover))
    elif child.held is not None:
        await take_back(node, child)
    else:
        await node.open()
    gc.freeze()
    if not (child.handover or child.held):  # No client is waiting.
        trim_heap()
    node.heap = heap
    log.info("serving", version=__version__, pid=os.getpid(), send_path=node.scheduler.send_path)

    giving = Giving(node, child)
    admin = asyncio.create_task(serve_control(child.listeners["admin"][0], node.admin.answer))
    await child.serve(giving.on_order)
    await giving.abort()
    await node.drain()
    admin.cancel()
    log.flush()
    os._exit(0)  # Taking every object apart could outlast the grace period.


def main() -> None:
    # Or a busy loop keeps the disk's thread waiting for the GIL, 5 ms at a time and often for each commit.
    sys.setswitchinterval(0.0001)
    grow_descriptor_table()
    uvloop.run(_work(Child.from_keeper()))


if __name__ == "__main__":
    main()
