"""Where certificates are and come from, as the settings say."""

import re
from pathlib import Path
from typing import Annotated, NamedTuple

from keepwire.settings.rules import After, Bounds
from keepwire.settings.values import HttpUrl, Text, TextList

DEFAULT_PORT = 443
LETS_ENCRYPT = "https://acme-v02.api.letsencrypt.org/directory"


def _as_domain(name: str) -> str:
    import idna

    if "*" in name:
        raise ValueError("expected no wildcard: port 80 cannot prove one, so use tls_cert for it")
    expected = 'expected a name such as "ws.example.com", without a scheme or a port'
    try:
        domain = idna.encode(name, uts46=True).decode().removesuffix(".")
    except UnicodeError as error:
        raise ValueError(f"{expected} ({error})") from None
    if "." not in domain or domain.rpartition(".")[2].isdigit():
        raise ValueError(expected)
    return domain


def _https_only(url: str) -> str:
    if not url.startswith("https://") or not url.isprintable():
        raise ValueError("expected a URL that starts with https://")
    return url


def _email(address: str) -> str:
    if not (address.isascii() and re.fullmatch(r"[^\s@,:]+@[^\s@,]+\.[^\s@,]+", address)):
        raise ValueError('expected one address such as "ops@example.com"')
    return address


Domains = Annotated[
    TextList,
    Bounds(max_length=100),
    After(lambda names: tuple(dict.fromkeys(map(_as_domain, names)))),
]
DirectoryUrl = Annotated[HttpUrl, After(_https_only)]
Email = Annotated[Text, After(_email)]


class CertificateFiles(NamedTuple):
    certificate: Path  # With its chain.
    key: Path
    ordered: bool = False  # Through ACME, so that it may not be there yet.


def ordered_files(data_dir: Path) -> CertificateFiles:
    """The key and the chain share a file, so that both are replaced at once."""
    path = data_dir / "tls" / "certificate.pem"
    return CertificateFiles(path, path, ordered=True)
