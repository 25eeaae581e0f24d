"""Bodies for every write path, made without the intake's own code."""

import base64
import json
import re
import struct
import time
from typing import NamedTuple

import cramjam
from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

JSON = {"Content-Type": "application/json"}
PROTOBUF = {"Content-Type": "application/x-protobuf"}
REMOTE_WRITE = PROTOBUF | {"Content-Encoding": "snappy", "X-Prometheus-Remote-Write-Version": "0.1.0"}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def series(name, *pairs, value=1.0, at=None, **labels):
    """One series of a WriteRequest. `pairs` are for labels that keywords cannot spell, or that repeat."""
    pairs = [*([("__name__", name)] if name else []), *pairs, *labels.items()]
    encoded = b"".join(field(1, field(1, key.encode()) + field(2, str(text).encode())) for key, text in pairs)
    sample = b"\x09" + struct.pack("<d", value) + b"\x10" + varint(at or int(time.time() * 1000))
    return field(1, encoded + field(2, sample))


def many(name, count, start=0):
    return b"".join(series(name, n=number) for number in range(start, start + count))


def snappy(data):
    return bytes(cramjam.snappy.compress_raw(data))


def zstd(data):
    return bytes(cramjam.zstd.compress(data))


def attributes(**values):
    return [{"key": key, "value": {"string_value": text}} for key, text in values.items()]


def otlp_metrics(*metrics, **resource):
    group = {"resource": {"attributes": attributes(**resource)}, "scope_metrics": [{"metrics": metrics}]}
    return ExportMetricsServiceRequest(resource_metrics=[group]).SerializeToString()


def gauge(name, **labels):
    return {"name": name, "gauge": {"data_points": [{"as_double": 1, "attributes": attributes(**labels)}]}}


def otlp_logs(*records, **resource):
    """A record is its text, or all of its fields."""
    records = [{"body": {"string_value": each}} if isinstance(each, str) else each for each in records]
    group = {"resource": {"attributes": attributes(**resource)}, "scope_logs": [{"log_records": records}]}
    return ExportLogsServiceRequest(resource_logs=[group]).SerializeToString()


def otlp_traces(name):
    span = {"name": name, "trace_id": b"\1" * 16, "span_id": b"\2" * 8}
    group = {
        "resource": {"attributes": attributes(**{"service.name": name})},
        "scope_spans": [{"spans": [span]}],
    }
    return ExportTraceServiceRequest(resource_spans=[group]).SerializeToString()


def as_json(request, kind=ExportTraceServiceRequest):
    """OTLP's JSON, which has ids in hexadecimal."""
    text = MessageToJson(kind.FromString(request), use_integers_for_enums=True)
    return re.sub(r'(?<=Id": ")[^"]+', lambda found: base64.b64decode(found[0]).hex(), text).encode()


def json_line(text, **fields):
    return json.dumps({"_msg": text, **fields}).encode() + b"\n"


def bulk(text, **fields):
    return b'{"create":{}}\n' + json.dumps({"message": text, **fields}).encode() + b"\n"


def loki_json(text, **labels):
    return json.dumps({"streams": [{"stream": labels, "values": [[str(time.time_ns()), text]]}]}).encode()


def loki_protobuf(text, **labels):
    written = ", ".join(f"{name}={json.dumps(value)}" for name, value in labels.items())
    entry = field(1, b"\x08" + varint(int(time.time()))) + field(2, text.encode())
    return field(1, field(1, f"{{{written}}}".encode()) + field(2, entry))


class Path(NamedTuple):
    url: str
    signal: str
    headers: dict
    body: object  # Makes a body that holds one thing, with the name that it is given.
    success: int


PATHS = [
    Path("/api/v1/write", "metrics", REMOTE_WRITE, lambda name: snappy(series(name)), 204),
    Path("/api/v1/import/prometheus", "metrics", {}, lambda name: f"{name} 1\n".encode(), 204),
    Path("/v1/metrics", "metrics", PROTOBUF, lambda name: otlp_metrics(gauge(name)), 200),
    Path("/insert/jsonline", "logs", {}, json_line, 200),
    Path("/logs/jsonline", "logs", {}, json_line, 200),
    Path("/v1/logs", "logs", PROTOBUF, otlp_logs, 200),
    Path("/v1/traces", "traces", PROTOBUF, otlp_traces, 200),
]
