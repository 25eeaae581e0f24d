"""Shapes of load on keepwire and on other servers. benchmarks/README.md describes each.

--shapes takes their names, and these two for groups:
  main     idle, steady, burst and pairs, on every server, judged against Bun
  general  the other ten, judged against the keepwire that --earlier names. Only then are they the default too

--bun and --sockudo name those programs, as do the variables BUN and SOCKUDO. --scale shrinks the shapes.
"""

import os
import shutil
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from statistics import median

import psutil

from benchmarks.rig import Scorecard, alternating, begin, median_ratio, show, show_rounds
from benchmarks.shapes import servers, table
from benchmarks.shapes.client import Client, RunFailed, Shape
from tests.support.api import App
from tests.support.server import APP

SHAPES = table.AGAINST_BUN | table.AGAINST_EARLIER
GROUPS = {"main": ["idle", *table.AGAINST_BUN], "general": list(table.AGAINST_EARLIER)}
SERVERS = ["keepwire", "earlier", "bun", "sockudo", "aiohttp"]
CLIENT_LOAD = "% of the client's core in use"
WARM_UP = Shape(100, 100, rate=0, seconds=0.5, publishers=16, prefix="warm")


def family(server):
    root = psutil.Process(server.pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(processes):
    # This is what clock_getcpuclockid(3) returns. /proc counts only in hundredths of a second.
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def memory_kb(server):
    return sum(process.memory_full_info().pss for process in family(server)) / 1024


def wait_for_quiet(processes):
    """Clearing up after a run would take the core from the next, which may be another server's."""
    for _ in range(100):
        before = cpu_seconds(processes)
        time.sleep(0.03)
        if cpu_seconds(processes) - before < 0.002:
            return
    print("  a server was still busy three seconds after its run")


def one_run(server, shape, tls):
    client, processes = Client(shape, server.port, tls=tls), family(server)
    at_start = cpu_seconds(processes)
    with client:
        connected = cpu_seconds(processes)
        counts = client.run()
        cpu = cpu_seconds(processes) - connected
    wait_for_quiet(processes)
    return {
        table.PUBLISHES: counts.publishes_a_second,
        table.DELIVERIES: counts.deliveries_a_second,
        table.PUBLISH_CPU: cpu * 1e6 / counts.published,
        table.DELIVERY_CPU: cpu * 1e6 / counts.deliveries,
        table.CONNECT_CPU: (connected - at_start) * 1e6 / shape.subscribers,
        table.P50: counts.p50_ms,
        table.P99: counts.p99_ms,
        CLIENT_LOAD: 100 * counts.cpu_seconds / counts.seconds,
    }


def sized(name, shape, options):
    shape = shape._replace(
        subscribers=max(2, int(shape.subscribers * options.scale)),
        channels=max(1, int(shape.channels * options.scale)),
        seconds=options.seconds or shape.seconds,
    )
    print(
        f"\n{name}{' over TLS' * options.tls}: subscribers {shape.subscribers:,}, channels {shape.channels:,}"
    )
    return shape


def weigh_idle(starters, options, card):
    """Once for each server, newly started and alone: others would share its libraries, and so its PSS."""
    shape = sized("idle", table.IDLE_WITH_TLS if options.tls else table.IDLE, options)
    for name, start in starters.items():
        try:
            with start([APP.config()]) as server:
                # A first connection loads code, which is no part of what each further one costs.
                with Client(shape._replace(subscribers=1, channels=1), server.port, tls=options.tls):
                    server.scrape()
                    time.sleep(1)
                at_rest = memory_kb(server)
                with Client(shape, server.port, tls=options.tls) as client:
                    each = (memory_kb(server) - at_rest) / shape.subscribers
                    client.run()
        except RunFailed as error:
            print(f"{name} failed this shape: {error}")
            card.missed += name == "keepwire"
            continue
        if name == "keepwire":
            card.at_most("keepwire, KB a connection", each, 1.4 if options.tls else 0.9)
            card.at_most("keepwire, MB at rest", at_rest / 1024, 65 if options.tls else 50)
        else:
            show(f"{name}, KB a connection", each)
            show(f"{name}, MB at rest", at_rest / 1024)


def compare(name, running, rival, options, card):
    shape, targets = SHAPES[name]
    shape = sized(name, shape, options)
    runs = {server: defaultdict(list) for server in running}
    for server in alternating(list(running), options.rounds):
        try:
            for figure, value in (
                one_run(running[server], shape, options.tls) if server in runs else {}
            ).items():
                runs[server][figure].append(value)
        except RunFailed as error:
            print(f"{server} failed this shape: {error}")
            card.missed += server in ("keepwire", rival)
            del runs[server]
    for figure, target in targets.items():
        for server, figures in runs.items():
            show_rounds(f"{server}, {figure}", figures[figure])
        for server in [server for server in runs if server != "keepwire" and "keepwire" in runs]:
            label, ratio = (
                f"  keepwire / {server}",
                median_ratio(runs["keepwire"][figure], runs[server][figure]),
            )
            if server == rival and target:
                (card.at_least if figure in table.MORE_IS_BETTER else card.at_most)(label, ratio, target)
            else:
                show(label, ratio)
    for server, figures in runs.items():
        if (busy := median(figures[CLIENT_LOAD])) > 90:
            print(f"the client used {busy:.0f}% of its core, so {server} may be able to do more")


def setting(name):
    """A shape's rival and keepwire's apps. Shapes that have the same share one start of each server."""
    if name in table.AGAINST_BUN:
        return "bun", [APP.config()]
    first = APP.config(
        frame_rate="100000/s", frame_burst=100_000, channels=[{"match": "kept-*", "history": 1000}]
    )
    return "earlier", [first, *(App.numbered(n + 1).config() for n in range(1, SHAPES[name][0].apps))]


def compare_all(names, starters, options, card):
    for (rival, apps), alike in groupby(names, setting):
        with ExitStack() as stack:
            running = {
                server: stack.enter_context(start(apps))
                for server, start in starters.items()
                if rival == "bun" or server in ("keepwire", "earlier")
            }
            for server in running.values():  # Bun compiles its script as it runs.
                one_run(server, WARM_UP, options.tls)
            for name in alike:
                compare(name, running, rival, options, card)


def choose(given, known, groups):
    names = [name for each in given.split(",") for name in groups.get(each, [each])]
    if not set(names) <= set(known):
        sys.exit(f"expected some of {','.join([*groups, *known])}, got {given}")
    return [name for name in known if name in names]


def choose_servers(options):
    starters = {}
    for name in choose(options.servers, SERVERS, {}):
        if name == "keepwire":
            starters[name] = partial(servers.keepwire, "", options.tls)
        elif name == "aiohttp":
            starters[name] = partial(servers.aiohttp, sys.executable, options.tls)
        elif given := getattr(options, name):
            start = servers.keepwire if name == "earlier" else getattr(servers, name)
            starters[name] = partial(start, servers.find(f"--{name}", given), options.tls)
        else:
            print(f"{name} is left out: name its program with --{name}")
    return starters


if __name__ == "__main__":
    options = begin(
        __doc__,
        shapes="",
        servers=",".join(SERVERS),
        tls=False,
        rounds=5,
        scale=1.0,
        seconds=0.0,
        earlier="",
        bun=os.environ.get("BUN") or shutil.which("bun") or "",
        sockudo=os.environ.get("SOCKUDO", ""),
    )
    names = choose(
        options.shapes or ("main,general" if options.earlier else "main"), ["idle", *SHAPES], GROUPS
    )
    card, starters = Scorecard(), choose_servers(options)
    if "idle" in names:
        weigh_idle(starters, options, card)
    compare_all([name for name in names if name != "idle"], starters, options, card)
    card.exit()
