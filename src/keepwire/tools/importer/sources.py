"""Reads what `keepwire import` is given, telling formats apart by their content."""

import gzip
import io
import json
import re
import tomllib
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream

from keepwire.settings.text import decode
from keepwire.tools.importer import tables
from keepwire.tools.importer.options import Options, Unreadable

REFERENCE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}")
_SQL = re.compile(r"^\s*(CREATE TABLE|INSERT\s+(IGNORE\s+)?INTO|REPLACE INTO|COPY)\s", re.I | re.M)
_JSON = re.compile(r"\s*(\{|\[\s*[{\]])")
_TOML = re.compile(r"^\s*\[+[\w.\"-]+\]", re.M)


@dataclass
class Sources:
    options: Options = field(default_factory=Options)  # Files by their paths, variables by their names.
    variables: dict[str, str] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)


def read(given: Sequence[str], table: str | None, environ: Mapping[str, str]) -> Sources:
    """Variables are read first, because files may refer to them."""
    sources, documents = Sources(), []
    for source in given:
        if re.match(r"[\w+]+://", source):
            sources.rows += tables.from_database(source, table)
            continue
        content = _content(path := Path(source))
        if content.startswith(b"SQLite format 3\0"):
            sources.rows += tables.from_sqlite(path, table)
            continue
        text = _decode(path, content)
        if path.suffix == ".sql" or _SQL.search(text):
            sources.rows += tables.from_dump(source, text, table)
        elif path.suffix in (".json", ".toml") or _JSON.match(text) or _TOML.search(text):
            documents.append((path, text))
        else:
            _read_variables(path, text, sources.variables, environ)
    for path, text in documents:
        document = _parse(path, _expand(text, {**environ, **sources.variables}))
        if isinstance(document, dict):
            sources.options.update(document)
        elif isinstance(document, list) and all(isinstance(row, dict) for row in document):
            sources.rows += document
        else:
            raise Unreadable(f"{path}: expected an object of settings, or a list of apps")
    # Laravel reads these words as no value.
    sources.options.update(
        {k: v for k, v in sources.variables.items() if v.lower() not in ("null", "(null)")}
    )
    sources.options.take(*(match[1] for _, text in documents for match in REFERENCE.finditer(text)))
    return sources


def _content(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise Unreadable(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if content.startswith(b"PGDMP"):
        raise Unreadable(f"{path}: this is pg_dump's custom format; make it text with pg_restore -f apps.sql")
    if content.lstrip().startswith(b"<?php"):
        raise Unreadable(f"{path}: PHP is not read; give the project's .env")
    return content


def _decode(path: Path, content: bytes) -> str:
    """Bytes that are not UTF-8 are kept: in a comment or another table's blob they do no harm."""
    try:
        return decode(content, "surrogateescape")
    except UnicodeDecodeError as error:
        raise Unreadable(f"{path}: not valid {error.encoding}; save the file as UTF-8") from None


def _read_variables(path: Path, text: str, variables: dict[str, str], environ: Mapping[str, str]) -> None:
    for key, value, (line, number), failed in parse_stream(io.StringIO(text)):
        if failed:
            number += line[: len(line) - len(line.lstrip())].count("\n")
            raise Unreadable(f"{path}: line {number} is not NAME=value; is a quote left open?")
        if key and value is not None:
            literal = re.search(rf"{re.escape(key)}\s*=\s*'", line)
            variables[key] = value if literal else _expand(value, {**environ, **variables})


def _expand(text: str, variables: Mapping[str, str]) -> str:
    """A reference that nothing defines stays as it is, to be reported if an app needs it."""

    def value(match: re.Match[str]) -> str:
        name, default = match.groups()
        return variables.get(name, match[0]) if default is None else variables.get(name) or default

    return REFERENCE.sub(value, text)


def _parse(path: Path, text: str) -> Any:
    is_json = path.suffix == ".json" or _JSON.match(text)
    try:
        # A key such as 1.10 must not pass through a float.
        return json.loads(text, parse_float=str) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = f"; {unset[0]} is not set" if (unset := REFERENCE.search(text)) else ""
        raise Unreadable(f"{path}: not valid {'JSON' if is_json else 'TOML'}: {error}{hint}") from None
