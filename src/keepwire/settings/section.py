"""A table of settings: a frozen dataclass, whose annotations are the one definition of each setting.

What people write goes through `model_validate` or the constructor, where pydantic forgives spellings and
finds every mistake. What keepwire has written with `model_dump` comes back through `load`, which checks the
same types and rules without pydantic. That spares each process that stays running 8 MB.
"""

from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from datetime import date
from functools import cache, partial
from pathlib import Path
from types import NoneType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    cast,
    dataclass_transform,
    get_args,
    get_origin,
)

import msgspec

from keepwire.limits.rate import Rate
from keepwire.settings.rules import Read

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Extra = Literal["forbid", "ignore"]


class Unfit(ValueError):
    """What `load` was given is not valid at `path`."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path}: {problem}" if path else problem)
        self.path, self.problem = path, problem


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field,))
class Section:
    __slots__ = ("model_fields_set",)  # So that `vars` has only the settings.
    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}
    model_fields: ClassVar[dict[str, Field[Any]]]
    model_fields_set: frozenset[str]  # Those that were given.

    def __init_subclass__(cls) -> None:
        dataclass(cls, init=False, frozen=True, kw_only=True)
        cls.model_fields = {each.name: each for each in fields(cast(Any, cls))}
        for name in cls.model_fields.keys() & vars(cls).keys():
            delattr(cls, name)  # A default of the same name would slow each read of the setting.

    def __init__(self, /, **values: Any) -> None:
        checked = self.model_validate(values)
        self._fill(vars(checked), checked.model_fields_set)

    def __post_init__(self) -> None:
        """Checks settings against each other. Raises ValueError."""

    @classmethod
    def model_validate(cls, values: object, extra: Extra = "forbid") -> Self:
        """Raises pydantic's ValidationError."""
        section: Self = cls._adapter().validate_python(values, extra=extra)
        return section

    @classmethod
    def load(cls, values: object) -> Self:
        """Passes over settings that only a later release knows. Raises Unfit."""
        if not isinstance(values, dict):
            raise Unfit("", "expected a table")
        given, name = {}, ""
        try:
            for name, value in values.items():
                if setting := cls.model_fields.get(name):
                    given[name] = _reader(cast(Any, setting.type))(value)
            name = ""
            section = cls.model_construct(**given)
            section.__post_init__()
        except Unfit as error:
            raise Unfit(".".join(filter(None, (name, error.path))), error.problem) from None
        except (ValueError, TypeError, OverflowError, msgspec.ValidationError) as error:
            raise Unfit(name, str(error)) from None
        return section

    @classmethod
    def model_construct(cls, /, **values: Any) -> Self:
        """From values that are valid, and of their final types."""
        whole = {
            name: values[name] if name in values else _default(setting)
            for name, setting in cls.model_fields.items()
        }
        return object.__new__(cls)._fill(whole, values)

    def model_copy(self, update: Mapping[str, Any]) -> Self:
        return object.__new__(type(self))._fill({**vars(self), **update}, {*self.model_fields_set, *update})

    def model_dump(
        self,
        *,
        mode: Literal["json"] = "json",
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        exclude_unset: bool = False,
        exclude_defaults: bool = False,
    ) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            match value:
                case Section():
                    return value.model_dump(exclude_unset=exclude_unset, exclude_defaults=exclude_defaults)
                case Rate() | Path():
                    return str(value)
                case tuple():
                    return list(map(plain, value))
                case date() | dict():
                    return msgspec.to_builtins(value)
            return value

        return {
            name: plain(value)
            for name, value in vars(self).items()
            if (include is None or name in include)
            and name not in exclude
            and not (exclude_unset and name not in self.model_fields_set)
            and not (exclude_defaults and value == self.model_fields[name].default)
            and not (exclude_defaults and value == {})
        }

    def model_dump_json(self, *, exclude: Collection[str] = ()) -> str:
        return msgspec.json.encode(self.model_dump(exclude=exclude)).decode()

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core.core_schema import no_info_wrap_validator_function

        def noting_what_was_given(values: Any, validate: Read) -> Any:
            section = validate(values)
            return section if section is values else section._fill({}, cls.model_fields.keys() & values)

        return no_info_wrap_validator_function(noting_what_was_given, handler(source))

    @classmethod
    @cache
    def _adapter(cls) -> "TypeAdapter[Any]":
        from pydantic import TypeAdapter

        return TypeAdapter(cls)

    def _fill(self, values: Mapping[str, Any], given: Collection[str]) -> Self:
        vars(self).update(values)
        object.__setattr__(self, "model_fields_set", frozenset(given))
        return self


def _default(setting: Field[Any]) -> Any:
    if setting.default is not MISSING:
        return setting.default
    if setting.default_factory is MISSING:
        raise Unfit(setting.name, "is required")
    return setting.default_factory()


@cache
def _reader(kind: Any) -> Read:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        read = _reader(parts[0])
        for rule in parts[1:]:
            read = partial(rule.apply, read=read)
        return read
    if origin is tuple:
        item = _reader(parts[0])
        return lambda values: tuple(map(item, msgspec.convert(values, list)))
    if origin is dict:
        key, item = map(_reader, parts)
        return lambda table: {key(name): item(value) for name, value in msgspec.convert(table, dict).items()}
    if NoneType in parts:
        present = _reader(parts[0])
        return lambda value: None if value is None else present(value)
    if isinstance(kind, type) and issubclass(kind, Section):
        return kind.load
    return Path if kind is Path else partial(msgspec.convert, type=kind, strict=False)
