"""A write, from its body to the back end's answer. Nothing is queued: the agent retries what fails."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

from aiohttp import web

from keepwire.settings.intake import Intake
from keepwire.tenants.policy import AppPolicy
from keepwire.tools.intake.admission import Admission
from keepwire.tools.intake.backends import Backends, unavailable
from keepwire.tools.intake.bodies import MemoryLease
from keepwire.tools.intake.budgets import DailyBudgets
from keepwire.tools.intake.decoding import JSON, PROTOBUF, Batch, Decoding, is_json
from keepwire.tools.intake.formats import compression
from keepwire.tools.intake.ledger import Ledger, Ledgers
from keepwire.tools.intake.left_out import LeftOut
from keepwire.tools.intake.refusals import Refused
from keepwire.tools.intake.routes import ELASTICSEARCH_HEADERS, Signal, Write
from keepwire.tools.intake.turns import Turns

if TYPE_CHECKING:
    from keepwire.tools.intake.shared import Shared

BUDGETED: dict[Signal, str] = {"metrics": "samples", "logs": "log_bytes", "traces": "trace_bytes"}
_OTLP_TIMEOUT = 8.0  # An OpenTelemetry SDK waits 10 s, and its retry must fit in too.


def check_format(route: Write, headers: Mapping[str, str]) -> str:
    """Returns the body's encoding."""
    kind = "".join(headers.get("Content-Type", "").lower().replace('"', "").split())
    encoding = headers.get("Content-Encoding", "").strip().lower() or "identity"
    if route.format == "remote_write":
        # To a parser of 1.0, a request of 2.0 is valid and empty.
        other_message = "proto=" in kind and "proto=prometheus.writerequest" not in kind
        if other_message or headers.get("X-Prometheus-Remote-Write-Version", "").startswith("2"):
            raise Refused("unsupported", "remote write 2.0 is not supported; send prometheus.WriteRequest")
    elif route.format == "text" and "io.prometheus.client" in kind:
        raise Refused("unsupported", "this path takes Prometheus's text format, and not its protobuf")
    known = ("identity", "snappy", "zstd") if route.format == "remote_write" else compression.ENCODINGS
    if encoding not in known:
        raise Refused("unsupported", f"this path takes the encodings {', '.join(known[1:])}")
    return encoding


class Writer:
    def __init__(
        self,
        settings: Intake,
        backends: Backends,
        ledgers: Ledgers,
        daily: DailyBudgets,
        shared: "Shared | None",
    ) -> None:
        self.daily = daily
        self.turns = Turns(settings)
        self._settings = settings
        self._backends = backends
        self._ledgers = ledgers
        self._shared = shared

    async def write(
        self, request: web.BaseRequest, route: Write, policy: AppPolicy, ledger: Ledger, lease: MemoryLease
    ) -> web.Response:
        encoding, metric = check_format(route, request.headers), BUDGETED[route.signal]
        self.daily.check(policy, metric)
        body = await lease.read(request, self._settings.max_body_size)
        tracker = ledger.streams if route.signal == "logs" else ledger.series
        admission = Admission(policy, self._ledgers, ledger, tracker, self._shared)
        with ExitStack() as on_its_way:
            async with self.turns.take(policy, ledger) as turn:
                if request.transport is None:
                    raise Refused("busy", "the agent gave up waiting")
                self.daily.check(policy, metric)
                lease.check()
                if route.format != "remote_write":
                    turn.share.check()
                decoding = Decoding(self._settings, request, route, admission, self.daily, turn, lease)
                batch = await decoding.batch(body, encoding)
                del body
                on_its_way.callback(batch.bodies.clear)  # A failure's traceback may outlive the lease.
                lease.resize(sum(map(len, batch.bodies)) + len(batch.answer))
                lease.check_account()
                on_its_way.enter_context(self.daily.reserve(policy, metric, batch.usage[metric]))
            await self._send(route, policy, batch)
        lease.resize(len(batch.answer))
        for unit, amount in batch.usage.items():
            ledger.take(unit, amount)
            self.daily.meter.add(policy, unit, amount)
        ledger.note(decoding.left_out)
        return _success(route, request, batch.answer, decoding.left_out)

    async def _send(self, route: Write, policy: AppPolicy, batch: Batch) -> None:
        timeout = self._settings.backend_timeout
        try:
            async with asyncio.timeout(min(timeout, _OTLP_TIMEOUT) if route.format == "otlp" else timeout):
                for body in batch.bodies:
                    await self._backends.write(policy.identity, route, body, batch.parameters, batch.headers)
        except TimeoutError:
            raise unavailable(route.signal, "it did not answer in time") from None


def _success(route: Write, request: web.BaseRequest, answer: bytes, left_out: LeftOut) -> web.Response:
    headers = {"X-Keepwire-Left-Out": left_out.summary()} if left_out.counts else {}
    if route.format == "otlp":
        kind = JSON if is_json(request.headers) else PROTOBUF
        return web.Response(body=answer, content_type=kind, headers=headers)
    if route.format == "bulk":
        return web.Response(body=answer, content_type=JSON, headers=headers | ELASTICSEARCH_HEADERS)
    if route.format == "jsonline" or route.labels:  # The Pushgateway's clients do not all take 204.
        return web.Response(text=left_out.explanation(), headers=headers)
    return web.Response(status=204, headers=headers)
