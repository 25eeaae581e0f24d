"""Both statistics routes are polled on a fixed schedule while connections churn and events flow."""

import asyncio
import json
import time
from functools import partial

import uvloop

from benchmarks.rig import PinnedServer, Scorecard, begin, show
from keepwire.tools.bench.drills.calls import Calls, Http
from keepwire.tools.bench.drills.traffic import churn, in_background
from keepwire.tools.bench.load import Load, sleep_until
from tests.support.server import ADMIN_TOKEN

CHANNELS = 100


async def poll(ask, rate, seconds):
    """Asks on time, whether or not earlier polls have been answered."""
    calls, start = Calls(), time.monotonic()
    async with asyncio.TaskGroup() as polls:
        for number in range(rate * seconds):
            await sleep_until(due := start + number / rate)
            polls.create_task(calls.time(ask(), due))
    return calls


async def measure(server, options, card):
    async with Load(server.target()) as load, Load(server.target()) as visitors, Http(10) as http:
        routes = {
            "/apps/{id}/stats": partial(load.api.request, "GET", "stats"),
            "/stats": partial(http.request, f"http://{server.console_address}/stats", ADMIN_TOKEN),
        }
        await load.grow(CHANNELS, options.connections // CHANNELS)
        for _ in range(CHANNELS):
            visitors.add_channel()
        async with in_background(churn(visitors, options.churn)):
            *polled, _ = await asyncio.gather(
                *(poll(ask, options.polls, options.seconds) for ask in routes.values()),
                load.run(options.seconds, 5),
            )
        await asyncio.sleep(1)  # For the last visitors' sockets to be seen closing.

        for (name, ask), calls in zip(routes.items(), polled, strict=True):
            card.at_least(f"{name}: polls answered", calls.succeeded, options.polls * options.seconds)
            show(f"{name}: p99, ms", calls.latency.ms(99) or 0)
            figures = json.loads((await ask()).body)
            error = abs(figures.get("totals", figures)["connections"] - load.active)
            card.at_most(f"{name}: error in the count of connections afterwards", error, 0)
        show("connections that came and went", visitors.tally.connected)
        card.at_most("of those, refused", visitors.tally.failed("connect"), 0)
        tally = load.take()
        show("delivery p99, ms", tally.latency.ms(99))
        card.faultless(tally)


if __name__ == "__main__":
    options, card = begin(__doc__, connections=5000, churn=500, polls=100, seconds=30), Scorecard()
    with PinnedServer() as server:
        uvloop.run(measure(server, options, card))
    card.exit()
