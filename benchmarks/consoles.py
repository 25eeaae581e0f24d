"""Delivery latency across many apps, with consoles open and with none."""

import asyncio
import gc
from collections import Counter
from contextlib import nullcontext

import uvloop

from benchmarks.dashboard import TAP_CLOSES_AFTER, open_consoles
from benchmarks.rig import PinnedServer, Scorecard, alternating, begin, median_ratio, show_rounds
from keepwire.tools.bench.load import Load
from keepwire.tools.bench.pool import total
from tests.support.api import App


async def measure(server, apps, options, card):
    p99, tallies, statuses = {"none": [], "open": []}, [], Counter()
    watched = [app.id for app in apps[: options.consoles]]
    async with Load(server.target()) as load:
        for app in apps:
            load.add_channel(app=server.target(app))
        await load.grow(len(apps), options.connections // len(apps))
        gc.freeze()
        await load.run(2, len(apps) / options.rate)
        for arm in alternating(list(p99), options.rounds):
            with open_consoles(server, watched) if arm == "open" else nullcontext() as answers:
                await asyncio.sleep(0.1)
                tallies.append(load.take())
                tallies[-1].forget_strain()
                await load.run(options.seconds, len(apps) / options.rate)
                tallies.append(load.take())
            p99[arm].append(tallies[-1].latency.ms(99))
            if arm == "open":
                statuses += answers
                await asyncio.sleep(TAP_CLOSES_AFTER)

    card.faultless(total(tallies))
    card.at_least("console requests answered", statuses[200], max(1, statuses.total()))
    show_rounds("p99 with no console, ms", p99["none"])
    show_rounds(f"p99 with {options.consoles} consoles, ms", p99["open"])
    card.at_most("p99 ratio", median_ratio(p99["open"], p99["none"]), 1.2)


if __name__ == "__main__":
    options = begin(__doc__, apps=1000, connections=10_000, consoles=10, rate=1000, seconds=12.0, rounds=5)
    card, apps = Scorecard(), [App.numbered(number + 1) for number in range(options.apps)]
    with PinnedServer(apps=[app.config() for app in apps]) as server:
        uvloop.run(measure(server, apps, options, card))
    card.exit()
