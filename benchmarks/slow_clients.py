"""Subscribers on one channel, a tenth of which stop reading. The others must not notice."""

import asyncio
from pathlib import Path

import uvloop

from benchmarks.rig import PinnedServer, Scorecard, alternating, begin, median_ratio, show, show_rounds
from keepwire.settings.server import Settings
from keepwire.tools.bench.load import Load
from keepwire.tools.bench.pool import total
from keepwire.tools.bench.usage import usage_of

KB, MB = 2**10, 2**20
OUTBOX = Settings().outbox_size
KERNEL_QUEUE = (16 + 64) * KB  # TCP_NOTSENT_LOWAT, and the segment that crosses it.


async def one_round(load, options, stalls):
    await load.grow(1, options.subscribers)
    stalled = list(load.subscribers())[:stalls]
    for subscriber in stalled:
        subscriber.transport.pause_reading()
    load.tally.forget_strain()
    await load.schedule(options.seconds, 1 / options.rate)
    for subscriber in stalled:
        subscriber.close()
    await load.settle()
    tally = load.take()
    tally.expected -= stalls * tally.published
    return tally


def kernel_queues(port):
    """The bytes that each of the server's sockets has waiting to be sent."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return [int(row[4].partition(":")[0], 16) for row in rows if row[1].endswith(f":{port:04X}")]


async def peaks_during(task, server):
    def sample():
        queues = kernel_queues(server.port)
        return usage_of(worker).memory, server.worker_stats()["outbox"]["bytes"], sum(queues), max(queues)

    worker, samples = server.worker_pid, []
    while not task.done():
        samples.append(await asyncio.to_thread(sample))
        await asyncio.sleep(0.2)
    return [max(column) for column in zip(*samples, strict=True)]


async def measure(server, options, card):
    stalls = options.subscribers // 10
    async with Load(server.target(), size=options.size) as load:
        # Memory has a round of its own, since sampling it would show in the latency.
        await load.grow(1, options.subscribers)
        before = usage_of(server.worker_pid).memory
        first = asyncio.create_task(one_round(load, options, stalls))
        memory, outboxes, kernel, deepest = await peaks_during(first, server)
        tallies, p99 = [first.result()], {0: [], stalls: []}
        for arm in alternating(list(p99), options.rounds):
            tallies.append(await one_round(load, options, arm))
            p99[arm].append(tallies[-1].latency.ms(99))

    card.faultless(total(tallies))
    evicted = server.worker_stats()["apps"][0]["counters"]["slow_disconnects"]
    card.at_least("stalled clients that filled their outbox", evicted, stalls * (options.rounds + 1))
    show_rounds("p99 without stalls, ms", p99[0])
    show_rounds("p99 of the others with stalls, ms", p99[stalls])
    card.at_most("p99 ratio", median_ratio(p99[stalls], p99[0]), 1.2)
    card.at_most("peak of all outboxes, MB", outboxes / MB, stalls * OUTBOX / MB)
    card.at_most("peak growth of the worker, MB", (memory - before) / MB, stalls * OUTBOX / MB)
    card.at_most("peak of one socket's kernel queue, KB", deepest / KB, KERNEL_QUEUE / KB)
    show("peak of all kernel queues, MB", kernel / MB)


if __name__ == "__main__":
    # 200 KB a second fills an outbox before the write timeout would close the socket.
    options = begin(__doc__, subscribers=1000, rate=40.0, size=5000, seconds=8.0, rounds=7)
    card = Scorecard()
    with PinnedServer() as server:
        uvloop.run(measure(server, options, card))
    card.exit()
