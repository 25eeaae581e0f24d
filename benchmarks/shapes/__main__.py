"""Four shapes of load on keepwire and on other servers, each started afresh for every run.

steady  1,000 subscribers on one channel, 50 publishes a second: the server's CPU for a delivery
burst   the same, with 16 publishers flat out: deliveries a second
pairs   5,000 subscribers with a channel each, 16 publishers flat out: publishes a second
idle    15,000 subscribers on 15 channels: process memory (PSS) for a connection

--bun and --sockudo name those programs, as do the variables BUN and SOCKUDO. --scale shrinks the shapes.
"""

import os
import shutil
import sys
import time
from collections import defaultdict
from functools import partial
from statistics import median

import psutil

from benchmarks.rig import Scorecard, alternating, begin, median_ratio, show, show_rounds
from benchmarks.shapes import servers
from benchmarks.shapes.client import Client, RunFailed, Shape

CPU, DELIVERIES, PUBLISHES, MEMORY = "µs a delivery", "deliveries a second", "publishes a second", "KB each"
AT_REST, CLIENT_LOAD = "MB at rest", "% of the client's core in use"
SHAPES = {
    "steady": (Shape(1000, 1, rate=50, seconds=4, publishers=1), CPU),
    "burst": (Shape(1000, 1, rate=0, seconds=4, publishers=16), DELIVERIES),
    "pairs": (Shape(5000, 5000, rate=0, seconds=4, publishers=16), PUBLISHES),
    "idle": (Shape(15_000, 15, rate=20, seconds=1, publishers=1), MEMORY),
}


def cpu_seconds(family):
    # This is what clock_getcpuclockid(3) returns. /proc counts only in hundredths of a second.
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in family)


def memory_kb(family):
    return sum(process.memory_full_info().pss for process in family) / 1024


def one_run(start_server, shape):
    with start_server() as (pid, port):
        # A first connection loads code, which is no part of what each further one costs.
        with Client(shape._replace(subscribers=1, channels=1), port, prefix="first"):
            time.sleep(1)
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        at_rest = memory_kb(family)
        with Client(shape, port) as client:
            connected, cpu_before = memory_kb(family), cpu_seconds(family)
            counts = client.run()
            cpu = cpu_seconds(family) - cpu_before
    return {
        CPU: cpu * 1e6 / counts.deliveries,
        DELIVERIES: counts.deliveries_a_second,
        PUBLISHES: counts.publishes_a_second,
        MEMORY: (connected - at_rest) / shape.subscribers,
        AT_REST: at_rest / 1024,
        CLIENT_LOAD: 100 * counts.cpu_seconds / counts.seconds,
    }


def compare(name, starters, options, card):
    shape, figure = SHAPES[name]
    shape = shape._replace(
        subscribers=max(1, int(shape.subscribers * options.scale)),
        channels=max(1, int(shape.channels * options.scale)),
        seconds=options.seconds or shape.seconds,
    )
    print(f"\n{name}: {shape}")
    runs, failed = defaultdict(lambda: defaultdict(list)), set()
    for server in alternating(list(starters), options.rounds):
        try:
            for key, value in ({} if server in failed else one_run(starters[server], shape)).items():
                runs[server][key].append(value)
        except RunFailed as error:
            print(f"{server} failed this shape: {error}")
            failed.add(server)
    finished = [server for server in starters if server not in failed]
    for server in finished:
        show_rounds(f"{server}, {figure}", runs[server][figure])
        if (busy := median(runs[server][CLIENT_LOAD])) > 90:
            print(f"  the client used {busy:.0f}% of its core, so {server} may be able to do more")
    if "keepwire" not in finished:
        card.missed += "keepwire" in failed
        return
    ours = runs["keepwire"]
    for server in finished:
        if server != "keepwire":
            judge = card.at_most if figure in (CPU, MEMORY) else card.at_least
            target = 0.9 if (name, server) == ("steady", "bun") else 1.0
            judge(f"keepwire / {server}", median_ratio(ours[figure], runs[server][figure]), target)
    if name == "idle":
        card.at_most("keepwire, KB a connection", median(ours[MEMORY]), 1.4)
        card.at_most("keepwire, MB at rest", median(ours[AT_REST]), 150)
        for server in finished:
            if server != "keepwire":
                show(f"{server}, MB at rest", median(runs[server][AT_REST]))


def choose_servers(options):
    starters = {"keepwire": servers.keepwire, "aiohttp": servers.aiohttp}
    for name in ("bun", "sockudo"):
        if (given := getattr(options, name)) and not shutil.which(given):
            sys.exit(f"--{name}: {given} is not a program")
        if given:
            starters[name] = partial(getattr(servers, name), os.path.abspath(shutil.which(given)))  # noqa: PTH100
        elif name in options.servers:
            print(f"{name} is left out: name its program with --{name} or {name.upper()}")
    return {name: starters[name] for name in options.servers.split(",") if name in starters}


if __name__ == "__main__":
    every_server = "keepwire,bun,aiohttp,sockudo"
    options = begin(
        __doc__,
        shapes=",".join(SHAPES),
        servers=every_server,
        rounds=5,
        scale=1.0,
        seconds=0.0,
        bun=os.environ.get("BUN") or shutil.which("bun") or "",
        sockudo=os.environ.get("SOCKUDO", ""),
    )
    for given, known in ((options.shapes, ",".join(SHAPES)), (options.servers, every_server)):
        if not set(given.split(",")) <= set(known.split(",")):
            sys.exit(f"expected some of {known}, got {given}")
    card, starters = Scorecard(), choose_servers(options)
    for name in options.shapes.split(","):
        compare(name, starters, options, card)
    card.exit()
