"""What OTLP/HTTP's three signals share: their JSON, their answers, and parsing a small part of a request."""

import base64
from typing import Any

import msgspec
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from keepwire.tools.intake.formats import json_text, lines
from keepwire.tools.intake.formats.protobuf import Walker, corrupt, field, varint
from keepwire.tools.intake.refusals import Refused
from keepwire.tools.intake.routes import Signal

_MAX_PARSED = 256 * 1024  # Of one resource, scope or data point.
_REQUESTS: dict[Signal, Any] = {"metrics": MetricsData, "logs": LogsData, "traces": TracesData}
_REJECTED = {"metrics": "rejectedDataPoints", "logs": "rejectedLogRecords", "traces": "rejectedSpans"}
_IDS = {"traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id"}
_DOCUMENT = msgspec.json.Decoder(dict[str, Any])


def from_json(body: bytes, signal: Signal, limit: int) -> bytes:
    """The same request in protobuf."""
    json_text.check_values(body, limit)
    document = json_text.load(_DOCUMENT, lines.as_utf8(body))
    try:
        _ids_to_base64(document)
        request = json_format.ParseDict(document, _REQUESTS[signal](), ignore_unknown_fields=True)
    except (json_format.ParseError, ValueError, OverflowError, RecursionError) as error:
        raise json_text.Unreadable(str(error)) from None
    if any(document.values()) and not request.ByteSize():  # Such as logs, on the path for traces.
        raise Refused("corrupt", f"the body holds no {signal}")
    return bytes(request.SerializeToString())


def _ids_to_base64(value: object) -> None:
    """OTLP writes them in hexadecimal, unlike protobuf's own JSON."""
    if isinstance(value, dict):
        for key in _IDS.intersection(value):
            if isinstance(value[key], str):
                value[key] = base64.b64encode(bytes.fromhex(value[key])).decode()
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _ids_to_base64(each)


def success(signal: Signal, rejected: int, message: str, *, in_json: bool) -> bytes:
    if in_json:
        partial = {_REJECTED[signal]: str(rejected), "errorMessage": message}
        return msgspec.json.encode({"partialSuccess": partial} if message else {})
    return field(1, b"\x08" + varint(rejected) + field(2, message.encode())) if message else b""


def failure(message: str, *, in_json: bool) -> bytes:
    """A google.rpc.Status, which is where the Collector looks for a reason."""
    text = message.encode(errors="replace")
    return msgspec.json.encode({"message": text.decode()}) if in_json else field(2, text)


def parse_field(message: Any, group: memoryview, walker: Walker) -> Any:
    """The resource or the scope, which is a group's field 1. It may come in pieces."""
    whole = bytearray()
    for piece in walker.each(group, 1):
        whole += piece
    return parse(message, memoryview(whole))


def parse(message: Any, encoded: memoryview) -> Any:
    if len(encoded) > _MAX_PARSED:
        raise Refused("too_large", f"a resource or a data point may take {_MAX_PARSED} bytes")
    try:
        return message.FromString(bytes(encoded))
    except DecodeError:
        raise corrupt() from None
