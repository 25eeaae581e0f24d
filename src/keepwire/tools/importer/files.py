"""The bytes and the text of a source."""

import gzip
import zlib
from pathlib import Path

from keepwire.settings.text import decode
from keepwire.tools.importer.options import Unreadable

_NOT_READ = {
    b"PGDMP": "this is pg_dump's custom format; make it text with pg_restore -f apps.sql",
    b"<?php": "PHP is not read; give the project's .env",
    b"PK\x03\x04": "this is a workbook or a ZIP archive; save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "this is a workbook; save the sheet as CSV",
}


def content_of(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise Unreadable(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    for start, why in _NOT_READ.items():
        if content.lstrip().startswith(start):
            raise Unreadable(f"{path}: {why}")
    return content


def text_of(path: Path, content: bytes | None = None) -> str:
    """Bytes that are not UTF-8 are kept: in a comment or another table's blob they do no harm."""
    try:
        return decode(content_of(path) if content is None else content, "surrogateescape")
    except UnicodeDecodeError as error:
        raise Unreadable(f"{path}: not valid {error.encoding}; save the file as UTF-8") from None
