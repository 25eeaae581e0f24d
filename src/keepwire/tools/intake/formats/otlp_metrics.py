"""OTLP metrics become Prometheus series here, named as VictoriaMetrics itself names them.

Left to the back end, that step could make labels and series that the tenant's checks never saw.
"""

import math
import struct
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.metrics.v1 import metrics_pb2
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from keepwire.tools.intake.formats.otlp import parse, parse_field
from keepwire.tools.intake.formats.otlp_labels import Labeller, Origin, decimal
from keepwire.tools.intake.formats.protobuf import Walker
from keepwire.tools.intake.formats.remote_write import NAME, Labels, encode_series
from keepwire.tools.intake.left_out import LeftOut

Samples = Iterator[tuple[bytes, Labels, float]]  # A suffix for the name, more labels, the value.

_RANGE = b"%.3e...%.3e"
_NO_RECORDED_VALUE = 1
(_STALE,) = struct.unpack("<d", struct.pack("<Q", 0x7FF0000000000002))  # Prometheus's end-of-series NaN.
_NO_POINT = 0


class _BadPoint(Exception):
    pass


class Translation:
    """One request's. It remembers which data point made each series, since OTLP's answer counts points."""

    def __init__(self, labeller: Labeller, left_out: LeftOut, now_ms: int, limit: int) -> None:
        self._labeller, self._left_out, self._now_ms = labeller, left_out, now_ms
        self._walker = Walker(limit)
        self._points = 0
        self._point_of_series = array("I")

    def series(self, request: bytes) -> Iterator[bytes]:
        walker = self._walker
        for group in walker.each(memoryview(request), 1):
            origin = self._labeller.origin(parse_field(Resource, group, walker))
            for scoped in walker.each(group, 2):
                origin.enter(parse_field(InstrumentationScope, scoped, walker))
                for metric in walker.each(scoped, 2):
                    yield from self._series_of(metric, origin)
            if info := origin.target_info():
                self._point_of_series.append(_NO_POINT)
                yield encode_series(info, 1, self._now_ms)

    def rejected_points(self, passed: bytearray) -> int:
        """`passed` has a flag for each series. A point is rejected if any of its series is."""
        points = {point for point, flag in zip(self._point_of_series, passed, strict=True) if not flag}
        return len(points - {_NO_POINT}) + self._left_out.counts["bad_point"]

    def _series_of(self, metric: memoryview, origin: Origin) -> Iterator[bytes]:
        walker = self._walker
        fields = {number: metric[start:end] for number, start, end in walker.spans(metric) if number < 12}
        name = bytes(fields.get(1, b""))
        is_namesake = origin.is_namesake(name)
        for number in fields.keys() & _KINDS.keys():
            message, samples_of = _KINDS[number]
            for encoded in walker.each(fields[number], 1):
                point = parse(message, encoded)
                if samples_of is _exponential_histogram:  # Empty buckets cost time too.
                    walker.spend(len(point.positive.bucket_counts) + len(point.negative.bucket_counts))
                own = self._labeller.labels(point.attributes)
                stamp = point.time_unix_nano // 10**6 or self._now_ms
                self._points += 1
                try:
                    for suffix, more, value in samples_of(point):
                        labels = origin.around(own | more | {NAME: name and name + suffix}, is_namesake)
                        self._point_of_series.append(self._points)
                        yield encode_series(
                            labels, _STALE if point.flags & _NO_RECORDED_VALUE else value, stamp
                        )
                except _BadPoint as error:
                    self._left_out.add("bad_point", f"{name[:200].decode(errors='replace')}: {error}")


def _number(point: metrics_pb2.NumberDataPoint) -> Samples:
    yield b"", {}, point.as_int if point.HasField("as_int") else point.as_double


def _summary(point: metrics_pb2.SummaryDataPoint) -> Samples:
    yield b"_count", {}, point.count
    yield b"_sum", {}, point.sum
    for each in point.quantile_values:
        yield b"", {b"quantile": decimal(each.quantile).encode()}, each.value


def _histogram(point: metrics_pb2.HistogramDataPoint) -> Samples:
    if point.bucket_counts and len(point.bucket_counts) != len(point.explicit_bounds) + 1:
        raise _BadPoint("a histogram must have one more bucket than it has bounds")
    yield from _totals(point)
    for bound, below in zip(
        (*point.explicit_bounds, math.inf), accumulate(point.bucket_counts), strict=False
    ):
        yield b"_bucket", {b"le": decimal(bound).encode()}, below


def _exponential_histogram(point: metrics_pb2.ExponentialHistogramDataPoint) -> Samples:
    def bound(index: int) -> float:
        return math.pow(2, min(math.ldexp(index, -point.scale), 1023.9999))

    if not -20 <= point.scale <= 30:
        raise _BadPoint(f"an exponential histogram cannot have the scale {point.scale}")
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
