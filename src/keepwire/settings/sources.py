"""Reads settings. Flags beat variables, which beat the file."""

import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from keepwire.settings.errors import SettingsError, explain
from keepwire.settings.fields import may_be_in_file, section_in
from keepwire.settings.section import Section
from keepwire.settings.server import Settings, default_data_dir
from keepwire.settings.text import read_secret, read_text
from keepwire.settings.variables import add_variables

_FILES = ("tls_cert", "tls_key")  # In a file, relative to that file.
_PATHS = ("data_dir", "acme_ca")  # The same, for settings that name one.


def load(
    config: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Raises SettingsError with every problem found. A flag that is None was not given."""
    if config is None and environ.get("KEEPWIRE_CONFIG"):
        config = Path(environ["KEEPWIRE_CONFIG"])
    values = _read_file(config) if config else {}
    if config:
        _read_secrets(values, Settings, config)
    names = add_variables(values, environ)
    for name, value in (flags or {}).items():
        if value is not None:
            values[name], names[name] = value, f"--{name.replace('_', '-')}"
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        lines = []
        for path, text in explain(error, Settings):
            where = _origin(path, names, config)
            lines.append(f"{where}: {text}" if where else text)
        raise SettingsError("\n".join(lines)) from None
    files = {name: tuple(each.expanduser().absolute() for each in getattr(settings, name)) for name in _FILES}
    paths = {name: each.expanduser().absolute() for name in _PATHS if (each := getattr(settings, name))}
    return settings.model_copy(update=paths | {name: each for name, each in files.items() if each})


def _origin(path: str, names: Mapping[str, str], config: Path | None) -> str:
    """The variable or flag that set a path or what holds it, or else its place in the file."""
    for end in reversed([part.end() for part in re.finditer(r"\w+\]?", path)]):
        if name := names.get(path[:end]):
            return f"{name}: {path[end:].lstrip('.')}" if path[end:] else name
    if config:
        return path and f"{config}: {path}"
    return next((name for each, name in names.items() if each.startswith(f"{path}.")), path)


def find_data_dir(config: Path | None) -> Path:
    if folder := os.environ.get("KEEPWIRE_DATA_DIR", "").strip():
        return Path(folder).expanduser()
    name = config or os.environ.get("KEEPWIRE_CONFIG")
    folder = _read_file(Path(name)).get("data_dir", "") if name else ""
    return folder if isinstance(folder, Path) else default_data_dir()


def _read_file(config: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(text := read_text(config))
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(
            f"{config}: not valid TOML: {error}{_pasted_character(text, str(error))}"
        ) from None
    for name in _PATHS:
        if isinstance(path := values.get(name), str):
            values[name] = config.parent / Path(path).expanduser()
    for name in _FILES:
        given = values.get(name)
        files = [given] if isinstance(given, str) else given
        if isinstance(files, list) and all(isinstance(each, str) for each in files):
            values[name] = [config.parent / Path(each).expanduser() for each in files]
    return values


def _read_secrets(table: dict[str, Any], section: type[Section], config: Path) -> None:
    """Replaces each `NAME_file` with NAME and the content of that file."""
    for name, field in section.model_fields.items():
        if inner := section_in(field.type):
            value = table.get(name)
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, dict):
                    _read_secrets(each, inner, config)
        elif (key := f"{name}_file") in table and key not in section.model_fields and may_be_in_file(field):
            if name in table:
                raise SettingsError(f"{config}: {name} and {key} are both set; keep one")
            path = config.parent / Path(str(table.pop(key))).expanduser()
            table[name] = read_secret(f"{config}: {key}", path)


def _pasted_character(text: str, error: str) -> str:
    """A hint, if the bad line has a hard-to-see character pasted from a web page or word processor."""
    number = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if found := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d\ufeff]", line):
        return f"; that line has a {unicodedata.name(found[0]).lower()}, so type it again"
    return "; remove the ``` lines" if line.startswith("```") else ""


def served_path(data_dir: Path) -> Path:
    """Where the keeper leaves its settings, so that other commands need only the data folder."""
    return data_dir / "run" / "settings.json"


def last_served(given: Settings) -> Settings:
    """The settings that the data folder was last served with, overridden by those that `given` sets."""
    try:
        # A later release may have served the folder, with settings that are new to this one.
        served = Settings.load(json.loads(served_path(given.data_dir).read_bytes()))
    except (OSError, ValueError):
        return given
    return served.model_copy(update={name: getattr(given, name) for name in given.model_fields_set})
