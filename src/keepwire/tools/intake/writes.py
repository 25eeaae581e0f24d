"""A write, from its body to the back end's answer. Nothing is queued: the agent retries what fails."""

import asyncio
import gzip
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from aiohttp import web

from keepwire.settings.intake import Intake
from keepwire.tenants.meter import Meter
from keepwire.tenants.policy import AppPolicy
from keepwire.tools.intake import attributes, compression, lines, otlp, remote_write
from keepwire.tools.intake.backends import Backends, unavailable
from keepwire.tools.intake.bodies import MemoryLease
from keepwire.tools.intake.gate import Gate
from keepwire.tools.intake.ledger import Ledger
from keepwire.tools.intake.refusals import Refused
from keepwire.tools.intake.routes import Write
from keepwire.tools.intake.turns import Share, Turns

if TYPE_CHECKING:
    from keepwire.tools.intake.shared import Shared

PROTOBUF = "application/x-protobuf"
_UNITS = {"metrics": "samples", "logs": "log_lines", "traces": "spans"}
_REMOTE_WRITE_HEADERS = {
    "Content-Type": PROTOBUF,
    "Content-Encoding": "snappy",
    "X-Prometheus-Remote-Write-Version": "0.1.0",
}
_LOG_OPTIONS = {  # VictoriaLogs takes each as a parameter or as a header.
    "_msg_field": "VL-Msg-Field",
    "_time_field": "VL-Time-Field",
    "_stream_fields": "VL-Stream-Fields",
    "ignore_fields": "VL-Ignore-Fields",
    "decolorize_fields": "VL-Decolorize-Fields",
    "extra_fields": "VL-Extra-Fields",
}
_OTLP_TIMEOUT = 8.0  # An OpenTelemetry SDK waits 10 s, and its retry must fit in too.
_GROWTH = 8  # Text and OTLP grow as series, since each repeats the labels that they share.


class _Batch(NamedTuple):
    bodies: list[bytes]
    headers: Mapping[str, str]
    taken: int
    left_out: Counter[str]


def check_format(route: Write, headers: Mapping[str, str]) -> str:
    """Returns the body's encoding."""
    kind = "".join(headers.get("Content-Type", "").lower().replace('"', "").split())
    encoding = headers.get("Content-Encoding", "").strip().lower() or "identity"
    if route.format == "remote_write":
        # To a parser of 1.0, a request of 2.0 is valid and empty.
        other_message = "proto=" in kind and "proto=prometheus.writerequest" not in kind
        if other_message or headers.get("X-Prometheus-Remote-Write-Version", "").startswith("2"):
            raise Refused("unsupported", "remote write 2.0 is not supported; send prometheus.WriteRequest")
    elif route.format == "otlp" and "json" in kind:
        raise Refused("unsupported", "OTLP in JSON is not supported; use the protocol http/protobuf")
    known = ("identity", "snappy", "zstd") if route.format == "remote_write" else compression.ENCODINGS
    if encoding not in known:
        raise Refused("unsupported", f"this path takes the encodings {', '.join(known[1:])}")
    return encoding


class Writer:
    def __init__(self, settings: Intake, backends: Backends, meter: Meter, shared: "Shared | None") -> None:
        self._settings = settings
        self._backends = backends
        self._meter = meter
        self._shared = shared
        self.turns = Turns(settings)

    async def write(
        self, request: web.BaseRequest, route: Write, policy: AppPolicy, ledger: Ledger, lease: MemoryLease
    ) -> web.Response:
        encoding = check_format(route, request.headers)
        body = await lease.read(request, self._settings.max_body_size)
        async with self.turns.take(policy, ledger) as share:
            if request.transport is None:
                raise Refused("busy", "the agent gave up waiting")
            lease.check()
            if route.format != "remote_write":
                share.check()
            if route.signal == "metrics":
                batch = await self._metrics(route, body, encoding, policy, ledger, share)
            else:
                batch = await share.spend(partial(self._records, route, body, encoding))
            del body
            lease.resize(sum(map(len, batch.bodies)))
        await self._send(request, route, policy, batch)
        ledger.take(_UNITS[route.signal], batch.taken)
        self._meter.add(policy, _UNITS[route.signal], batch.taken)
        for cause, count in batch.left_out.items():
            ledger.counts["left_out", cause] += count
        return _success(route, batch.left_out)

    async def _send(self, request: web.BaseRequest, route: Write, policy: AppPolicy, batch: _Batch) -> None:
        options = []
        if route.signal == "logs":
            for name, header in _LOG_OPTIONS.items():
                values = request.query.getall(name, None) or request.headers.getall(header, [])
                options += [(name, value) for value in values]
        timeout = self._settings.backend_timeout
        try:
            async with asyncio.timeout(min(timeout, _OTLP_TIMEOUT) if route.format == "otlp" else timeout):
                for body in batch.bodies:
                    await self._backends.write(policy.identity, route, body, options, batch.headers)
        except TimeoutError:
            raise unavailable(route.signal, "it did not answer in time") from None

    async def _metrics(
        self, route: Write, body: bytes, encoding: str, policy: AppPolicy, ledger: Ledger, share: Share
    ) -> _Batch:
        gate = Gate(self._settings, policy, ledger, self._shared)
        await gate.catch_up()
        limit = self._settings.max_decoded_size
        if route.format == "remote_write":
            encoding = compression.remote_write_encoding(body)
            data = compression.decompress(body, encoding, limit)
        else:
            data = await share.spend(partial(compression.decompress, body, encoding, limit))
        is_plain = route.format == "remote_write" and len(data) <= remote_write.PART_SIZE
        parts, bodies, samples = self._parts(route, data), [], 0
        next_part = partial(next, parts, b"")
        in_thread = asyncio.to_thread if route.format == "remote_write" else share.spend
        # Cutting and translating are slow, being Python; the usual request needs neither.
        while part := next_part() if is_plain else await in_thread(next_part):
            if passed := await gate.filter(part):
                samples += remote_write.count_samples(passed)
                bodies.append(body if passed is data and encoding == "snappy" else compression.snappy(passed))
                if sum(map(len, bodies)) > limit:  # These are held in memory that all apps share.
                    raise remote_write.too_large(limit)
        return _Batch(bodies, _REMOTE_WRITE_HEADERS, samples, gate.left_out)

    def _parts(self, route: Write, data: bytes) -> Iterator[bytes]:
        limit = self._settings.max_request_items
        if route.format == "remote_write":
            return remote_write.parts(data, limit)
        translate = lines.text_series if route.format == "text" else otlp.metric_series
        series = translate(data, int(time.time() * 1000), limit)
        return remote_write.gather(series, _GROWTH * self._settings.max_decoded_size)

    def _records(self, route: Write, body: bytes, encoding: str) -> _Batch:
        limit = self._settings.max_request_items
        data = compression.decompress(body, encoding, self._settings.max_decoded_size)
        if route.format == "otlp":
            headers, count, bad = {"Content-Type": PROTOBUF}, otlp.count_records(data, limit), 0
            if route.signal == "traces":
                data = attributes.with_values(data, limit)
        else:
            good, bad = lines.json_lines(data, limit)
            headers, count, data = {"Content-Type": "application/stream+json"}, len(good), b"\n".join(good)
        if len(data) > max(2 * len(body), 1024 * 1024):  # Saves memory while the back end is slow.
            headers["Content-Encoding"], data = "gzip", gzip.compress(data, 1)
        return _Batch([data] if count else [], headers, count, +Counter(bad_line=bad))


def _success(route: Write, left_out: Counter[str]) -> web.Response:
    summary = ", ".join(f"{cause}={count}" for cause, count in left_out.items())
    headers = {"X-Keepwire-Left-Out": summary} if left_out else None
    if route.format == "otlp":
        body = otlp.partial_success(left_out.total(), f"series left out: {summary}") if left_out else b""
        return web.Response(body=body, content_type=PROTOBUF, headers=headers)
    return web.Response(status=200 if route.format == "jsonline" else 204, headers=headers)
