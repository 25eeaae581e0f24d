"""Builds and drives client.c."""

import json
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tests.support.api import Api
from tests.support.server import APP

DATA_SIZE = 114
_DISTINCT_REQUESTS = 5000


class Shape(NamedTuple):
    subscribers: int
    channels: int
    rate: float  # Publishes a second; 0 is flat out.
    seconds: float
    publishers: int


class Counts(NamedTuple):
    seconds: float
    cpu_seconds: float  # The client's own.
    published: int
    failed: int
    deliveries: int
    miscounted: int  # Events too few or too many, summed over the subscribers.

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
    subprocess.run(["cc", "-O2", "-Wall", "-Wextra", source, "-o", f"{folder.name}/client"], check=True)
    return folder


def _requests(channels, prefix):
    """Signed ahead of time, so that the client spends its core on reading."""
    api, headers = Api("127.0.0.1", APP), {"Content-Type": "application/json"}
    for number in range(channels * -(-_DISTINCT_REQUESTS // channels)):
        data = f"~{number:0{DATA_SIZE - 1}}"
        body = {"name": "e", "channels": [f"{prefix}{number % channels:05}"], "data": data}
        yield api.wire("POST", "events", json.dumps(body, separators=(",", ":")).encode(), headers)


class Client:
    """Entering connects every subscriber, and `run` publishes. A run with any fault raises RunFailed."""

    def __init__(self, shape, port, publish_port=None, prefix="c"):
        self._requests = list(_requests(shape.channels, prefix))
        self._arguments = [port, publish_port or port, APP.key, prefix, shape.subscribers, shape.channels]
        self._arguments += [shape.publishers, shape.rate, shape.seconds]
        self._arguments += [len(self._requests[0]), len(self._requests)]

    def __enter__(self):
        command = [f"{_build().name}/client", *map(str, self._arguments)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._exchange(b"".join(self._requests))
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def run(self):
        counts = Counts(**json.loads(self._exchange(b"\n")))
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
