"""OTLP logs. Their fields are named here as VictoriaLogs names them, to find each record's stream.

That is its resource and its event's name, unless the request gives `_stream_fields`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from keepwire.tools.intake.formats.logs import LONGEST_NAME, Item, Lot, Options, Value, in_lots
from keepwire.tools.intake.formats.otlp import parse_field
from keepwire.tools.intake.formats.protobuf import Walker, build_messages, field
from keepwire.tools.intake.left_out import LeftOut

Fields = list[tuple[str, Value]]
_Event = build_messages({"Event": [("name", 12, False, None)]})["Event"]
_AT_ONCE = 1000
_MAX_PARSED = 2 * 1024 * 1024  # The store takes no larger record.


def lots(body: bytes, options: Options, left_out: LeftOut, limit: int) -> Iterator[Lot]:
    return in_lots(_items(body, options, left_out, Walker(limit)), limit)


def _items(body: bytes, options: Options, left_out: LeftOut, walker: Walker) -> Iterator[Item]:
    for group in walker.each(memoryview(body), 1):
        resource = parse_field(Resource, group, walker)
        of_resource, head = _flattened(resource.attributes, ""), field(1, resource.SerializeToString())
        for scoped in walker.each(group, 2):
            scope = parse_field(InstrumentationScope, scoped, walker)
            shared = (
                _wanted(of_resource + _of_scope(scope), options) if options.stream_fields else of_resource
            )
            scope_head = field(1, scope.SerializeToString()) if scope.ByteSize() else b""
            remaining = walker.each(scoped, 2)
            while records := list(islice(remaining, _AT_ONCE)):
                for own, alike in _by_own_fields(records, options, left_out).items():
                    walker.spend(len(shared))
                    if (stream := options.stream_of([*shared, *own])) is None:
                        left_out.add("bad_labels", str([*shared, *own]), len(alike))
                    else:
                        yield field(1, head + field(2, scope_head + b"".join(alike))), stream, len(alike)


def _by_own_fields(
    records: list[memoryview], options: Options, left_out: LeftOut
) -> dict[tuple[tuple[str, Value], ...], list[bytes]]:
    alike = defaultdict(list)
    for encoded in map(bytes, records):
        try:
            if len(encoded) > _MAX_PARSED:
                raise DecodeError
            if options.stream_fields:
                record = LogRecord.FromString(encoded)
                own, encoded = _wanted(_of_record(record), options), record.SerializeToString()
            else:
                own = [("event_name", _Event.FromString(encoded).name.decode())]
        except (DecodeError, UnicodeError):
            left_out.add("bad_line", f"a record of {len(encoded)} bytes")
        else:
            alike[tuple(own)].append(field(2, encoded))
    return alike


def _wanted(fields: Fields, options: Options) -> Fields:
    return [(name, value) for name, value in fields if name in options.stream_fields]


def _of_scope(scope: InstrumentationScope) -> Fields:
    if not scope.ByteSize():
        return []
    named: Fields = [("scope.name", scope.name or "unknown"), ("scope.version", scope.version or "unknown")]
    return named + _flattened(scope.attributes, "scope.attributes.")


def _of_record(record: LogRecord) -> Fields:
    severity = record.severity_text or str(record.severity_number)
    return [
        *_flattened(record.body.kvlist_value.values, ""),
        *_flattened(record.attributes, ""),
        ("event_name", record.event_name),
        ("trace_id", record.trace_id.hex()),
        ("span_id", record.span_id.hex()),
        ("severity_number", str(record.severity_number)),
        ("severity_text", severity),
    ]


def _flattened(attributes: Iterable[KeyValue], prefix: str) -> Fields:
    """A prefix that is too long anyway is cut, so that nesting cannot multiply it."""
    fields: Fields = []
    for each in attributes:
        if each.key and each.value.HasField("kvlist_value"):
            fields += _flattened(each.value.kvlist_value.values, f"{(prefix + each.key)[:LONGEST_NAME]}.")
        elif each.key:
            fields.append((prefix + each.key, _value(each.value)))
    return fields


def _value(value: AnyValue) -> Value:
    """Values that differ in the store differ here."""
    if value.WhichOneof("value") in ("string_value", None):
        return value.string_value
    return (str(value).strip(),)
