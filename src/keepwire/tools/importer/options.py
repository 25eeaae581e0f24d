"""Another server's settings, which remember what was read so that the rest can be listed."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

NO_EQUIVALENT = "no direct equivalent, or not needed"
GIVEN_TWICE = "differs between the sources, and the last was taken; import separate set-ups one at a time"
REFERENCE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}")
_NO_VALUE = ("", "null", "(null)", "(empty)")  # As Laravel reads them.
_BOOLEANS = dict.fromkeys(("true", "t", "1", "yes", "on"), True) | dict.fromkeys(
    ("false", "f", "0", "no", "off"), False
)


class Unreadable(Exception):
    """The message names the source or the setting, and never quotes a secret."""


class Note(NamedTuple):
    """A setting that was not carried over, or not exactly."""

    app: str | None
    setting: str
    reason: str
    action: bool = False  # Left alone, it may break clients or let strangers in.


@dataclass
class Findings:
    apps: list[dict[str, Any]] = field(default_factory=list)
    unreadable: list[tuple[str, str]] = field(default_factory=list)  # An app's id, and why.
    server: dict[str, Any] = field(default_factory=dict)
    set_aside: dict[str, Any] = field(default_factory=dict)  # Server settings that would not pass a check.
    notes: list[Note] = field(default_factory=list)
    apps_elsewhere: tuple[str, str] | None = None  # The setting that puts them in a database, and what to do.
    no_apps: str = "expected the settings or app table of one of those servers"  # Why, if none is found.

    def note(self, app: str | None, setting: str, reason: str) -> None:
        self.notes.append(Note(app, setting, reason))

    def urge(self, app: str | None, setting: str, reason: str) -> None:
        self.notes.append(Note(app, setting, reason, action=True))


def plain(name: str) -> str:
    """One spelling for snake_case, camelCase, PascalCase and a column's title."""
    return re.sub(r"[\s_-]", "", name).lower()


def _key(name: str) -> str:
    """The variable PORT is not the file's `port`."""
    return name if name.isupper() else plain(name)


class Options:
    """Values by dotted path, and variables by name. As on those servers, an empty value is no value."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values: dict[str, tuple[str, Any]] = {}
        self._read: set[str] = set()
        self._replaced: dict[str, str] = {}
        self.update(values or {})

    def update(self, values: Mapping[str, Any], prefix: str = "") -> None:
        for name, value in values.items():
            if isinstance(value, dict) and value:
                self.update(value, f"{prefix}{name}.")
            elif value not in (None, ""):
                key = plain(path := f"{prefix}{name}")
                if key in self._values and self._values[key][1] != value:
                    self._replaced[key] = path
                self._values[key] = path, value

    def add_variables(self, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            if value.lower() not in _NO_VALUE:
                self._values[name.upper()] = name, value

    def names(self) -> list[str]:
        return [name for name, _ in self._values.values()]

    def unread(self) -> Iterator[str]:
        left = (entry for key, entry in self._values.items() if key not in self._read)
        return (name for name, value in left if value not in ([], {}))

    def replaced(self) -> Iterator[str]:
        """Those that were read, and had another value before an update."""
        return (name for key, name in self._replaced.items() if key in self._read)

    def was_wanted(self, variable: str) -> bool:
        """Whether it was read, or would have been if it had a value."""
        return variable in self._read or variable.startswith(
            tuple(key for key in self._read if key[-1] == "_")
        )

    def peek(self, name: str) -> Any:
        return self._values.get(_key(name), (name, None))[1]

    def spelling(self, *names: str) -> str:
        """The first of these that is set, as the user wrote it."""
        return next((self._values[key][0] for key in map(_key, names) if key in self._values), names[0])

    def take(self, *names: str) -> Any:
        """The first of these that is set, or None."""
        self._read.update(map(_key, names))
        return next((value for value in map(self.peek, names) if value is not None), None)

    def take_under(self, prefix: str) -> dict[str, Any]:
        """What lies under a prefix that ends in "." or "_", by the rest of its name."""
        found = {}
        self._read.add(_key(prefix))
        for key, (name, value) in self._values.items():
            if key.startswith(_key(prefix)):
                found[name.split(prefix[-1], prefix.count(prefix[-1]))[-1]] = value
                self._read.add(key)
        return found

    def text(self, *names: str) -> str | None:
        value = self.take(*names)
        if isinstance(value, list | dict | bool):
            raise Unreadable(f"{self.spelling(*names)}: expected text")
        if value is None:
            return None
        if reference := REFERENCE.search(text := str(value)):
            raise Unreadable(f"{self.spelling(*names)} refers to {reference[1]}, which is not set")
        if re.search("[\ud800-\udfff]", text):
            raise Unreadable(f"{self.spelling(*names)} is not UTF-8; save the file as UTF-8")
        return text

    def flag(self, *names: str, default: bool = False) -> bool:
        value = self.take(*names)
        if value is None:
            return default
        if (flag := _BOOLEANS.get(str(value).strip(" ()").lower().removesuffix(".0"))) is None:
            raise Unreadable(f"{self.spelling(*names)}: expected true or false, got {value!r:.40}")
        return flag

    def number(self, *names: str) -> float | None:
        value = self.take(*names)
        try:
            number = None if value is None else float(str(value))
        except ValueError:
            number = math.nan
        if number is None or math.isfinite(number):
            return number
        raise Unreadable(f"{self.spelling(*names)}: expected a number, got {value!r:.40}")

    def items(self, *names: str) -> list[Any]:
        """A list, which a variable or a column holds as JSON."""
        value = from_json(self.take(*names), self.spelling(*names))
        is_object = any(key.startswith(f"{_key(name)}.") for key in self._values for name in names)
        if not isinstance(value, list | None) or (is_object and value is None):
            raise Unreadable(f"{self.spelling(*names)}: expected a list")
        return value or []


def from_json(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str | bytes) else value
    except ValueError as error:
        raise Unreadable(f"{name}: not valid JSON: {error}") from None
