"""Reads settings. Flags beat variables, which beat the file."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from keepwire.settings.errors import SettingsError, explain, nearest
from keepwire.settings.server import Settings, default_data_dir
from keepwire.settings.tenancy import App
from keepwire.settings.text import decode

_TABLES = {"apps", "accounts", "plans", "channels", "webhooks", "intake"}
_FILES = ("tls_cert", "tls_key")  # In a file, relative to that file.
_PATHS = ("data_dir", "acme_ca")  # The same, for settings that name one.
_SERVER_VARIABLES = {f"KEEPWIRE_{name.upper()}": name for name in Settings.model_fields.keys() - _TABLES}
_APP_VARIABLES = {f"KEEPWIRE_APP_{name.upper()}": name for name in App.model_fields.keys() - _TABLES}
# Kubernetes and Docker links inject these for any service called keepwire. They are not settings.
_SERVICE_LINK = re.compile(r"KEEPWIRE_(\w+_)?(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP)\w*=|PORT=tcp://)")


def read_text(path: Path) -> str:
    """A text file as Windows, macOS or Linux saved it."""
    try:
        return decode(path.read_bytes())
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None


def load(
    config: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Raises SettingsError with every problem found. A flag that is None was not given."""
    if config is None and environ.get("KEEPWIRE_CONFIG"):
        config = Path(environ["KEEPWIRE_CONFIG"])
    values = _read_file(config) if config else {}
    names = _add_variables(values, environ)
    for name, value in (flags or {}).items():
        if value is not None:
            values[name], names[name] = value, f"--{name.replace('_', '-')}"
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        lines = []
        for path, text in explain(error, Settings):
            where = names.get(path) or names.get(path.partition("[")[0]) or (path and f"{config}: {path}")
            lines.append(f"{where}: {text}" if where else text)
        raise SettingsError("\n".join(lines)) from None
    files = {name: tuple(each.expanduser().absolute() for each in getattr(settings, name)) for name in _FILES}
    paths = {name: each.expanduser().absolute() for name in _PATHS if (each := getattr(settings, name))}
    return settings.model_copy(update=paths | {name: each for name, each in files.items() if each})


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


def _pasted_character(text: str, error: str) -> str:
    """A hint, if the bad line has a hard-to-see character pasted from a web page or word processor."""
    number = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if found := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d\ufeff]", line):
        return f"; that line has a {unicodedata.name(found[0]).lower()}, so type it again"
    return "; remove the ``` lines" if line.startswith("```") else ""


def _add_variables(values: dict[str, Any], environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variable behind each path that one set, for error messages."""
    names, app, unknown = {}, {}, []
    for variable, value in environ.items():
        value = value.strip()  # An .env file from Windows leaves a carriage return.
        if not variable.startswith("KEEPWIRE_") or variable == "KEEPWIRE_CONFIG" or not value:
            continue
        if _SERVICE_LINK.match(f"{variable}={value}"):
            continue
        if name := _SERVER_VARIABLES.get(variable):
            values[name], names[name] = value, variable
        elif name := _APP_VARIABLES.get(variable):
            app[name] = value
        else:
            valid = nearest(variable, [*_SERVER_VARIABLES, *_APP_VARIABLES])
            unknown.append(f"{variable}: unknown variable; the nearest valid name is {valid}")
    if unknown:
        raise SettingsError("\n".join(unknown))
    if app and isinstance(apps := values.setdefault("apps", []), list):
        ids = [str(entry.get("id")) if isinstance(entry, dict) else None for entry in apps]
        index = ids.index(app["id"]) if app.get("id", "") in ids else len(apps)
        if index == len(apps):
            apps.append({})
            names |= {f"apps[{index}].{name}": variable for variable, name in _APP_VARIABLES.items()}
        apps[index] |= app
        names |= {f"apps[{index}].{name}": f"KEEPWIRE_APP_{name.upper()}" for name in app}
    return names


def served_path(data_dir: Path) -> Path:
    """Where the keeper leaves its settings, so that other commands need only the data folder."""
    return data_dir / "run" / "settings.json"


def last_served(given: Settings) -> Settings:
    """The settings that the data folder was last served with, overridden by those that `given` sets."""
    try:
        # A later release may have served the folder, with settings that are new to this one.
        served = Settings.model_validate_json(served_path(given.data_dir).read_bytes(), extra="ignore")
    except (OSError, ValidationError):
        return given
    return served.model_copy(update={name: getattr(given, name) for name in given.model_fields_set})
