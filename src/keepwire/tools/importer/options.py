"""Another server's settings, which remember what was read so that the rest can be listed."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

NO_EQUIVALENT = "no direct equivalent, or not needed"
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


@dataclass
class Findings:
    apps: list[dict[str, Any]] = field(default_factory=list)
    unreadable: list[tuple[str, str]] = field(default_factory=list)  # An app's id, and why.
    server: dict[str, Any] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    apps_elsewhere: Note | None = None  # The settings say that the apps are in a database.


def plain(name: str) -> str:
    """One spelling for snake_case, camelCase, PascalCase and VARIABLES."""
    return name.replace("_", "").lower()


class Options:
    """Values by dotted path. As on those servers, an empty value is no value."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values: dict[str, tuple[str, Any]] = {}
        self._read: set[str] = set()
        self.update(values or {})

    def update(self, values: Mapping[str, Any], prefix: str = "") -> None:
        for name, value in values.items():
            if isinstance(value, dict):
                self.update(value, f"{prefix}{name}.")
            elif value not in (None, ""):
                self._values[plain(f"{prefix}{name}")] = f"{prefix}{name}", value

    def names(self) -> list[str]:
        return [name for name, _ in self._values.values()]

    def unread(self) -> Iterator[str]:
        return (name for key, (name, value) in self._values.items() if key not in self._read and value != [])

    def spelling(self, *names: str) -> str:
        """The first of these that is set, as the user wrote it."""
        return next((self._values[plain(name)][0] for name in names if plain(name) in self._values), names[0])

    def take(self, *names: str) -> Any:
        """The first of these that is set, or None."""
        keys = [plain(name) for name in names]
        self._read.update(keys)
        return next((self._values[key][1] for key in keys if key in self._values), None)

    def take_under(self, prefix: str) -> dict[str, Any]:
        """What lies under a prefix that ends in "." or "_", by the rest of its name."""
        found = {}
        for key, (name, value) in self._values.items():
            if key.startswith(plain(prefix)) and name.count(prefix[-1]) >= prefix.count(prefix[-1]):
                found[name.split(prefix[-1], prefix.count(prefix[-1]))[-1]] = value
                self._read.add(key)
        return found

    def text(self, *names: str) -> str | None:
        value = self.take(*names)
        if isinstance(value, list | bool):
            raise Unreadable(f"{self.spelling(*names)}: expected text")
        return None if value is None else str(value)

    def flag(self, *names: str, default: bool = False) -> bool:
        value = self.take(*names)
        if value is None:
            return default
        if (flag := _BOOLEANS.get(str(value).strip().lower())) is None:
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
        if not isinstance(value, list | None):
            raise Unreadable(f"{self.spelling(*names)}: expected a list")
        return value or []


def from_json(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str | bytes) else value
    except ValueError as error:
        raise Unreadable(f"{name}: not valid JSON: {error}") from None
