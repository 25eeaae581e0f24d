"""OTLP/HTTP. Metrics become Prometheus series here, named as VictoriaMetrics itself names them.

Left to the back end, that step could make labels and series that the tenant's checks never saw.
"""

import base64
import json
import math
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from itertools import accumulate
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.metrics.v1 import metrics_pb2
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from keepwire.tools.intake.protobuf import Walker, corrupt, field, too_many, varint
from keepwire.tools.intake.refusals import Refused
from keepwire.tools.intake.remote_write import NAME, encode_series

Labels = dict[bytes, bytes]
Samples = Iterator[tuple[bytes, Labels, float]]  # A suffix for the name, more labels, the value.

_MAX_PARSED = 256 * 1024  # Of one resource or data point.
_RANGE = b"%.3e...%.3e"
_NO_RECORDED_VALUE = 1
(_STALE,) = struct.unpack("<d", struct.pack("<Q", 0x7FF0000000000002))  # Prometheus's end-of-series NaN.


def count_records(request: bytes, limit: int) -> int:
    """Log records or spans. Both sit in field 2 of each scope, in field 2 of each resource."""
    walker = Walker(limit)
    scopes = (scope for each in walker.each(memoryview(request), 1) for scope in walker.each(each, 2))
    count = sum(1 for scope in scopes for _ in walker.each(scope, 2))
    if count > limit:
        raise too_many(limit)
    return count


def partial_success(rejected: int, message: str) -> bytes:
    return field(1, b"\x08" + varint(rejected) + field(2, message.encode()))


def failure(message: str) -> bytes:
    """A google.rpc.Status, which is where the Collector looks for a reason."""
    return field(2, message.encode(errors="replace"))


def metric_series(request: bytes, now_ms: int, limit: int) -> Iterator[bytes]:
    walker = Walker(limit)
    for group in walker.each(memoryview(request), 1):
        resource = bytearray()
        for piece in walker.each(group, 1):  # It may come in pieces, and the limit is on the whole.
            resource += piece
        shared = _labels(_parse(Resource, memoryview(resource)).attributes)
        for scope in walker.each(group, 2):
            for metric in walker.each(scope, 2):
                yield from _series_of(metric, shared, walker, now_ms)


def _series_of(metric: memoryview, shared: Labels, walker: Walker, now_ms: int) -> Iterator[bytes]:
    fields = {number: metric[start:end] for number, start, end in walker.spans(metric)}
    name = bytes(fields.get(1, b""))
    for number in fields.keys() & _KINDS.keys():
        message, samples_of = _KINDS[number]
        for encoded in walker.each(fields[number], 1):
            point = _parse(message, encoded)
            if isinstance(point, metrics_pb2.ExponentialHistogramDataPoint):  # Empty buckets cost time too.
                walker.spend(len(point.positive.bucket_counts) + len(point.negative.bucket_counts))
            labels = shared | _labels(point.attributes)
            stamp = point.time_unix_nano // 10**6 or now_ms
            for suffix, more, value in samples_of(point):
                value = _STALE if point.flags & _NO_RECORDED_VALUE else value
                yield encode_series(labels | more | {NAME: name and name + suffix}, value, stamp)


def _parse(message: Any, encoded: memoryview) -> Any:
    if len(encoded) > _MAX_PARSED:
        raise Refused("too_large", f"a resource or a data point may take {_MAX_PARSED} bytes")
    try:
        return message.FromString(bytes(encoded))
    except DecodeError:
        raise corrupt() from None


def _number(point: metrics_pb2.NumberDataPoint) -> Samples:
    yield b"", {}, point.as_int if point.HasField("as_int") else point.as_double


def _summary(point: metrics_pb2.SummaryDataPoint) -> Samples:
    yield b"_count", {}, point.count
    yield b"_sum", {}, point.sum
    for each in point.quantile_values:
        yield b"", {b"quantile": _decimal(each.quantile).encode()}, each.value


def _histogram(point: metrics_pb2.HistogramDataPoint) -> Samples:
    if point.bucket_counts and len(point.bucket_counts) != len(point.explicit_bounds) + 1:
        raise Refused("corrupt", "a histogram must have one more bucket than it has bounds")
    yield from _totals(point)
    for bound, below in zip(
        (*point.explicit_bounds, math.inf), accumulate(point.bucket_counts), strict=False
    ):
        yield b"_bucket", {b"le": _decimal(bound).encode()}, below


def _exponential_histogram(point: metrics_pb2.ExponentialHistogramDataPoint) -> Samples:
    def bound(index: int) -> float:
        return math.pow(2, min(math.ldexp(index, -point.scale), 1023.9999))

    if not -20 <= point.scale <= 30:
        raise Refused("corrupt", f"an exponential histogram cannot have the scale {point.scale}")
    yield from _totals(point)
    ranges = Counter({_RANGE % (0, point.zero_threshold): point.zero_count})
    for sign, side in ((1, point.positive), (-1, point.negative)):
        for index, count in enumerate(side.bucket_counts, side.offset):
            low, high = sorted((sign * bound(index), sign * bound(index + 1)))
            ranges[_RANGE % (low, high)] += count  # At a fine scale, neighbours have the same four digits.
    for text, total in ranges.items():
        if total:
            yield b"_bucket", {b"vmrange": text}, total


def _totals(point: metrics_pb2.HistogramDataPoint | metrics_pb2.ExponentialHistogramDataPoint) -> Samples:
    yield b"_count", {}, point.count
    if point.HasField("sum"):
        yield b"_sum", {}, point.sum


_KINDS: dict[int, tuple[Any, Callable[[Any], Samples]]] = {  # By their field in a Metric.
    5: (metrics_pb2.NumberDataPoint, _number),
    7: (metrics_pb2.NumberDataPoint, _number),
    9: (metrics_pb2.HistogramDataPoint, _histogram),
    10: (metrics_pb2.ExponentialHistogramDataPoint, _exponential_histogram),
    11: (metrics_pb2.SummaryDataPoint, _summary),
}


def _labels(attributes: Iterable[KeyValue]) -> Labels:
    return {each.key.encode(): text.encode() for each in attributes if (text := _text(_plain(each.value)))}


def _plain(value: AnyValue) -> object:
    match kind := value.WhichOneof("value"):
        case None:
            return ""
        case "array_value":
            return [_plain(each) for each in value.array_value.values]
        case "kvlist_value":
            return {each.key: _plain(each.value) for each in value.kvlist_value.values}
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
    return getattr(value, kind)


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return _decimal(value)
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _decimal(number: float) -> str:
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "+Inf" if number > 0 else "-Inf"
    return format(Decimal(repr(number)), "f").removesuffix(".0")
