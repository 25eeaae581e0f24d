"""The KEEPWIRE_ variables. There is one for each setting, and its name follows from the setting's."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import Field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from keepwire.settings.errors import SettingsError, nearest
from keepwire.settings.fields import bare_type, may_be_in_file, section_in
from keepwire.settings.section import Section
from keepwire.settings.server import Settings
from keepwire.settings.tenancy import App
from keepwire.settings.text import read_secret

_APP = "app"  # Stands for the one app that variables can define or change.
# Kubernetes and Docker links inject these for any service called keepwire or keepwire-NAME.
_SERVICE_LINK = re.compile(r"(KEEPWIRE_(?:\w+?_)??)(?:SERVICE_(?:HOST|PORT\w*)|PORT_\d+_(?:TCP|UDP)\w*)")
_JSON = re.compile(r'\{|\[\s*["{\]]')  # Not "[::1]:6001".


class _Target(NamedTuple):
    path: tuple[str, ...]
    field: Field[Any]


def _targets(section: type[Section], *above: str) -> Iterator[_Target]:
    for name, field in section.model_fields.items():
        yield _Target((*above, name), field)
        if (inner := section_in(field.type)) and get_origin(bare_type(field)) is not tuple:
            yield from _targets(inner, *above, name)


def _variable(*path: str) -> str:
    return "_".join(("keepwire", *path)).upper()


# A table comes before its own settings, which so beat it.
_TARGETS = {_variable(*each.path): each for each in (*_targets(Settings), *_targets(App, _APP))}
_FROM_FILES = {f"{name}_FILE": name for name, each in _TARGETS.items() if may_be_in_file(each.field)}


def add_variables(values: dict[str, Any], environ: Mapping[str, str]) -> dict[str, str]:
    """Lays them over `values`. Returns the variable behind each path that one set, for error messages."""
    given, names, app = _given(environ), {}, dict[str, Any]()
    for variable, (path, field) in _TARGETS.items():
        if variable not in given:
            continue
        spelling, text = given[variable]
        table, rest = (app, path[1:]) if path[0] == _APP else (values, path)
        for name in rest[:-1]:
            if not isinstance(table := table.setdefault(name, {}), dict):
                raise SettingsError(f"{spelling}: {name} must be a table")
        table[rest[-1]] = _value(spelling, text, field)
        names[".".join(path)] = spelling
    if app and isinstance(apps := values.setdefault("apps", []), list):
        ids = [str(entry.get("id")) if isinstance(entry, dict) else None for entry in apps]
        index = ids.index(app["id"]) if app.get("id", "") in ids else len(apps)
        if index == len(apps):
            apps.append({})
        for name in app if apps[index] else App.model_fields:
            names[f"apps[{index}].{name}"] = names.get(f"{_APP}.{name}", _variable(_APP, name))
        apps[index] |= app
    return names


def _given(environ: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """For each variable that is set, how it was spelled and its text."""
    links = {f"{link[1]}PORT" for link in map(_SERVICE_LINK.fullmatch, environ) if link}
    given, problems = dict[str, tuple[str, str]](), []
    for spelling, text in environ.items():
        text = text.strip()  # An .env file from Windows leaves a carriage return.
        if not spelling.startswith("KEEPWIRE_") or spelling == "KEEPWIRE_CONFIG" or not text:
            continue
        if _SERVICE_LINK.fullmatch(spelling) or (spelling in links and text.startswith(("tcp://", "udp://"))):
            continue
        variable = spelling if spelling in _TARGETS else _FROM_FILES.get(spelling)
        if variable is None:
            valid = nearest(spelling.removesuffix("_FILE"), _TARGETS)
            if spelling.endswith("_FILE") and f"{valid}_FILE" in _FROM_FILES:
                valid += "_FILE"
            problems.append(f"{spelling}: unknown variable; the nearest valid name is {valid}")
        elif variable in given:
            problems.append(f"{variable} and {variable}_FILE are both set; keep one")
        else:
            given[variable] = spelling, text if spelling == variable else read_secret(spelling, Path(text))
    if problems:
        raise SettingsError("\n".join(problems))
    return given


def _value(variable: str, text: str, field: Field[Any]) -> Any:
    """Tables are JSON. A list may be, for items that hold commas."""
    if get_origin(bare_type(field)) is Literal:  # Its choices may be numbers.
        return next((choice for choice in get_args(bare_type(field)) if str(choice) == text), text)
    is_list = get_origin(bare_type(field)) is tuple
    if not (section_in(field.type) or (is_list and _JSON.match(text))):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        form = '[{"name": "value"}]' if is_list else '{"name": "value"}'
        expected = f"JSON such as {form}" if section_in(field.type) else "a list in JSON"
        raise SettingsError(f"{variable}: expected {expected} ({error})") from None
