"""The telemetry intake: samples a second beside vmagent, memory a series, and neighbours in a retry storm.

The target for speed is judged into a sink that counts what it gets, since a VictoriaMetrics on the load's
core could set the figure itself. The figures into a real one follow, beside those with no relay.
`--seconds 0`, `--series 0` and `--storm-seconds 0` each leave a part out. `--before PROGRAM` names another
release's `keepwire`, to which known series are sent too.
"""

import asyncio
import gc
import multiprocessing
import os
import socket
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import cycle
from statistics import median

import aiohttp
import cramjam
import psutil
import uvloop
from aiohttp import web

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
from keepwire.tools.bench.load import Load, sleep_until
from keepwire.tools.bench.pool import total
from keepwire.tools.bench.tally import Latencies
from tests.intake.formats import REMOTE_WRITE, series, snappy
from tests.intake.programs import Agent, running
from tests.intake.stores import VictoriaMetrics
from tests.support.api import App
from tests.support.server import APP
from tests.support.services import free_port, require
from tests.support.waiting import wait_until

BATCH = 10_000  # Series in a request, as vmagent sends them.
SENDERS = 4
NEIGHBOUR_RATE, NEIGHBOUR_BATCH = 100, 200
PLACEHOLDER = b"@@@@@@"


def batches(count, size=BATCH):
    """Bodies of different series, each with eight labels and one sample."""
    template = b"".join(
        series(
            f"http_server_metric_{n % 200}_total",
            code=200 + n % 5,
            container="application",
            handler=f"/api/v1/resource/{n // 200}",
            instance=f"node-{PLACEHOLDER.decode()}.example.com:9100",
            job="kubernetes-pods",
            namespace="production",
            pod=f"application-7d9f8b6c5-{n % 97:05}",
            value=n * 1.37,
        )
        for n in range(size)
    )
    return [snappy(template.replace(PLACEHOLDER, b"%06d" % number)) for number in range(count)]


@contextmanager
def intake_server(backend_url, max_series=10**6, program=None):
    good = APP.config(intake_tokens=["good"], intake_rate="1000000/min", max_series=max_series)
    expired = App.numbered(2).config(intake_tokens=["expired"], account="expired")
    accounts = [{"name": "expired", "expires": "2020-01-31"}]
    intake = {"port": 0, "metrics_url": backend_url}
    server = PinnedServer(apps=[good, expired], accounts=accounts, intake=intake)
    server.command = [program] if program else server.command
    with server:
        server.write_url = f"http://{server.status()['addresses']['intake'][0]}/api/v1/write"
        server.intake = psutil.Process(server.child_pid("intake"))
        yield server


async def post(session, url, body, token="good"):
    async with session.post(
        url, data=body, headers=REMOTE_WRITE | {"Authorization": f"Bearer {token}"}
    ) as answer:
        await answer.read()
        return "left out" if "X-Keepwire-Left-Out" in answer.headers else answer.status


async def send_all(url, bodies, senders=SENDERS, token="good"):
    statuses = Counter()

    async def send(session):
        for body in bodies:
            statuses.update([await post(session, url, body, token)])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(send(session) for _ in range(senders)))
    return statuses


def repeated(bodies, seconds):
    end = time.monotonic() + seconds
    for body in cycle(bodies):
        if time.monotonic() > end:
            return
        yield body


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def compare_relays(backend_port, seconds, rounds, card, direct=False, before=None):
    """Returns each relay's samples a second, as counted by the back end."""
    bodies, backend, statuses = batches(10), f"http://127.0.0.1:{backend_port}", Counter()
    with ExitStack() as stack:
        server = stack.enter_context(intake_server(backend))
        port, spool = free_port(), stack.enter_context(tempfile.TemporaryDirectory())
        flags = [f"-httpListenAddr=127.0.0.1:{port}", f"-remoteWrite.url={backend}/api/v1/write"]
        flags += [f"-remoteWrite.tmpDataPath={spool}", f"-remoteWrite.label=kw_tenant={APP.id}"]
        command = [*ON_SERVER_CORE, require("vmagent"), *flags, "-loggerLevel=ERROR"]
        vmagent = stack.enter_context(running(command, port))
        relays = {
            "keepwire": (server.write_url, server.intake),
            "vmagent": (f"http://127.0.0.1:{port}/api/v1/write", psutil.Process(vmagent.pid)),
        }
        if before:
            earlier = stack.enter_context(intake_server(backend, program=before))
            relays["before"] = earlier.write_url, earlier.intake
        if direct:
            relays["no relay"] = f"{backend}/api/v1/write?extra_label=kw_tenant={APP.id}", None

        def arrived():
            return Agent(backend_port).figure("vm_rows_inserted_total", "promremotewrite")

        def relay(name, bodies):
            """Samples a second, and a second of the relay's CPU. vmagent answers before it has relayed."""
            url, process = relays[name]
            already, cpu, start = arrived(), process and cpu_seconds(process), time.monotonic()
            answers = uvloop.run(send_all(url, bodies))
            statuses.update(answers)
            samples = answers[204] * BATCH
            while arrived() < already + samples:
                assert time.monotonic() < start + 40, f"{name} did not deliver everything"
                time.sleep(0.1)
            return samples / (time.monotonic() - start), process and samples / (cpu_seconds(process) - cpu)

        for name in relays:
            relay(name, iter(bodies * 2))
        results = {name: [] for name in relays}
        for name in alternating(list(relays), rounds):
            results[name].append(relay(name, repeated(bodies, seconds)))
    rates = {}
    for name, pairs in results.items():
        rates[name], per_cpu = zip(*pairs, strict=True)
        show_rounds(f"{name}: samples a second", rates[name])
        if relays[name][1]:
            show_rounds(f"{name}: samples a second of its own CPU", per_cpu)
    show("keepwire / vmagent", median_ratio(rates["keepwire"], rates["vmagent"]))
    card.at_most("requests that did not pass whole", statuses.total() - statuses[204], 0)
    return rates


def compare_throughput(sink_port, options, card):
    print("Into a sink that unpacks and counts")
    rates = compare_relays(sink_port, options.seconds, options.rounds, card, before=options.before)
    card.at_least("samples a second, of known series", median(rates["keepwire"]), 500_000)
    if options.before:
        card.at_least("keepwire / before", median_ratio(rates["keepwire"], rates["before"]), 1)
    print("\nInto VictoriaMetrics, on the load's core")
    with VictoriaMetrics("-memory.allowedBytes=1GB") as victoria:
        compare_relays(victoria.port, options.seconds / 2, options.rounds, card, direct=True)
    print()


def send_new(url, bodies):
    start = time.monotonic()
    statuses = uvloop.run(send_all(url, iter(bodies)))
    return statuses, len(bodies) * BATCH / (time.monotonic() - start)


def compare_new_series(options, card):
    """Each arm has a VictoriaMetrics of its own, which is slow at new series and so gets a tenth of them."""
    bodies, statuses = batches(max(options.series // BATCH // 10, 1)), Counter()
    rates = {"keepwire": [], "no relay": []}
    for name in alternating(list(rates), options.rounds):
        with VictoriaMetrics("-memory.allowedBytes=1GB") as victoria, ExitStack() as stack:
            url = f"{victoria.url}/api/v1/write?extra_label=kw_tenant={APP.id}"
            if name == "keepwire":
                url = stack.enter_context(intake_server(victoria.url)).write_url
            answers, rate = send_new(url, bodies)
        statuses += answers
        rates[name].append(rate)
    for name, values in rates.items():
        show_rounds(f"{name}: new series a second into VictoriaMetrics", values)
    card.at_most("requests that did not pass whole", statuses.total() - statuses[204], 0)


def measure_memory(sink_url, options, card):
    warm_up, *bodies = batches(1 + options.series // BATCH)
    with intake_server(sink_url, options.series + BATCH) as server:
        uvloop.run(send_all(server.write_url, iter([warm_up] * 20)))
        before, cpu = server.intake.memory_info().rss, cpu_seconds(server.intake)
        statuses, rate = send_new(server.write_url, bodies)
        card.at_least("new series a second", rate, 200_000)
        show("new series a second of CPU", round(len(bodies) * BATCH / (cpu_seconds(server.intake) - cpu)))
        statuses += uvloop.run(send_all(server.write_url, iter(bodies)))
        tracked = server._ask("intake.sock", {"command": "app", "app": APP.id})["active_series"] - BATCH
        card.at_least("series tracked", tracked, len(bodies) * BATCH)
        card.at_most("bytes a series", (server.intake.memory_info().rss - before) / tracked, 120)
        card.at_most("requests that did not pass whole", statuses.total() - statuses[204], 0)


async def neighbour(url, body, seconds, statuses):
    """Writes on a schedule, whatever the server does. Returns the p99 in milliseconds."""
    latencies, start = Latencies(), time.monotonic()

    async def write(session, due):
        statuses.update([await post(session, url, body)])
        latencies.record(round((time.monotonic() - due) * 1e6))

    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as group:
        for number in range(round(seconds * NEIGHBOUR_RATE)):
            await sleep_until(due := start + number / NEIGHBOUR_RATE)
            group.create_task(write(session, due))
    return latencies.ms(99)


async def weather_a_storm(server, options, card):
    (body,), seconds = batches(1, NEIGHBOUR_BATCH), options.storm_seconds
    writes, sockets = {"quiet": [], "storm": []}, {"quiet": [], "storm": []}
    statuses, tallies = Counter(), []

    def refused():
        return server._ask("intake.sock", {"command": "app", "app": App.numbered(2).id})["refusals"]

    async with Load(server.target()) as load:
        await load.grow(1000)
        gc.freeze()
        await asyncio.gather(load.run(1, 1), neighbour(server.write_url, body, 1, statuses))
        for arm in alternating(list(writes), options.rounds):
            with in_background(storm, server.write_url, options.storm) if arm == "storm" else nullcontext():
                before = refused().get("plan_expired", 0)
                while arm == "storm" and refused().get("plan_expired", 0) < before + options.storm:
                    await asyncio.sleep(0.05)
                tallies.append(load.take())
                tallies[-1].forget_strain()
                p99, _ = await asyncio.gather(
                    neighbour(server.write_url, body, seconds, statuses), load.run(seconds, 1)
                )
                tallies.append(load.take())
            writes[arm].append(p99)
            sockets[arm].append(tallies[-1].latency.ms(99))
    card.faultless(total(tallies))
    card.at_most("neighbour's writes that failed", statuses.total() - statuses[204], 0)
    show(f"refusals, to {options.storm} connections that never pause", refused()["plan_expired"])
    for name, p99 in (("neighbour's", writes), ("WebSocket", sockets)):
        show_rounds(f"{name} p99 when quiet, ms", p99["quiet"])
        show_rounds(f"{name} p99 in the storm, ms", p99["storm"])
        card.at_most(f"{name} p99 ratio", median_ratio(p99["storm"], p99["quiet"]), 1.5)


def storm(url, connections):
    os.nice(19)  # A real one comes from another machine, and would not delay our measuring.
    uvloop.run(send_all(url, repeated(batches(1), 120), connections, "expired"))


def sink(port):
    counted = Counter()

    async def discard(request):
        body = await request.read()
        counted["samples"] += bytes(cramjam.snappy.decompress_raw(body)).count(b"__name__")
        return web.Response(status=204)

    async def report(_):
        return web.Response(text=f'vm_rows_inserted_total{{type="promremotewrite"}} {counted["samples"]}\n')

    app = web.Application(client_max_size=2**25, handler_args={"auto_decompress": False})
    app.add_routes([web.post("/api/v1/write", discard), web.get("/metrics", report)])
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, loop=uvloop.new_event_loop())


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def in_background(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


if __name__ == "__main__":
    options = begin(__doc__, seconds=2.5, series=1_000_000, storm_seconds=5.0, storm=32, rounds=5, before="")
    card, sink_port = Scorecard(), free_port()
    with in_background(sink, sink_port):
        wait_until(lambda: is_listening(sink_port))
        if options.seconds:
            compare_throughput(sink_port, options, card)
        if options.series:
            measure_memory(f"http://127.0.0.1:{sink_port}", options, card)
            compare_new_series(options, card)
        if options.storm_seconds:
            with intake_server(f"http://127.0.0.1:{sink_port}") as server:
                uvloop.run(weather_a_storm(server, options, card))
    card.exit()
