"""The address to show to people, which with TLS must be a name that the certificate has."""

from contextlib import suppress

from keepwire.settings.server import Settings


def named_address(settings: Settings, address: str) -> str:
    """A listener's host:port, with the domain or the first name that is no wildcard, if there is one."""
    names = settings.domain
    if not names:
        from keepwire.net.tls.certificates import Certificate, CertificateError

        for files in settings.certificates:
            with suppress(CertificateError):
                names += tuple(name for name in Certificate.read(files).names if "*" not in name)
    return f"{names[0]}:{address.rpartition(':')[2]}" if names else address
