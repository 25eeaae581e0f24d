"""What a setting's type says about how it can be given."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The kind of table that a setting is, or is a list of."""
    sections = (each for each in _types(annotation) if issubclass(each, BaseModel))
    return next(sections, None)


def may_be_in_file(field: FieldInfo) -> bool:
    """Not a path: whoever writes tls_cert_file means tls_cert, and is told so."""
    return Path not in _types(field.annotation)


def _types(annotation: Any) -> Iterator[type]:
    if isinstance(annotation, type):
        yield annotation
    for inner in get_args(annotation):
        yield from _types(inner)
