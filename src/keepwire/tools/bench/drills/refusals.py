"""Provokes each refusal, and judges the answer by what agents do with it.

vmagent retries everything but 400, 409 and 415, for ever. Prometheus retries only 5xx. OpenTelemetry's
exporters retry only 429, 502, 503 and 504. Vector and Fluent Bit retry logs on 429 and 5xx.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Container, Mapping
from functools import lru_cache
from typing import NamedTuple

from keepwire.tools.bench.api import Answer
from keepwire.tools.bench.drills.agent import (
    REMOTE_WRITE,
    Agent,
    json_log,
    left_out,
    otlp_gauge,
    otlp_log,
    otlp_span,
)
from keepwire.tools.bench.drills.base import Drill, Setup
from keepwire.tools.bench.drills.calls import excerpt, retry_after, succeeded
from keepwire.tools.bench.drills.verdict import Verdict

_SUCCESS = range(200, 300)
_OUTAGE = (502, 503, 504)
_OVERSIZE = 40 << 20
_UPLOAD = 6  # That body may take this many times --timeout, for the sake of slow links.
_NEW_SERIES = 1000
_AT_ONCE = 20
_VERSION_2 = {
    "Content-Type": "application/x-protobuf;proto=io.prometheus.write.v2.Request",
    "X-Prometheus-Remote-Write-Version": "2.0.0",
}


class _Path(NamedTuple):
    name: str
    path: str
    headers: Mapping[str, str]
    permanent: tuple[int, ...]  # Statuses on which every agent on this path discards the batch.
    retryable: tuple[int, ...]  # Statuses on which every one keeps it, and tries again.
    body: Callable[[Agent], bytes]

    def consequence(self, status: int) -> str:
        if status in _SUCCESS:
            return "agents take it as stored"
        if not status or status in self.retryable:
            return "agents retry"
        if self.headers is _OTLP:
            return "exporters discard the batch"
        if status in self.permanent or (self is not _REMOTE and status < 500):
            return "agents discard the batch"
        return "agents retry" if status >= 500 else "vmagent retries for ever, Prometheus discards the batch"


@lru_cache(maxsize=1)
def _large_batch(agent: Agent) -> bytes:
    """Large enough that it is still being sent if the server answers early and closes the connection."""
    return agent.batch(range(100), samples=200)


_OTLP = {"Content-Type": "application/x-protobuf"}
_LINES = {"Content-Type": "application/stream+json"}
_USUAL = (400, 413, 415), (429, *_OUTAGE)
_REMOTE = _Path("remote write", "/api/v1/write", REMOTE_WRITE, (400, 409, 415), _OUTAGE, _large_batch)
_OTHERS = (
    _Path("OTLP metrics", "/v1/metrics", _OTLP, *_USUAL, lambda _: otlp_gauge()),
    _Path("OTLP logs", "/v1/logs", _OTLP, *_USUAL, lambda _: otlp_log()),
    _Path("OTLP traces", "/v1/traces", _OTLP, *_USUAL, lambda _: otlp_span()),
    _Path("JSON logs", "/insert/jsonline", _LINES, *_USUAL, lambda _: json_log()),
)


class _Trial:
    def __init__(self, agent: Agent, verdict: Verdict) -> None:
        self.agent, self.setup, self.verdict = agent, agent.setup, verdict

    async def send(self, path: _Path, token: str | None, body: bytes | None = None) -> Answer:
        body = path.body(self.agent) if body is None else body
        timeout = self.setup.timeout * (_UPLOAD if len(body) >= _OVERSIZE else 1)
        return await self.agent.request(self.agent.url + path.path, token, body, path.headers, timeout)

    def judge(self, cause: str, path: _Path, answer: Answer, wanted: Container[int]) -> None:
        if answer.headers.get(b"x-keepwire-cause") == b"rate" and wanted is not path.retryable:
            self.verdict.note(f"{cause}, {path.name}: not tried, since the token's rate is spent")
            return
        evidence = f"{cause}, {path.name}: {answer.cause}"
        if (wait := retry_after(answer)) is not None:
            evidence += f", Retry-After {wait}"
        evidence += f"; {path.consequence(answer.status)}"
        if answer.status not in wanted:
            names = "2xx" if wanted is _SUCCESS else " or ".join(str(n) for n in range(600) if n in wanted)
            evidence += f". Expected {names} ({excerpt(answer)})"
        self.verdict.check(answer.status in wanted, evidence)

    async def tokens(self, path: _Path) -> None:
        setup = self.setup
        self.judge("No token", path, await self.send(path, None), (401, 403))
        self.judge("Unknown token", path, await self.send(path, secrets.token_hex()), (401, 403))
        if setup.read_token:
            self.judge("Read token", path, await self.send(path, setup.read_token), (401, 403))
        if setup.refused_token:
            self.judge("Refused tenant", path, await self.send(path, setup.refused_token), (401, 403, 503))

    async def contents(self, path: _Path) -> None:
        token = self.setup.token
        self.judge("Corrupt body", path, await self.send(path, token, b"\xff" * 100), path.permanent)
        self.judge("Body of 40 MB", path, await self.send(path, token, bytes(_OVERSIZE)), path.permanent)

    async def remote_write_only(self) -> None:
        agent, token = self.agent, self.setup.token
        newer = _REMOTE._replace(headers=REMOTE_WRITE | _VERSION_2)
        self.judge("Version 2.0", _REMOTE, await self.send(newer, token), (415, 400))
        backlog = agent.batch(range(100), samples=1500)
        self.judge(f"Backlog of {len(backlog) / 1e6:.1f} MB", _REMOTE, await agent.write(backlog), _SUCCESS)
        answer = await agent.write(agent.batch(range(_NEW_SERIES)))
        budget = f"over budget, {left_out(answer)}" if left_out(answer) else "no budget seen"
        self.judge(f"{_NEW_SERIES:,} series ({budget})", _REMOTE, answer, _SUCCESS)

    async def rate(self, path: _Path, seconds: float) -> None:
        body = self.agent.batch([0]) if path is _REMOTE else None
        deadline, sent = time.monotonic() + seconds, 0
        while sent < self.setup.load and time.monotonic() < deadline:
            answers = await asyncio.gather(
                *(self.send(path, self.setup.token, body) for _ in range(_AT_ONCE))
            )
            sent += _AT_ONCE
            if refusal := next((answer for answer in answers if not succeeded(answer)), None):
                self.judge("Over the rate", path, refusal, path.retryable)
                if retry_after(refusal) is None:
                    self.verdict.check(False, f"Over the rate, {path.name}: there is no Retry-After")
                return
        self.verdict.note(f"Over the rate, {path.name}: not reached in {sent:,} requests")


async def run(setup: Setup, verdict: Verdict) -> None:
    async with Agent(setup) as agent:
        await agent.check_access()
        trial, paths = _Trial(agent, verdict), [_REMOTE]
        for path in _OTHERS:
            if succeeded(answer := await trial.send(path, setup.token)):
                paths.append(path)
            else:
                verdict.note(f"Not tried: {path.name}. A plain write to {path.path} got {answer.cause}")
        for path in paths:
            await trial.tokens(path)
            await trial.contents(path)
        await trial.remote_write_only()
        for path in paths:
            await trial.rate(path, setup.seconds / len(paths))
        if not setup.refused_token:
            verdict.note("An expired or suspended tenant was not tried: give --refused-token")
        if not setup.stop_backends:
            verdict.note("A back end that is down was not tried: the drill stops only its own")
            return
        token = await setup.stop_backends()
        for path in paths:
            trial.judge("Back end down", path, await trial.send(path, token), _OUTAGE)


DRILL = Drill(run, seconds=60, load=3000, needs=("token",), subject="intake", app={"max_series": 500})
