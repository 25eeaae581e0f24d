"""`keepwire bench` at full length with the console open (about 20 minutes), then the most that a core
sustains. `--steps ''` leaves out the first part, and `--seconds 0` the second."""

import gc
import json
import subprocess

import uvloop

from benchmarks.dashboard import open_consoles
from benchmarks.rig import PinnedServer, Scorecard, begin, show
from keepwire.tools.bench.load import Load
from tests.support.server import APP, KEEPWIRE

P99_LIMIT_MS = 50


def run_the_command(server, options, card):
    result = server.folder / "bench.json"
    flags = (
        f"--host {server.address} --app-id {APP.id} --app-key {APP.key} --app-secret {APP.secret} "
        f"--steps {options.steps} --step-dur {options.step_dur} --conn-rate 100 --pub-interval 60s "
        f"--pid {server.process.pid}"
    )
    subprocess.run([KEEPWIRE, "bench", *flags.split(), "--json", result], check=False)
    steps = json.loads(result.read_text())["steps"]
    card.at_least("pairs held", steps[-1]["figures"]["active"], int(options.steps.split(",")[-1]))
    card.at_most("errors", sum(failure["count"] for step in steps for failure in step["failures"]), 0)


async def find_the_most(server, channels, fanout, rate, seconds):
    """Doubles the rate of publishes until a trial fails, then narrows it down to a twentieth."""
    print(f"\n{channels:,} channels with {fanout:,} subscribers each")
    good, bad, limit = 0, None, None
    async with Load(server.target()) as load:
        while rate >= 1 and (bad is None or bad - good > bad / 20):
            await load.grow(channels, fanout)
            gc.freeze()
            load.take()
            await load.run(seconds, channels / rate)
            tally = load.take()
            p99, errors = tally.latency.ms(99), tally.failures.total()
            print(f"  {rate:>8,.0f} a second: p99 {p99} ms, {errors} errors. {tally.strain or ''}")
            if tally.received and p99 < P99_LIMIT_MS and not errors:
                good = rate
            else:
                bad, limit = rate, tally.strain
            rate = rate * 2 if bad is None else (good + bad) / 2
    show(f"publishes a second at a p99 under {P99_LIMIT_MS} ms", round(good))
    show("deliveries a second", round(good * fanout))
    if limit:
        print(f"  This is a lower bound: in the last trial that failed, {limit}.")


if __name__ == "__main__":
    options = begin(__doc__, steps="10,50,100,500,1000,5000", step_dur="3m", connections=5000, seconds=8.0)
    card = Scorecard()
    with PinnedServer() as server, open_consoles(server, [APP.id]) as statuses:
        if options.steps:
            run_the_command(server, options, card)
        if options.seconds:
            uvloop.run(find_the_most(server, options.connections, 1, 2000, options.seconds))
            uvloop.run(find_the_most(server, 50, options.connections // 50, 250, options.seconds))
    card.at_least("console requests answered", statuses[200], max(1, statuses.total()))
    card.exit()
