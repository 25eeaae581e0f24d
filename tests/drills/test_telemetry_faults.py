"""Each telemetry drill fails on an intake that has its fault."""

import asyncio
import re
import subprocess
from contextlib import asynccontextmanager

import cramjam
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from keepwire.tools.bench.drills.agent import METRIC, otlp_log, otlp_span
from keepwire.tools.bench.drills.base import CannotRun
from tests.drills.rig import drill

pytestmark = pytest.mark.slow
TOKENS = {"token": "write", "read_token": "read"}


class Intake:
    """Stores which series it was sent. A subclass overrides `refuse`, `accept` or `query`."""

    write_paths = ("/api/v1/write",)

    def __init__(self):
        self.series = set()

    def refuse(self):
        return 401

    def accept(self, body):
        self.series.update(re.findall(rb"series\x12\x0a(\d{10})", bytes(cramjam.snappy.decompress_raw(body))))
        return 204

    def query(self):
        return 200

    async def _write(self, request):
        body, known = await request.read(), request.headers.get("Authorization") == "Bearer write"
        return web.Response(status=self.accept(body) if known else self.refuse())

    async def _query(self, request):
        return web.json_response({}, status=self.query())

    async def _series(self, request):
        return web.json_response({"data": [{"series": each.decode()} for each in self.series]})

    @asynccontextmanager
    async def running(self):
        app = web.Application(client_max_size=1 << 20)  # As nginx's default.
        app.add_routes([web.post(path, self._write) for path in self.write_paths])
        app.router.add_get("/api/v1/query_range", self._query)
        app.router.add_get("/api/v1/series", self._series)
        async with HttpServer(app) as server:
            yield server.port


@pytest.fixture
def backend():
    """A process that stands for the store, to be watched and to die."""
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as process:
        yield process


async def test_cardinality_finds_the_number_of_series_at_which_the_back_end_dies(backend):
    class Dies(Intake):
        def accept(self, body):
            status = super().accept(body)
            if len(self.series) > 300 and backend.returncode is None:
                backend.communicate()
            return status

    async with Dies().running() as port:
        outcome = await drill("cardinality", port, **TOKENS, load=1600, seconds=1, pid=backend.pid)
    assert outcome.found("400 series", "1 restarts")
    assert "Capacity: 200 series at once" in outcome.text


async def test_cardinality_finds_a_budget_that_refuses_known_series_too():
    class RefusesAll(Intake):
        def accept(self, body):
            return 429 if len(self.series) > 150 else super().accept(body)

    async with RefusesAll().running() as port:
        outcome = await drill("cardinality", port, **TOKENS, load=1600, seconds=1)
    assert outcome.found("200 series", "HTTP 429")


async def test_cardinality_finds_series_that_are_accepted_and_not_stored():
    class Forgets(Intake):
        def accept(self, body):
            return 204

    async with Forgets().running() as port:
        outcome = await drill("cardinality", port, **TOKENS, load=32, seconds=1, timeout=1)
    assert outcome.found("cannot be read back")


async def test_refusals_finds_each_status_that_harms_an_agent():
    class Careless(Intake):
        requests = 0

        def refuse(self):
            return 500  # What auth_request makes of a 402.

        def accept(self, body):
            self.requests += 1
            return 429 if self.requests > 10 else 204

    async with Careless().running() as port:
        outcome = await drill("refusals", port, **TOKENS, refused_token="expired")
    assert outcome.found("Refused tenant", "HTTP 500", "Expected 401 or 403 or 503")
    assert outcome.found("Corrupt body", "HTTP 204", "take it as stored")
    assert outcome.found("Version 2.0", "HTTP 204")
    assert outcome.found("Body of 40 MB")
    assert outcome.found("Backlog of")
    assert outcome.found("Over the rate", "HTTP 429", "Prometheus discards")
    assert outcome.found("no Retry-After")
    assert "Not tried: OTLP metrics" in outcome.text


async def test_refusals_finds_statuses_that_lose_logs_and_traces():
    class Careless(Intake):
        write_paths = ("/api/v1/write", "/v1/logs", "/v1/traces", "/insert/jsonline")

        def refuse(self):
            return 500

        def accept(self, body):
            return 503 if body.startswith(b"\xff") else 200

    async with Careless().running() as port:
        outcome = await drill("refusals", port, token="write", load=1)
    for path in ("OTLP logs", "OTLP traces"):
        assert outcome.found(f"Unknown token, {path}: HTTP 500; exporters discard")
    assert outcome.found("Unknown token, JSON logs: HTTP 500; agents retry")
    assert outcome.found("Corrupt body, JSON logs: HTTP 503; agents retry")


def test_its_log_record_and_span_are_what_opentelemetry_reads():
    (record,) = ExportLogsServiceRequest.FromString(otlp_log()).resource_logs[0].scope_logs[0].log_records
    (span,) = ExportTraceServiceRequest.FromString(otlp_span()).resource_spans[0].scope_spans[0].spans
    assert (record.body.string_value, span.name, len(span.trace_id)) == (METRIC, METRIC, 16)
    assert record.time_unix_nano > 0
    assert 0 < span.start_time_unix_nano <= span.end_time_unix_nano


async def test_angry_client_finds_a_limit_that_its_neighbours_share():
    class OneAllowance(Intake):
        refusals = 0

        def refuse(self):
            self.refusals += 1
            return 401

        def accept(self, body):
            return 503 if self.refusals > 1 else 204

    async with OneAllowance().running() as port:
        outcome = await drill("angry-client", port, **TOKENS, load=4, seconds=1.5)
    assert outcome.found("writes meanwhile", "HTTP 503")
    assert not outcome.found("writes before")


async def test_heavy_read_finds_a_query_that_takes_the_store_down(backend):
    class Fragile(Intake):
        def query(self):
            if backend.returncode is None:
                backend.communicate()
            return 502

        def accept(self, body):
            return super().accept(body) if backend.returncode is None else 503

    async with Fragile().running() as port:
        outcome = await drill("heavy-read", port, **TOKENS, load=10, seconds=1, pid=backend.pid)
    assert outcome.found("Wide queries", "HTTP 502")
    assert outcome.found("Writes meanwhile", "HTTP 503")
    assert outcome.found("1 processes ended")


async def test_heavy_read_finds_queries_that_never_end():
    class Hangs(Intake):
        async def _query(self, request):
            await asyncio.Future()

    async with Hangs().running() as port:
        outcome = await drill("heavy-read", port, **TOKENS, load=10, seconds=0.1, timeout=1)
    assert outcome.found("Wide queries", "x timeout")


async def test_a_wrong_token_gets_no_verdict():
    async with Intake().running() as port:
        with pytest.raises(CannotRun, match="a plain write with --token failed: HTTP 401"):
            await drill("refusals", port, token="mistyped")
