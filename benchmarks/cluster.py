"""Two nodes against one, and then many connections on four workers.

Redis and every node share the server's core. With two nodes, events are published on one and read on the
other. `--connections 0` leaves out the last part.
"""

import gc
from dataclasses import replace
from statistics import median

import uvloop

from benchmarks.rig import (
    ON_SERVER_CORE,
    PinnedServer,
    Scorecard,
    alternating,
    begin,
    median_ratio,
    show,
    show_rounds,
)
from benchmarks.shapes.client import Client, Shape
from keepwire.tools.bench.load import Load
from keepwire.tools.bench.pool import LoadPool, total
from keepwire.tools.bench.usage import usage_of
from tests.support.redis import Redis

WORKERS = LOAD_PROCESSES = 4
FANOUT = 100


async def one_latency_round(publisher, reader, options):
    async with Load(reader.target(), publish_to=publisher.target()) as load:
        await load.grow(options.subscribers)
        gc.freeze()
        load.take()
        await load.run(options.seconds, options.subscribers / options.rate)
        return load.take()


def compare_latency(routes, options, card):
    tallies = {name: [] for name in routes}
    for name in alternating(list(routes), options.rounds):
        tallies[name].append(uvloop.run(one_latency_round(*routes[name], options)))
    card.faultless(total(tally for rounds in tallies.values() for tally in rounds))
    one, two = ([tally.latency.ms(50) for tally in rounds] for rounds in tallies.values())
    show_rounds("median latency on one node, ms", one)
    show_rounds("median latency across two nodes, ms", two)
    card.at_most("added, ms", median(b - a for a, b in zip(one, two, strict=True)), 2)


def compare_bursts(routes, options, card):
    shape = Shape(options.subscribers, 1, rate=0, seconds=options.seconds, publishers=16)
    rates = {name: [] for name in routes}
    for name in alternating(list(routes), options.rounds):
        publisher, reader = routes[name]
        with Client(shape, reader.port, publisher.port) as client:
            rates[name].append(client.run().deliveries_a_second)
    show_rounds("burst on one node, deliveries a second", rates["one"])
    show_rounds("burst across two nodes, deliveries a second", rates["two"])
    card.at_least("ratio", median_ratio(rates["two"], rates["one"]), 0.5)


def hold_many(server, options, card):
    target = replace(server.target(), sources=tuple(f"127.0.0.{n}" for n in range(1, 9)))
    with LoadPool(target, LOAD_PROCESSES, timeout=30) as pool:
        tally = total(pool.grow(options.connections // FANOUT, FANOUT, rate=2000))
        tally.forget_strain()
        tally.add(total(pool.run(options.hold, interval=min(5, options.hold))))
        card.faultless(tally)
        card.at_least(f"connections held on {WORKERS} workers", pool.active, options.connections)
        show_rounds("sockets on each worker", [server.worker_stats(n)["sockets"] for n in range(WORKERS)])
        show("p99, ms", tally.latency.ms(99) or 0)
        show("memory of all the server's processes, MB", usage_of(server.process.pid).memory / 2**20)


if __name__ == "__main__":
    options = begin(
        __doc__, subscribers=1000, rate=1000, seconds=4.0, rounds=5, connections=60_000, hold=20.0
    )
    card = Scorecard()
    with (
        Redis(wrapper=ON_SERVER_CORE) as redis,
        PinnedServer() as alone,
        PinnedServer(redis=redis.url) as first,
        PinnedServer(redis=redis.url) as second,
    ):
        routes = {"one": (alone, alone), "two": (first, second)}
        compare_latency(routes, options, card)
        compare_bursts(routes, options, card)
    if options.connections:
        print()
        with Redis(wrapper=ON_SERVER_CORE) as redis, PinnedServer(redis=redis.url, workers=WORKERS) as server:
            hold_many(server, options, card)
    card.exit()
