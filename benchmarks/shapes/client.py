"""Builds and drives client.c."""

import subprocess
import tempfile
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec.json import decode, encode

from tests.support.api import Api, App

_DISTINCT_REQUESTS = 2000  # Also the most that can be undelivered at once.


class Way(IntEnum):
    """How an event is sent."""

    KEEP_ALIVE = 0
    NEW_CONNECTION = 1
    BODY_APART = 2  # Half an interval after its head, so it needs a rate and one publisher.
    CLIENT_EVENT = 3


class Shape(NamedTuple):
    subscribers: int
    channels: int
    rate: float  # Publishes a second; 0 is flat out.
    seconds: float
    publishers: int
    prefix: str = "c"  # Of the channels' names. Subscribers sign for "private-" and "presence-".
    way: Way = Way.KEEP_ALIVE
    joining: int = 100  # Subscribers that connect at once.
    batch: int = 1
    size: int = 114  # Of an event's data.
    apps: int = 1  # The channels are dealt out to App.numbered(1) and on.


class Counts(NamedTuple):
    seconds: float
    cpu_seconds: float  # The client's own.
    published: int
    failed: int
    deliveries: int
    miscounted: int  # Events too few or too many, summed over the subscribers and over the requests.
    p50_ms: float
    p99_ms: float

    @property
    def publishes_a_second(self):
        return self.published / self.seconds

    @property
    def deliveries_a_second(self):
        return self.deliveries / self.seconds


class RunFailed(Exception):
    pass


@cache
def _build():
    folder = tempfile.TemporaryDirectory(prefix="keepwire-client-")
    source = Path(__file__).with_suffix(".c")
    command = ["cc", "-O2", "-Wall", "-Wextra", source, "-o", f"{folder.name}/client", "-lssl", "-lcrypto"]
    subprocess.run(command, check=True)
    return folder


def _request(shape, channels, number):
    """Signed ahead of time, so that the client spends its core on reading."""
    data = f"~{number}".ljust(shape.size, "-")
    places = [channels[(number * shape.batch + each) % shape.channels] for each in range(shape.batch)]
    app, channel = places[0]
    if shape.way == Way.CLIENT_EVENT:
        return encode({"event": "client-e", "channel": channel, "data": data})
    if shape.batch == 1:
        path, body = "events", {"name": "e", "channels": [channel], "data": data}
    else:
        path, body = "batch_events", {"batch": [{"name": "e", "channel": c, "data": data} for _, c in places]}
    return Api("127.0.0.1", app).wire("POST", path, encode(body), {"Content-Type": "application/json"})


class Client:
    """Entering connects every subscriber, and `run` publishes. A run with any fault raises RunFailed."""

    def __init__(self, shape, port, publish_port=None, tls=False):
        channels = [
            (App.numbered(n % shape.apps + 1), f"{shape.prefix}{n:05}") for n in range(shape.channels)
        ]
        requests = [_request(shape, channels, n) for n in range(max(shape.channels, _DISTINCT_REQUESTS))]
        numbers = [port, publish_port or port, int(tls), shape.subscribers, shape.channels, shape.publishers]
        numbers += [len(requests), shape.joining, shape.batch, int(shape.way), shape.rate, shape.seconds]
        lines = [" ".join(map(str, numbers)), *(f"{app.key} {app.secret} {name}" for app, name in channels)]
        self._plan = "\n".join(lines).encode() + b"".join(b"\n%d\n%s" % (len(r), r) for r in requests)
        self._program = f"{_build().name}/client"

    def __enter__(self):
        self._process = subprocess.Popen([self._program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._exchange(self._plan)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def run(self):
        counts = Counts(**decode(self._exchange(b"\n")))
        if counts.failed or counts.miscounted or not counts.deliveries:
            raise RunFailed(counts)
        return counts

    def _exchange(self, message):
        self._process.stdin.write(message)
        self._process.stdin.flush()
        if line := self._process.stdout.readline():
            return line
        self._process.wait()
        raise RunFailed("the load client gave up, for the reason above")
