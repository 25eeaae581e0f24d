"""Reads what `keepwire import` is given, telling formats apart by their content."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keepwire.tools.importer import compose, spreadsheets, tables
from keepwire.tools.importer.files import content_of, text_of
from keepwire.tools.importer.options import REFERENCE, Options, Unreadable
from keepwire.tools.importer.variables import Variables, expand

_COMPOSE = re.compile(r'^(services|\s*"services")\s*:', re.M)
_SQL = re.compile(r"^\s*(CREATE TABLE|INSERT\s+(IGNORE\s+)?INTO|REPLACE INTO|COPY)\s", re.I | re.M)
_JSON = re.compile(r"\s*(\{|\[\s*[{\]])")
_TOML = re.compile(r"^\s*\[+[\w.\"-]+\]", re.M)
_Text = tuple[Path, str]


@dataclass
class Sources:
    options: Options = field(default_factory=Options)  # Files by their paths, variables by their names.
    variables: Variables = field(default_factory=Variables)
    rows: list[dict[str, Any]] = field(default_factory=list)
    services: list[compose.Service] = field(default_factory=list)  # One from each Compose file.


def read(given: Sequence[str], table: str | None, service: str | None, environ: Mapping[str, str]) -> Sources:
    """Variables are read first, because files may refer to them."""
    sources, documents, compose_files = Sources(), list[_Text](), list[_Text]()
    for source in given:
        if re.match(r"[\w+]+://", source):
            sources.rows += tables.from_database(source, table)
            continue
        content = content_of(path := Path(source))
        if content.startswith(b"SQLite format 3\0"):
            sources.rows += tables.from_sqlite(path, table)
            continue
        text, suffix = text_of(path, content), path.suffix.lower()
        if suffix in (".csv", ".tsv"):
            sources.rows += spreadsheets.rows(path, text)
        elif suffix in (".yml", ".yaml") or (suffix != ".sql" and _COMPOSE.search(text)):
            compose_files.append((path, text))
        elif suffix == ".sql" or _SQL.search(text):
            sources.rows += tables.from_dump(source, text, table)
        elif suffix in (".json", ".toml") or _JSON.match(text) or _TOML.search(text):
            documents.append((path, text))
        elif spreadsheets.find_header(text):
            sources.rows += spreadsheets.rows(path, text)
        else:
            own = Variables(dict(sources.variables.values), dict(sources.variables.doubts))
            own.read(path, text, environ)  # It may refer to the earlier ones.
            sources.variables.add_source(own)
    sources.services = [compose.read(*each, service, sources.variables, environ) for each in compose_files]
    for each in sources.services:
        sources.variables.add_source(each.variables)
        if each.settings_file:
            documents.insert(0, (each.settings_file, text_of(each.settings_file)))
    for path, text in documents:
        document = _parse(path, expand(text, {**environ, **sources.variables.values}))
        if isinstance(document, dict):
            sources.options.update(document)
        elif isinstance(document, list) and all(isinstance(row, dict) for row in document):
            sources.rows += document
        else:
            raise Unreadable(f"{path}: expected an object of settings, or a list of apps")
    sources.options.add_variables(sources.variables.values)
    sources.options.take(*(match[1] for _, text in documents for match in REFERENCE.finditer(text)))
    return sources


def _parse(path: Path, text: str) -> Any:
    is_json = path.suffix.lower() == ".json" or _JSON.match(text)
    try:
        # A key such as 1.10 must not pass through a float.
        return json.loads(text, parse_float=str) if is_json else tomllib.loads(text, parse_float=str)
    except (ValueError, RecursionError) as error:
        hint = f"; {unset[0]} is not set" if (unset := REFERENCE.search(text)) else ""
        raise Unreadable(f"{path}: not valid {'JSON' if is_json else 'TOML'}: {error}{hint}") from None
