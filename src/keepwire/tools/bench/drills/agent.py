"""A metrics agent and a dashboard, as the telemetry drills play them."""

import asyncio
import itertools
import random
import secrets
import struct
import time
from collections.abc import Iterable, Mapping
from urllib.parse import urlencode

from keepwire.tools.bench.api import Answer
from keepwire.tools.bench.drills.base import CannotRun, Setup
from keepwire.tools.bench.drills.calls import Calls, Http, excerpt, succeeded
from keepwire.tools.bench.load import sleep_until

METRIC = "keepwire_drill"
WRITES_A_SECOND = 10  # Half of what a token may send by default.
REMOTE_WRITE = {
    "Content-Type": "application/x-protobuf",
    "Content-Encoding": "snappy",
    "X-Prometheus-Remote-Write-Version": "0.1.0",
}
_SCRAPE_MS = 15_000


class Agent(Http):
    """Its series are keepwire_drill{instance, run, series}, and `run` is new each time."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.timeout, setup.target.ca_file)
        try:
            from cramjam import snappy
        except ImportError:
            raise CannotRun('it needs the extra intake: pip install ".[intake]" in a checkout') from None
        target, run = setup.target, secrets.token_hex(4)
        self.setup, self._compress = setup, snappy.compress_raw
        self.url = f"{'https' if target.tls else 'http'}://{target.authority}{target.prefix}"
        self.selector = f'{METRIC}{{run="{run}"}}'
        labels = {"__name__": METRIC, "instance": "@" * 3, "run": run, "series": "#" * 10}
        encoded = b"".join(
            _field(1, _field(1, k.encode()) + _field(2, v.encode())) for k, v in labels.items()
        )
        self._labels = encoded.replace(b"@" * 3, b"%03d").replace(b"#" * 10, b"%010d")  # Same lengths.

    def batch(self, series: Iterable[int], samples: int = 1) -> bytes:
        """A remote write, with that many samples of each series up to now."""
        now = int(time.time() * 1000)
        stamps = [b"\x10" + _varint(now - age * _SCRAPE_MS) for age in reversed(range(samples))]
        head = bytes([0x12, 9 + len(stamps[0]), 0x09])

        def one(number: int) -> bytes:
            points = b"".join([head + struct.pack("<d", random.random()) + stamp for stamp in stamps])
            return _field(1, self._labels % (number % 1000, number) + points)

        return bytes(self._compress(b"".join(map(one, series))))

    async def write(self, body: bytes) -> Answer:
        return await self.request(f"{self.url}/api/v1/write", self.setup.token, body, REMOTE_WRITE)

    async def read(self, path: str, query: Mapping[str, object], timeout: float | None = None) -> Answer:
        url = f"{self.url}/api/v1/{path}?{urlencode(query)}"
        return await self.request(url, self.setup.read_token, timeout=timeout)

    async def check_access(self) -> None:
        if not succeeded(answer := await self.write(self.batch([0]))):
            raise CannotRun(f"a plain write with --token failed: {answer.cause} ({excerpt(answer)})")

    async def write_steadily(self, calls: Calls, seconds: float, series: int = 200) -> None:
        """On a fixed schedule, however slow the answers are."""
        start = time.monotonic()
        async with asyncio.TaskGroup() as writes:
            for turn in range(max(1, round(seconds * WRITES_A_SECOND))):
                await sleep_until(due := start + turn / WRITES_A_SECOND)
                writes.create_task(calls.time(self.write(self.batch(range(series))), due))

    async def look_for(self, series: int, seconds: float) -> str | None:
        """Waits until a series can be read back. If it cannot, returns the last answer."""
        deadline, label = time.monotonic() + seconds, f"{series:010d}"
        for attempt in itertools.count(1):
            query = {"match[]": f'{self.selector[:-1]},series="{label}"}}', "start": int(time.time()) - 86400}
            answer = await self.read("series", query, seconds)
            if succeeded(answer) and f'"{label}"'.encode() in answer.body:
                return None
            if time.monotonic() > deadline or answer.status in (401, 403, 404):
                break
            await asyncio.sleep(min(1, attempt / 10))
        return f"{answer.cause} ({excerpt(answer)})"


def left_out(answer: Answer) -> str:
    """What keepwire says that it left out of a write, such as "max_series=20"."""
    return answer.headers.get(b"x-keepwire-left-out", b"").decode(errors="replace")


def otlp_gauge() -> bytes:
    point = struct.pack("<BQBd", 0x19, time.time_ns(), 0x21, 1)
    return _field(1, _field(2, _field(2, _field(1, METRIC.encode()) + _field(5, _field(1, point)))))


def otlp_log() -> bytes:
    record = struct.pack("<BQ", 0x09, time.time_ns()) + _field(5, _field(1, METRIC.encode()))
    return _field(1, _field(2, _field(2, record)))


def otlp_span() -> bytes:
    ids, now = _field(1, secrets.token_bytes(16)) + _field(2, secrets.token_bytes(8)), time.time_ns()
    span = ids + _field(5, METRIC.encode()) + struct.pack("<BQBQ", 0x39, now, 0x41, now)
    return _field(1, _field(2, _field(2, span)))


def json_log() -> bytes:
    return b'{"_msg":"%b"}\n' % METRIC.encode()


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
