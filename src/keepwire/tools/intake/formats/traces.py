"""Counts a request's spans, and keeps from VictoriaTraces what would crash it, again at each retry.

OTLP allows an attribute without a value, which is one such thing. It gets an empty value.
"""

from typing import Any

from google.protobuf.message import DecodeError

from keepwire.tools.intake.formats.protobuf import Schemas, Walker, build_messages, corrupt, field, too_many
from keepwire.tools.intake.refusals import Refused

_MAX_PARSED = 2 * 1024 * 1024  # The most that is parsed at once.
# Only the fields that lead to an attribute. Its value is required, so the C parser finds missing ones.
_SCHEMAS: Schemas = {
    "Request": [("groups", 1, True, "Group")],
    "Group": [("resource", 1, False, "Attributes"), ("scopes", 2, True, "Scope"), ("url", 3, False, None)],
    "Scope": [("library", 1, False, "Library"), ("spans", 2, True, "Span"), ("url", 3, False, None)],
    "Library": [("attributes", 3, True, "Attribute")],
    "Span": [
        ("attributes", 9, True, "Attribute"),
        ("events", 11, True, "Event"),
        ("links", 13, True, "Link"),
    ],
    "Event": [("attributes", 3, True, "Attribute")],
    "Link": [("attributes", 4, True, "Attribute")],
    "Attributes": [("attributes", 1, True, "Attribute")],
    "Attribute": [("value", 2, False, "Value")],
    "Value": [("array", 5, False, "Values"), ("map", 6, False, "Attributes")],
    "Values": [("values", 1, True, "Value")],
}
_MESSAGES = build_messages(_SCHEMAS, required={"value"})


def count_spans(request: bytes, limit: int) -> int:
    walker, count = Walker(limit), 0
    for group in walker.each(memoryview(request), 1):
        attributes = (each for resource in walker.each(group, 1) for each in walker.each(resource, 1))
        # It names the spans' stream, and the store shares VictoriaLogs's fault with a field that comes twice.
        if sum(bytes(key) == b"service.name" for each in attributes for key in walker.each(each, 1)) > 1:
            raise Refused("corrupt", "a resource has the attribute service.name twice")
        count += sum(1 for scope in walker.each(group, 2) for _ in walker.each(scope, 2))
    if count > limit:
        raise too_many(limit)
    return count


def with_values(request: bytes, limit: int) -> bytes:
    return _mended("Request", memoryview(request), Walker(limit))


def _mended(schema: str | None, encoded: memoryview, walker: Walker) -> bytes:
    if schema is None:
        return bytes(encoded)
    if len(encoded) > _MAX_PARSED:
        if schema not in ("Request", "Group", "Scope"):
            raise Refused("too_large", f"a resource or a span may take {_MAX_PARSED} bytes")
        inner, whole = {number: name for _, number, _, name in _SCHEMAS[schema]}, bytearray()
        for number, start, end in walker.spans(encoded):
            if number in inner:
                whole += field(number, _mended(inner[number], encoded[start:end], walker))
        return bytes(whole)
    try:
        message = _MESSAGES[schema].FromString(bytes(encoded))
    except DecodeError:
        raise corrupt() from None
    if message.IsInitialized():
        return bytes(encoded)
    _fill(message, walker)
    return bytes(message.SerializeToString())


def _fill(message: Any, walker: Walker) -> None:
    if message.DESCRIPTOR.name == "Attribute":
        message.value.SetInParent()
    for name, _, repeated, inner in _SCHEMAS[message.DESCRIPTOR.name]:
        if inner and (repeated or message.HasField(name)):
            for each in getattr(message, name) if repeated else [getattr(message, name)]:
                walker.spend(1)
                if not each.IsInitialized():
                    _fill(each, walker)
