"""Where certificates are, as the settings say."""

from pathlib import Path
from typing import NamedTuple

DEFAULT_PORT = 443


class CertificateFiles(NamedTuple):
    certificate: Path  # With its chain.
    key: Path
    ordered: bool = False  # Through ACME, so that it may not be there yet.


def ordered_files(data_dir: Path) -> CertificateFiles:
    """The key and the chain share a file, so that both are replaced at once."""
    path = data_dir / "tls" / "certificate.pem"
    return CertificateFiles(path, path, ordered=True)
