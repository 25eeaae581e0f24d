"""What one process of `keepwire bench` can drive and check."""

from benchmarks.rig import PinnedServer, Scorecard, begin, show
from keepwire.tools.bench.pool import LoadPool, total

if __name__ == "__main__":
    options = begin(__doc__, connections=15_000, channels=15, deliveries=210_000, seconds=20.0)
    card = Scorecard()
    with PinnedServer() as server, LoadPool(server.target(), processes=1) as pool:
        ramp = total(pool.grow(options.channels, options.connections // options.channels))
        card.at_most("failed connects", ramp.failures.total(), 0)
        tally = total(pool.run(options.seconds, interval=options.connections / options.deliveries))
        card.faultless(tally)
        card.at_least("connections", pool.active, 15_000)
        card.at_least("deliveries checked a second", tally.received / tally.seconds, 200_000)
        show("the tester's CPU for a delivery, µs", tally.cpu_seconds * 1e6 / max(1, tally.received))
        show("p99, ms", tally.latency.ms(99) or 0)
    card.exit()
