"""The telemetry intake's peak memory against `max_memory`, with a back end that reads nothing.

First one app sends 60 bodies of 10 MB. Then four accounts send what costs most to decode and to remember,
while a fifth writes as any agent would, and must not be turned away.
"""

import asyncio
import gzip
import re
import socket
import time
from collections import Counter
from itertools import count, cycle
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.intake import batches, in_background, is_listening, sink
from benchmarks.rig import PinnedServer, Scorecard, begin, show
from keepwire.settings.intake import Intake
from keepwire.settings.values import MB
from tests.intake.formats import JSON, PROTOBUF, REMOTE_WRITE, field, json_line, series, snappy
from tests.support.api import App
from tests.support.services import free_port
from tests.support.waiting import wait_until

HEAVY, APPS_EACH = 4, 3
LARGE = 31 * MB  # Just within max_decoded_size.
LINES, GZIP = "/insert/jsonline?_stream_fields=host", {"Content-Encoding": "gzip"}
TEN_MB = json_line("x" * 1000) * 10_000


def costly_requests():
    """Each unpacks to as much as is allowed, of what takes most room once it is parsed."""
    wide = "😀".encode() + b"x" * (LARGE - 2 * MB)
    documents = {
        LINES: b"".join(json_line("x" * 30, host=n) for n in range(490_000)),
        f"{LINES}&array": b"[" + b"1," * 1_900_000 + b'"\\ud83d%b"]' % wide[: -2 * MB],
        "/_bulk": b'{"index":{}}\n[]\n' * 249_000,
        "/loki/api/v1/push": b'{"streams":[{"values":['
        + b'["1","x"],' * 490_000
        + b'["1","\\ud83d%b"]]}]}' % wide[: -4 * MB],
        "/v1/traces": b'{"resourceSpans":[{"scopeSpans":[{"spans":['
        + b"{}," * 200_000
        + b'{"name":"%b"}]}]}]}' % wide,
    }
    requests = [(path, gzip.compress(body, 1), JSON | GZIP) for path, body in documents.items()]
    return [
        *requests,
        (LINES, TEN_MB, {}),
        (
            "/v1/logs",
            gzip.compress(field(1, field(2, field(2, field(5, field(1, b"x" * 50))) * 490_000))),
            PROTOBUF | GZIP,
        ),
        ("/api/v1/write", snappy(field(1, field(1, b"") * 2_000_000) * 8), REMOTE_WRITE),
    ]


def long_names():
    template = b"".join(series(f"😀@@@@@@{n:0240}") for n in range(10_000))
    return (snappy(template.replace(b"@@@@@@", b"%06d" % number)) for number in count())


async def post(session, token, path, body, headers):
    async with session.post(
        path, data=body, headers=headers | {"Authorization": f"Bearer {token}"}
    ) as answer:
        await answer.read()
        left_out = answer.headers.get("X-Keepwire-Left-Out", "").partition("=")[0]
        return answer.headers.get("X-Keepwire-Cause") or left_out or "ok"


async def time_out(base):
    async with aiohttp.ClientSession(base) as session:
        for _ in range(20):
            causes = await asyncio.gather(*(post(session, "0-0", LINES, TEN_MB, {}) for _ in range(3)))
            assert set(causes) == {"backend_down"}, causes


async def crowd(base, seconds):
    requests, names, (usual,) = costly_requests(), long_names(), batches(1)
    end, heavy, fifth, waits = time.monotonic() + seconds, Counter(), Counter(), []

    async def flood(session, token, source):
        while time.monotonic() < end:
            heavy.update([await post(session, token, *next(source))])

    async def write(session):
        while (start := time.monotonic()) < end:
            fifth.update([await post(session, f"{HEAVY}-0", "/api/v1/write", usual, REMOTE_WRITE)])
            waits.append(time.monotonic() - start)
            await asyncio.sleep(0.2)

    sources = [cycle(requests), (("/api/v1/write", body, REMOTE_WRITE) for body in names)]
    async with aiohttp.ClientSession(base) as session:
        floods = [
            flood(session, f"{n}-{app}", sources[app == 0]) for n in range(HEAVY) for app in range(APPS_EACH)
        ]
        await asyncio.gather(write(session), *floods)
    return heavy, fifth, max(waits)


def megabytes(pid, figure):
    return int(re.search(rf"{figure}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def measure(sink_port, stuck_port, options, card):
    stuck = f"http://127.0.0.1:{stuck_port}"
    intake = {"metrics_url": f"http://127.0.0.1:{sink_port}", "logs_url": stuck, "traces_url": stuck}
    intake |= {"port": 0, "backend_timeout": 3, "decode_share": 1}
    intake["max_memory"] = options.max_memory * MB or Intake(**intake).memory.least
    places = [(n, app) for n in range(HEAVY + 1) for app in range(APPS_EACH)]
    apps = [
        App.numbered(number).config(intake_tokens=[f"{n}-{app}"], account=str(n), max_streams=10**6)
        for number, (n, app) in enumerate(places, 1)
    ]
    with PinnedServer(
        apps=apps, accounts=[{"name": str(n)} for n in range(HEAVY + 1)], intake=intake
    ) as server:
        base, pid = f"http://{server.status()['addresses']['intake'][0]}", server.child_pid("intake")
        show("at the start, MB", before := megabytes(pid, "VmRSS"))
        uvloop.run(time_out(base))
        card.at_most(
            "growth after 60 bodies of 10 MB have timed out, MB", megabytes(pid, "VmRSS") - before, 64
        )
        heavy, fifth, longest = uvloop.run(crowd(base, options.seconds))
        for cause, times in heavy.most_common():
            show(f"heavy accounts' requests: {cause}", times)
        for cause, times in fifth.most_common():
            show(f"the fifth's writes: {cause}", times)
        show("its longest, in seconds", longest)
        card.at_most("those that did not pass whole", fifth.total() - fifth["ok"], 0)
        card.at_most("peak, MB", megabytes(pid, "VmHWM"), intake["max_memory"] // MB)


if __name__ == "__main__":
    options = begin(
        f"{__doc__}\n--max-memory is in MB, and 0 is the least allowed.", seconds=40.0, max_memory=0
    )
    card, sink_port = Scorecard(), free_port()
    with in_background(sink, sink_port), socket.create_server(("127.0.0.1", 0), backlog=4096) as stuck:
        wait_until(lambda: is_listening(sink_port))
        measure(sink_port, stuck.getsockname()[1], options, card)
    card.exit()
