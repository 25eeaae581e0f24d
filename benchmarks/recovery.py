"""Every client resumes at once, far behind. Then the cost of history to a publisher that goes flat out.

--clients 0 measures only the second.
"""

import asyncio
import time

import uvloop

from benchmarks.rig import PinnedServer, Scorecard, alternating, begin, median_ratio, show, show_rounds
from benchmarks.shapes.client import Client, Shape
from keepwire.tools.bench.load import Load
from keepwire.tools.bench.usage import usage_of
from tests.support.server import APP


async def resume_at_once(server, options, card):
    async with Load(server.target(), timeout=60) as load:
        positions = {}
        for number in range(options.channels):
            channel = load.add_channel(f"kept-room-{number}")
            load.publish(channel)
            await load.settle()
            scout = await load.subscribe(channel)
            positions[channel] = {name: scout.acknowledgement[name] for name in ("epoch", "seq")}
            scout.close()
        for _ in range(options.behind):
            for channel in load.channels:
                load.publish(channel)
            await load.settle()

        card.at_most("failures before the resume", load.take().failures.total(), 0)
        start, before = time.monotonic(), usage_of(server.worker_pid)
        places = [load.channels[number % options.channels] for number in range(options.clients)]
        clients = await asyncio.gather(*(load.subscribe(c, after=1, resume=positions[c]) for c in places))
        await load.settle()
        seconds, tally = time.monotonic() - start, load.take()

    tally.expected = options.clients * options.behind
    card.faultless(tally)
    recovered = sum(client.acknowledgement.get("recovered", False) for client in clients)
    card.at_least("clients told that they recovered", recovered, options.clients)
    card.at_most("seconds until the last had every event", seconds, 10)
    show("CPU seconds of the worker", usage_of(server.worker_pid).cpu_seconds - before.cpu_seconds)
    show("CPU seconds of the clients", tally.cpu_seconds)


def publish_flat_out(server, options, card):
    shape = Shape(options.channels, options.channels, rate=0, seconds=options.seconds, publishers=16)
    rates = {"plain-": [], "kept-": []}
    for prefix in alternating(list(rates), options.rounds):
        with Client(shape._replace(prefix=prefix), server.port) as client:
            rates[prefix].append(client.run().publishes_a_second)
    show_rounds("publishes a second without history", rates["plain-"])
    show_rounds("publishes a second with history", rates["kept-"])
    card.at_least("ratio", median_ratio(rates["kept-"], rates["plain-"]), 0.75)


if __name__ == "__main__":
    options = begin(__doc__, clients=10_000, channels=100, behind=100, seconds=2.0, rounds=7)
    card = Scorecard()
    with PinnedServer(apps=[APP.config(channels=[{"match": "kept-*", "history": 1000}])]) as server:
        if options.clients:
            uvloop.run(resume_at_once(server, options, card))
        publish_flat_out(server, options, card)
    card.exit()
