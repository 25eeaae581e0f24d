"""Protobuf's wire format, for what a parser cannot do: look into a message without building it.

Two bytes on the wire can become a hundred in a parser, so a large message is walked here, and only its
small parts are parsed.
"""

from collections.abc import Container, Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from keepwire.tools.intake.refusals import Refused

# A field is (name, number, repeated, message or None for bytes).
Schemas = dict[str, list[tuple[str, int, bool, str | None]]]

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_ONE_BYTE = [bytes([value]) for value in range(128)]


def corrupt() -> Refused:
    return Refused("corrupt", "the body is not the protobuf message that this path takes")


def too_many(limit: int) -> Refused:
    return Refused("too_large", f"a request may hold {limit} series, lines or records; send smaller batches")


def varint(value: int) -> bytes:
    if 0 <= value < 128:
        return _ONE_BYTE[value]
    value &= 2**64 - 1
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    out.append(value)
    return bytes(out)


def field(number: int, content: bytes) -> bytes:
    return _ONE_BYTE[number << 3 | _DELIMITED] + varint(len(content)) + content


def build_messages(schemas: Schemas, required: Container[str] = ()) -> dict[str, Any]:
    """Classes that parse only the fields named, and carry the others along as they are."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="partial.proto")
    for message, fields in schemas.items():
        added = file.message_type.add(name=message)
        for name, number, repeated, inner in fields:
            single = kinds.LABEL_REQUIRED if name in required else kinds.LABEL_OPTIONAL
            added.field.add(
                name=name,
                number=number,
                label=kinds.LABEL_REPEATED if repeated else single,
                type=kinds.TYPE_MESSAGE if inner else kinds.TYPE_BYTES,
                type_name=inner,
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in schemas}


class Walker:
    """Refuses to pass more than `limit` fields in all, however they are nested."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._left = 4 * limit  # An item has a few fields around it: its resource's, its metric's.

    def spend(self, fields: int) -> None:
        self._left -= fields
        if self._left < 0:
            raise too_many(self._limit)

    def spans(self, message: memoryview) -> Iterator[tuple[int, int, int]]:
        """The number, start and end of the content of each length-delimited field."""
        at, size = 0, len(message)
        while at < size:
            self.spend(1)
            tag, at = _read_varint(message, at)
            kind = tag & 7
            if tag < 8:
                raise corrupt()
            if kind == _DELIMITED:
                length, start = _read_varint(message, at)
                if (at := start + length) <= size:
                    yield tag >> 3, start, at
            elif kind == _VARINT:
                at = _read_varint(message, at)[1]
            else:
                at += _FIXED_SIZES.get(kind, size)
        if at > size:
            raise corrupt()

    def each(self, message: memoryview, number: int) -> Iterator[memoryview]:
        return (message[start:end] for found, start, end in self.spans(message) if found == number)


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    for byte in message[at : at + 10]:
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
        shift += 7
    raise corrupt()
