"""What a setting's annotation may say beside its type.

Each rule has two readers. Iterating over it gives pydantic's form of it, for what people write. `apply` is
for what keepwire itself has written, so that the processes that stay running need no pydantic.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

import msgspec

Read = Callable[[Any], Any]


class Rule:
    __is_annotated_types_grouped_metadata__ = True  # So pydantic iterates over it.

    def __iter__(self) -> Iterator[object]:
        raise NotImplementedError

    def apply(self, value: Any, read: Read) -> Any:
        """`read` stands for the type and the rules to the left. Raises ValueError."""
        raise NotImplementedError


class Bounds(Rule):
    """`gt`, `max_length`, `pattern` and the like, which pydantic and msgspec name alike. Put it first."""

    def __init__(self, **bounds: Any) -> None:
        self._bounds = bounds
        if "pattern" in bounds:  # Python's $ would let a final newline through.
            bounds = bounds | {"pattern": bounds["pattern"].replace("$", r"\Z")}
        self._bounded: Read = cache(lambda kind: Annotated[kind, msgspec.Meta(**bounds)])

    def __iter__(self) -> Iterator[object]:
        from pydantic import Field

        yield from Field(**self._bounds).metadata

    def apply(self, value: Any, read: Read) -> Any:
        value = read(value)
        return msgspec.convert(value, self._bounded(type(value)))


@dataclass(frozen=True)
class Before(Rule):
    function: Read

    def __iter__(self) -> Iterator[object]:
        from pydantic import BeforeValidator

        yield BeforeValidator(self.function)

    def apply(self, value: Any, read: Read) -> Any:
        return read(self.function(value))


@dataclass(frozen=True)
class After(Rule):
    function: Read

    def __iter__(self) -> Iterator[object]:
        from pydantic import AfterValidator

        yield AfterValidator(self.function)

    def apply(self, value: Any, read: Read) -> Any:
        return self.function(read(value))


class WhenWritten(After):
    """For a function that needs pydantic, and leaves a value that it has passed once as it is."""

    def apply(self, value: Any, read: Read) -> Any:
        return read(value)


@dataclass(frozen=True)
class Around(Rule):
    function: Callable[[Any, Any], Any]

    def __iter__(self) -> Iterator[object]:
        from pydantic import WrapValidator

        yield WrapValidator(self.function)

    def apply(self, value: Any, read: Read) -> Any:
        return self.function(value, read)


@dataclass(frozen=True)
class AsText(Rule):
    """A type that is written as its `str`."""

    parse: Read
    example: str

    def __iter__(self) -> Iterator[object]:
        from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

        yield PlainValidator(self.parse)
        yield PlainSerializer(str)
        yield WithJsonSchema({"type": "string", "examples": [self.example]})

    def apply(self, value: Any, read: Read) -> Any:
        return self.parse(value)
