"""Replacements in a row through the holder, under load: TERM to the server, and then a new start."""

import asyncio
import gc
import time
from datetime import datetime
from statistics import median

import psutil
import uvloop

from benchmarks.rig import ON_SERVER_CORE, PinnedServer, Scorecard, begin, show, show_rounds
from benchmarks.upgrade import FANOUT, FOR_EVER, PROBE_INTERVAL
from keepwire.tools.bench.load import Load
from tests.support.holder import Holder


def replace(server):
    """Returns the new server's start time: from its launch until its worker reads again."""
    server.process.terminate()
    assert server.process.wait() == 0  # Without a timeout, which would poll.
    launched = time.time()
    server.spawn()
    time.sleep(1.5)  # Asking for its status would take time from it.
    server.wait_ready()
    *_, took = (each for each in server.log_records() if each["message"] == "took the held connections")
    return datetime.fromisoformat(took["time"]).timestamp() - launched


async def measure(server, holder, options, card):
    starts, gaps, sizes = [], [], [psutil.Process(holder.process.pid).memory_info().rss / 2**20]
    async with Load(server.target()) as load:
        await load.grow(options.connections // FANOUT, FANOUT)
        crowd = list(load.channels)
        probe = await load.subscribe(load.add_channel())
        gc.freeze()
        traffic = asyncio.gather(
            load.schedule(FOR_EVER, len(crowd) / (options.rate - 1 / PROBE_INTERVAL), crowd),
            load.schedule(FOR_EVER, PROBE_INTERVAL, [probe.channel]),
        )
        await asyncio.sleep(2)
        for _ in range(options.replacements):
            probe.longest_gap = 0
            starts.append(await asyncio.to_thread(replace, server) * 1000)
            gaps.append(probe.longest_gap * 1000)
            sizes.append(psutil.Process(holder.process.pid).memory_info().rss / 2**20)
        traffic.cancel()
        await asyncio.gather(traffic, return_exceptions=True)
        await load.settle()
        card.faultless(load.take())

    beyond = [gap - start for gap, start in zip(gaps, starts, strict=True)]
    show_rounds("start of the new server, ms", [round(each) for each in starts])
    show_rounds("gap that a client sees, ms", [round(each) for each in gaps])
    show("median gap beyond the start, ms", median(beyond))
    card.at_most("median start, ms", median(starts), 1000)
    card.at_most("longest gap beyond the start, ms", max(beyond), 200)
    card.at_most(f"holder's resident memory while empty, MB ({sizes[0]:.1f} at first)", max(sizes), 15)


if __name__ == "__main__":
    options, card = begin(__doc__, connections=10_000, rate=1000, replacements=30, tls=False), Scorecard()
    with PinnedServer(options.tls) as server, Holder(server, wrapper=ON_SERVER_CORE) as holder:
        uvloop.run(measure(server, holder, options, card))
    card.exit()
