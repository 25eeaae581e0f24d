"""The telemetry intake: megabytes of JSON lines a second on one core, with every budget on.

Four accounts send, since each may use only half of the core. The target is judged into a sink that counts
lines. The figures into a real VictoriaLogs, which shares the load's core, follow beside those with no relay.
"""

import asyncio
import json
import time
from collections import Counter
from statistics import median

import aiohttp
import psutil
import uvloop
from aiohttp import web

from benchmarks.intake import cpu_seconds, in_background, is_listening, repeated
from benchmarks.rig import PinnedServer, Scorecard, alternating, begin, median_ratio, show, show_rounds
from tests.intake.programs import Agent
from tests.intake.victoria_logs import program, victoria_logs
from tests.support.api import App
from tests.support.services import free_port
from tests.support.waiting import wait_until

ACCOUNTS = 4
LINES = 8000  # In a request, which makes about 2.5 MB.
STREAMS = 200
PLAN = {"name": "large", "log_bytes_per_day": "1000GB", "max_streams": 10_000, "max_new_streams": 10_000}
SHAPES = {"flat": "host,app", "nested": "kubernetes.pod_name,kubernetes.container_name"}


def body(shape):
    """A web service's access log. Nested, its stream's fields are in an object, as in Kubernetes."""
    lines = []
    for n in range(LINES):
        pod, container = f"shop-7d9f8b6c5-{n % STREAMS:05}", "checkout"
        origin = {"host": pod, "app": container}
        line = {
            "time": time.strftime(f"%Y-%m-%dT%H:%M:%S.{n:06}Z", time.gmtime()),
            "level": "info",
            "message": f'GET /api/v1/orders/{n * 7919} 200 "Mozilla/5.0 (X11; Linux x86_64)" from the cache',
            "trace_id": f"{n * 0x9E3779B97F4A7C15:032x}",
            "status": 200,
            "duration_ms": n % 977 / 10,
            "user": f"user-{n % 5003}",
        }
        line |= origin if shape == "flat" else {"kubernetes": {"pod_name": pod, "container_name": container}}
        lines.append(json.dumps(line, separators=(",", ":")) + "\n")
    return "".join(lines).encode()


async def send_all(url, bodies):
    statuses = Counter()

    async def send(session, number):
        headers = {"Authorization": f"Bearer logs-{number}", "AccountID": str(100 + number)}
        for each in bodies:
            async with session.post(url, data=each, headers=headers) as answer:
                await answer.read()
                statuses["left out" if "X-Keepwire-Left-Out" in answer.headers else answer.status] += 1

    async with aiohttp.ClientSession(headers={"Content-Type": "application/stream+json"}) as session:
        await asyncio.gather(*(send(session, number) for number in range(ACCOUNTS)))
    return statuses


def compare(port, seconds, rounds, card, direct=False):
    """Returns keepwire's megabytes a second for each shape, of lines that the back end has counted."""
    apps = [
        App.numbered(n + 1).config(intake_tokens=[f"logs-{n}"], intake_rate="1000000/min", account=str(n))
        for n in range(ACCOUNTS)
    ]
    accounts = [{"name": str(n), "plan": PLAN["name"]} for n in range(ACCOUNTS)]
    backend, found = f"http://127.0.0.1:{port}", {}
    with PinnedServer(
        apps=apps, accounts=accounts, plans=[PLAN], intake={"port": 0, "logs_url": backend}
    ) as server:
        bases = {"keepwire": f"http://{server.status()['addresses']['intake'][0]}"}
        bases |= {"no relay": backend} if direct else {}
        intake, statuses = psutil.Process(server.child_pid("intake")), Counter()
        for shape, fields in SHAPES.items():
            one, rates, per_cpu = body(shape), {name: [] for name in bases}, []
            path = f"/insert/jsonline?_msg_field=message&_time_field=time&_stream_fields={fields}"
            for name in alternating(list(bases), rounds):
                before, cpu, start = stored(port), cpu_seconds(intake), time.monotonic()
                answers = uvloop.run(send_all(bases[name] + path, repeated([one], seconds)))
                megabytes = (stored(port) - before) * len(one) / LINES / 1e6
                rates[name].append(megabytes / (time.monotonic() - start))
                per_cpu += [megabytes / (cpu_seconds(intake) - cpu)] if name == "keepwire" else []
                statuses += answers
            for name, values in rates.items():
                show_rounds(f"{shape}, {len(one) // LINES} bytes a line: {name}, MB a second", values)
            show_rounds(f"{shape}: keepwire, MB a second of its own CPU", per_cpu)
            if direct:
                show(f"{shape}: keepwire / no relay", median_ratio(rates["keepwire"], rates["no relay"]))
            found[shape] = median(rates["keepwire"])
    card.at_most("requests that did not pass whole", statuses.total() - statuses[200], 0)
    return found


def stored(port):
    return Agent(port).figure("vl_rows_ingested_total", "jsonline")


def sink(port):
    counted = Counter()

    async def discard(request):
        async for chunk in request.content.iter_any():
            counted["lines"] += chunk.count(b"\n")
        return web.Response()

    async def report(_):
        return web.Response(text=f'vl_rows_ingested_total{{type="jsonline"}} {counted["lines"]}\n')

    app = web.Application()
    app.add_routes([web.post("/insert/jsonline", discard), web.get("/metrics", report)])
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    program()
    options = begin(__doc__, seconds=1.5, rounds=5)
    card, sink_port = Scorecard(), free_port()
    print("Into a sink that counts")
    with in_background(sink, sink_port):
        wait_until(lambda: is_listening(sink_port))
        for shape, rate in compare(sink_port, options.seconds, options.rounds, card).items():
            card.at_least(f"{shape}: MB a second", rate, 100)
    print("\nInto VictoriaLogs, on the load's core")
    with victoria_logs("-memory.allowedBytes=1GB") as logs:
        compare(int(logs.address.rpartition(":")[2]), options.seconds, options.rounds, card, direct=True)
    card.exit()
