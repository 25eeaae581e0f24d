"""An HTTP client for routes outside Pusher's API, and a record of requests' outcomes and latency."""

import time
from collections import Counter
from collections.abc import Awaitable, Mapping
from io import BytesIO
from pathlib import Path
from typing import Self

import aiohttp

from keepwire.tools.bench.api import Answer
from keepwire.tools.bench.drills.verdict import printable
from keepwire.tools.bench.tally import Latencies
from keepwire.tools.bench.target import cause_of, tls_context

_MAX_KEPT = 4 << 20


class Http:
    """Follows no redirect and uses no proxy, so it reaches only the address that it is given."""

    def __init__(self, timeout: float, ca_file: Path | None = None) -> None:
        self._timeout, self._ca_file = timeout, ca_file

    async def __aenter__(self) -> Self:
        connector = aiohttp.TCPConnector(limit=0, ssl=tls_context(self._ca_file) if self._ca_file else True)
        self._session = aiohttp.ClientSession(connector=connector)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def request(
        self,
        url: str,
        token: str | None,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Answer:
        """A GET, or with a body a POST."""
        timeout, kept = timeout or self._timeout, bytearray()
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                url,
                data=None if body is None else BytesIO(body),
                headers={**(headers or {}), **({"Authorization": f"Bearer {token}"} if token else {})},
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout),
            ) as response:
                async for chunk in response.content.iter_any():
                    if len(kept) < _MAX_KEPT:
                        kept += chunk
                names = {name.lower(): value for name, value in response.raw_headers}
                return Answer(response.status, bytes(kept), names)
        except TimeoutError:
            return Answer(0, f"no answer within {timeout:g} s".encode(), {}, "timeout")
        except (aiohttp.ClientError, OSError) as error:
            cause = cause_of(error) if isinstance(error, OSError) else "connection lost"
            return Answer(0, type(error).__name__.encode(), {}, cause)  # Its text may quote the headers.


class Calls:
    def __init__(self) -> None:
        self.succeeded = 0
        self.latency = Latencies()  # Of those that succeeded.
        self.failures: Counter[str] = Counter()
        self._samples: dict[str, str] = {}

    async def time(self, call: Awaitable[Answer], due: float | None = None) -> Answer:
        start = due or time.monotonic()
        answer = await call
        if succeeded(answer):
            self.succeeded += 1
            self.latency.record(int((time.monotonic() - start) * 1e6))
        else:
            self.failures[answer.cause] += 1
            self._samples.setdefault(answer.cause, excerpt(answer))
        return answer

    def __str__(self) -> str:
        text = f"{self.succeeded:,} succeeded"
        if self.succeeded:
            text += f" (p50 {self.latency.ms(50):,.1f} ms, p99 {self.latency.ms(99):,.1f} ms)"
        for cause, times in self.failures.most_common(5):
            text += f"; {times:,} x {cause} ({self._samples[cause]})"
        return text

    def went_well(self, max_p99: float) -> bool:
        p99 = self.latency.ms(99)
        return not self.failures and p99 is not None and p99 <= max_p99 * 1000


def succeeded(answer: Answer) -> bool:
    return 200 <= answer.status < 300


def excerpt(answer: Answer) -> str:
    return " ".join(printable(answer.body[:1000].decode(errors="replace")).split())[:120]


def retry_after(answer: Answer) -> int | None:
    value = answer.headers.get(b"retry-after", b"")
    return int(value) if value.isdigit() and len(value) < 10 else None
