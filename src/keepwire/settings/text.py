"""Decodes text files as Windows, macOS or Linux saved them."""

import io
from pathlib import Path

import webencodings

from keepwire.settings.errors import SettingsError


def decode(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or what a byte-order mark names, with universal newlines. Raises UnicodeDecodeError."""
    text, _ = webencodings.decode(content, "utf-8", errors)
    return io.StringIO(text, newline=None).read()


def read_text(path: Path) -> str:
    """A text file as Windows, macOS or Linux saved it."""
    try:
        return decode(path.read_bytes())
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None


def read_secret(setting: str, path: Path) -> str:
    """An empty file is an error: to go on without Redis or a token would pass unnoticed."""
    try:
        text = read_text(path.expanduser()).strip()
    except SettingsError as error:
        raise SettingsError(f"{setting}: {error}") from None
    if not text:
        raise SettingsError(f"{setting}: {path} is empty")
    return text
