"""Checking other servers' certificates, alike on every Python."""

import ssl
from pathlib import Path

# Python 3.13 adds this by default. It refuses most private authorities, which lack a key usage extension.
TOO_STRICT = ssl.VERIFY_X509_STRICT


def client_context(ca_file: Path | str | None = None) -> ssl.SSLContext:
    """Trusts the authorities in that file, or else the system's."""
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags &= ~TOO_STRICT
    return context
