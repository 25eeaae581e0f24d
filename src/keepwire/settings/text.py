"""Decodes text files as Windows, macOS or Linux saved them."""

import io

import webencodings


def decode(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or what a byte-order mark names, with universal newlines. Raises UnicodeDecodeError."""
    text, _ = webencodings.decode(content, "utf-8", errors)
    return io.StringIO(text, newline=None).read()
