"""/stats and /metrics with very many apps in use: on an idle core, and on one that busy programs share."""

import subprocess
import sys
import time
from contextlib import ExitStack
from urllib.error import HTTPError

import uvloop

from benchmarks.rig import ON_SERVER_CORE, PinnedServer, Scorecard, begin, show_rounds
from tests.support.api import App


async def use(server, apps):
    for app in apps:
        await server.api(app).publish("news")


def read(server, path):
    """The seconds that it took, and whether the worker's figures were in the answer."""
    began = time.monotonic()
    try:
        is_whole = 'keepwire_worker_up{worker="worker-0"} 0' not in server.console_get(path)
    except HTTPError:
        is_whole = False
    return time.monotonic() - began, is_whole


def measure(server, options, card, load):
    for path in ("/stats", "/metrics"):
        readings = []
        for _ in range(options.rounds):
            time.sleep(1.1)  # Past the rest that the console gives the worker.
            readings.append(read(server, path))
        show_rounds(f"{path}, {load}, s", times := [seconds for seconds, _ in readings])
        card.at_most(f"{path}, {load}: the slowest, s", max(times), 2)
        card.at_least(f"{path}, {load}: whole answers", sum(whole for _, whole in readings), options.rounds)


if __name__ == "__main__":
    options, card = begin(__doc__, apps=10_000, busy=1, rounds=5), Scorecard()
    apps = [App.numbered(number + 1) for number in range(options.apps)]
    with PinnedServer(apps=[app.config() for app in apps]) as server, ExitStack() as stack:
        uvloop.run(use(server, apps))
        measure(server, options, card, "idle")
        for _ in range(options.busy):
            spinner = stack.enter_context(
                subprocess.Popen([*ON_SERVER_CORE, sys.executable, "-c", "while 1: pass"])
            )
            stack.callback(spinner.kill)
        measure(server, options, card, "busy")
    card.exit()
