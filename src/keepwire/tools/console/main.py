"""The console's process, as the keeper starts it. It is always there, so it loads no web framework."""

import asyncio
import gc
import os
from concurrent.futures import ThreadPoolExecutor

from keepwire.child import Child
from keepwire.logs import log
from keepwire.system.memory import trim_heap
from keepwire.tools.console.front import Front
from keepwire.tools.console.monitor import Monitor
from keepwire.tools.console.on_demand import Dashboard
from keepwire.tools.console.port import NICENESS

_THREADS = 8  # More than the jobs that may be waiting for the store.


async def _serve(child: Child) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    dashboard = Dashboard(child)
    monitor = Monitor(child.settings, dashboard.counts)
    if (await monitor.workers.keeper_status()).get("upgrading"):  # Which must fail if any program does.
        await dashboard.try_out(monitor.answer)
    front = Front(monitor, dashboard, child.listeners["console"])
    gc.freeze()
    trim_heap()
    # Lowered only after loading, or a busy worker would slow an upgrade. Later threads inherit it.
    os.nice(NICENESS)
    async with asyncio.TaskGroup() as tasks:
        jobs = tasks.create_task(monitor.run())
        await child.serve()
        jobs.cancel()
        await front.close()


def main() -> None:
    asyncio.run(_serve(Child.from_keeper()))
    log.flush()
