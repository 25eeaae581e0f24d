"""Turns one request's body into what its back end gets, through the gate that its signal has."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from aiohttp import web

from keepwire.settings.intake import Intake
from keepwire.tools.intake.admission import Admission
from keepwire.tools.intake.bodies import MemoryLease
from keepwire.tools.intake.budgets import DailyBudgets
from keepwire.tools.intake.formats import (
    compression,
    elasticsearch,
    json_lines,
    lines,
    logs,
    loki,
    otlp,
    otlp_logs,
    otlp_metrics,
    remote_write,
    text,
    traces,
)
from keepwire.tools.intake.formats.otlp_labels import Labeller
from keepwire.tools.intake.formats.remote_write import Labels
from keepwire.tools.intake.gate import RESERVED, Gate
from keepwire.tools.intake.left_out import LeftOut
from keepwire.tools.intake.refusals import Refused
from keepwire.tools.intake.routes import Write
from keepwire.tools.intake.stream_gate import StreamGate
from keepwire.tools.intake.turns import Turn

_T = TypeVar("_T")
JSON, PROTOBUF = "application/json", "application/x-protobuf"
_REMOTE_WRITE_HEADERS = {
    "Content-Type": PROTOBUF,
    "Content-Encoding": "snappy",
    "X-Prometheus-Remote-Write-Version": "0.1.0",
}
_GROWTH = 8  # Text and OTLP grow as series, since each repeats the labels that they share.
_PARSED_GROWTH = 50  # Of the piece that a reader of logs keeps between its steps.
_WORTH_PACKING = 1024 * 1024


class Batch(NamedTuple):
    bodies: list[bytes]
    headers: Mapping[str, str]
    usage: dict[str, int]
    parameters: tuple[tuple[str, str], ...] = ()
    answer: bytes = b""  # For the agent, once the back end has taken the bodies.


def is_json(headers: Mapping[str, str]) -> bool:
    return "json" in headers.get("Content-Type", "").lower()


@dataclass
class Decoding:
    settings: Intake
    request: web.BaseRequest
    route: Write
    admission: Admission
    daily: DailyBudgets
    turn: Turn
    lease: MemoryLease
    left_out: LeftOut = field(default_factory=LeftOut)

    async def batch(self, body: bytes, encoding: str) -> Batch:
        decode = {"metrics": self._metrics, "logs": self._logs, "traces": self._traces}[self.route.signal]
        return await decode(body, encoding)

    async def _metrics(self, body: bytes, encoding: str) -> Batch:
        settings, extra = self.settings, self._extra_labels()
        limit, items, now_ms = settings.max_decoded_size, settings.max_request_items, int(time.time() * 1000)
        gate = Gate(settings, self.admission, self.left_out, self.turn.share.spend)
        await gate.catch_up()
        translation = None
        if self.route.format == "remote_write":
            encoding = compression.remote_write_encoding(body)
            data = compression.decompress(body, encoding, limit)
            parts = remote_write.parts(data, items)
            if extra:
                labelled = (remote_write.each_with_extra(part, extra, settings.max_labels) for part in parts)
                parts = remote_write.gather((each for part in labelled for each in part), _GROWTH * limit)
        else:
            data = await self._spend(self._unpack, body, encoding)
            if self.route.format == "text":
                series = text.series(data, extra, self.left_out, now_ms, items)
            else:
                labeller = Labeller(
                    self.admission.policy.settings.drop_attributes, extra, settings.max_labels
                )
                translation = otlp_metrics.Translation(labeller, self.left_out, now_ms, items)
                series = translation.series(data)
            parts = remote_write.gather(series, _GROWTH * limit)

        # Cutting and translating are slow, being Python; the usual request needs neither.
        is_plain = self.route.format == "remote_write" and len(data) <= remote_write.PART_SIZE and not extra
        in_thread = asyncio.to_thread if self.route.format == "remote_write" else self.turn.share.spend
        next_part, bodies, size, samples = partial(next, parts, b""), [], 0, 0

        async def give_way(parsed: int) -> None:
            await self.turn.give_way(self.lease, len(body) + len(data) + size + parsed)

        while part := next_part() if is_plain else await in_thread(next_part):
            if passed := await gate.filter(part, give_way):
                samples += remote_write.count_samples(passed)
                bodies.append(body if passed is data and encoding == "snappy" else compression.snappy(passed))
                if (size := size + len(bodies[-1])) > limit:  # These are held in memory that all apps share.
                    raise remote_write.too_large(limit)
            if not is_plain:
                await give_way(2 * len(part))
        rejected = translation.rejected_points(gate.passed) if translation and self.left_out.counts else 0
        return Batch(bodies, _REMOTE_WRITE_HEADERS, {"samples": samples}, answer=self._otlp_answer(rejected))

    def _extra_labels(self) -> Labels:
        labels = {}
        for each in self.request.query.getall("extra_label", ()):
            name, equals, value = each.partition("=")
            if not (name and equals):
                raise Refused("corrupt", "extra_label must be of the form name=value")
            labels[name] = value
        labels |= self.route.labels
        if len(labels) > self.settings.max_labels:
            raise Refused("corrupt", f"a request may add {self.settings.max_labels} labels")
        encoded = {
            name.encode(errors="replace"): value.encode(errors="replace") for name, value in labels.items()
        }
        # An agent may still name the tenant that it had when it wrote straight to the back end.
        return {name: value for name, value in encoded.items() if value and name not in RESERVED}

    async def _logs(self, body: bytes, encoding: str) -> Batch:
        await self.admission.catch_up()
        form, limit = self.route.format, 2 * self.settings.max_decoded_size
        options, bulk = self._log_options(), elasticsearch.Bulk(self.left_out) if form == "bulk" else None
        data = await self._spend(self._unpack, body, encoding)
        lots, content_type = await self._spend(self._lots, data, options, bulk)
        gate, parts, size = StreamGate(self.admission, self.daily, options, self.left_out), [], 0
        parsed = _PARSED_GROWTH * min(len(data), lines.STEP)
        while lot := await self._spend(next, lots, None):
            if passed := await gate.filter(lot):
                parts.append(passed)
                if (size := size + len(parts[-1])) > limit:
                    raise Refused(
                        "too_large", f"the lines take more than {limit} bytes; send smaller batches"
                    )
            del lot, passed
            await self.turn.give_way(self.lease, len(body) + 2 * len(data) + size + parsed)
        if form == "jsonline" and not gate.lines and set(self.left_out.counts) == {"bad_line"}:
            raise json_lines.none_good(self.left_out)
        if parts and form == "loki" and content_type == JSON:
            parts = loki.json_body(parts)
        del data, lots
        # Unless told otherwise, the store takes Loki's protobuf to be in snappy.
        is_snappy = form == "loki" and content_type == PROTOBUF
        bodies, headers = await self._packed(parts, content_type, 0 if is_snappy else self._plain_up_to(body))
        answer = await self._spend(bulk.answer) if bulk else self._otlp_answer(self.left_out.counts.total())
        usage = {"log_lines": gate.lines, "log_bytes": size}
        return Batch(bodies, headers, usage, tuple(options.parameters()), answer)

    def _log_options(self) -> logs.Options:
        query, headers = self.request.query, self.request.headers
        defaults = elasticsearch.DEFAULTS if self.route.format == "bulk" else {}
        if in_path := re.match("/streams/([^/]+)/", self.request.path):  # rsyslog can send no parameter.
            defaults = defaults | {"_stream_fields": [in_path[1]]}
        given = {
            name: query.getall(name, []) or headers.getall(header, []) or defaults.get(name, [])
            for name, header in logs.OPTIONS.items()
        }
        return logs.Options(given | ({"_stream_fields": []} if self.route.format == "loki" else {}))

    def _lots(
        self, data: bytes, options: logs.Options, bulk: elasticsearch.Bulk | None
    ) -> tuple[Iterator[logs.Lot], str]:
        """With the content type of the body that they make."""
        limit = self.settings.max_request_items
        if bulk:
            return bulk.lots(data, options, limit), "application/stream+json"
        if self.route.format == "jsonline":
            return json_lines.lots(data, options, self.left_out, limit), "application/stream+json"
        if self.route.format == "otlp":
            return otlp_logs.lots(data, options, self.left_out, limit), PROTOBUF
        if is_json(self.request.headers):
            return loki.json_lots(data, options, self.left_out, limit), JSON
        return loki.protobuf_lots(data, options, self.left_out, limit), PROTOBUF

    async def _traces(self, body: bytes, encoding: str) -> Batch:
        data, limit = await self._spend(self._unpack, body, encoding), self.settings.max_request_items
        spans = await self._spend(traces.count_spans, data, limit)
        parts = [await self._spend(traces.with_values, data, limit)] if spans else []
        usage = {"spans": spans, "trace_bytes": sum(map(len, parts))}
        bodies, headers = await self._packed(parts, PROTOBUF, self._plain_up_to(body))
        return Batch(bodies, headers, usage, answer=self._otlp_answer(0))

    def _unpack(self, body: bytes, encoding: str) -> bytes:
        limit, in_json = self.settings.max_decoded_size, is_json(self.request.headers)
        data = compression.decompress(body, encoding, limit)
        if self.route.format == "loki" and not in_json and encoding != "snappy":
            return compression.decompress(data, "snappy", limit)  # Most agents do not say so.
        if self.route.format == "otlp" and in_json:
            return otlp.from_json(data, self.route.signal, self.settings.max_request_items)
        return data

    def _plain_up_to(self, body: bytes) -> int:
        """What came packed is packed again, to save memory while the back end is slow."""
        return max(2 * len(body), _WORTH_PACKING)

    async def _packed(
        self, parts: list[bytes], kind: str, plain_up_to: int
    ) -> tuple[list[bytes], dict[str, str]]:
        """As one body, since an agent would send again the parts that were stored before one failed."""
        data = b"".join(parts)
        parts.clear()
        if len(data) <= plain_up_to:
            return [data] if data else [], {"Content-Type": kind}
        return [await self._spend(compression.zstd, data)], {"Content-Type": kind, "Content-Encoding": "zstd"}

    def _otlp_answer(self, rejected: int) -> bytes:
        if self.route.format != "otlp":
            return b""
        message = self.left_out.explanation() and f"left out: {self.left_out.explanation()}"
        return otlp.success(self.route.signal, rejected, message, in_json=is_json(self.request.headers))

    async def _spend(self, work: Callable[..., _T], *arguments: object) -> _T:
        return await self.turn.share.spend(partial(work, *arguments))
