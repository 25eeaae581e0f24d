"""What a setting's type says about how it can be given."""

from collections.abc import Iterator
from dataclasses import Field
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from keepwire.settings.section import Section


def section_in(annotation: Any) -> type[Section] | None:
    """The kind of table that a setting is, or is a list of."""
    sections = (each for each in _types(annotation) if issubclass(each, Section))
    return next(sections, None)


def bare_type(field: Field[Any]) -> Any:
    """Without its rules."""
    return get_args(field.type)[0] if get_origin(field.type) is Annotated else field.type


def may_be_in_file(field: Field[Any]) -> bool:
    """Not a path: whoever writes tls_cert_file means tls_cert, and is told so."""
    return Path not in _types(field.type)


def _types(annotation: Any) -> Iterator[type]:
    if isinstance(annotation, type):
        yield annotation
    for inner in get_args(annotation):
        yield from _types(inner)
