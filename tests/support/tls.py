"""Certificates from an authority that lasts as long as the test process."""

import ssl
import tempfile
from pathlib import Path

import trustme

AUTHORITY = trustme.CA()
_FOLDER = tempfile.TemporaryDirectory(prefix="keepwire-ca-")
CA_FILE = Path(_FOLDER.name, "ca.pem")
AUTHORITY.cert_pem.write_to_path(CA_FILE)
_ISSUER = AUTHORITY.create_child_ca()  # So that a server must send a chain.


def certificate(folder, *names, rsa=False, stem="server", **validity):
    """Writes a certificate and its key, and returns the settings that serve them on a free port."""
    key_type = trustme.KeyType.RSA if rsa else trustme.KeyType.ECDSA
    issued = _ISSUER.issue_cert(*names or ("localhost", "127.0.0.1"), key_type=key_type, **validity)
    chain, key = Path(folder, f"{stem}.crt"), Path(folder, f"{stem}.key")
    chain.write_bytes(b"".join(each.bytes() for each in issued.cert_chain_pems))
    issued.private_key_pem.write_to_path(key)
    return {"tls_port": 0, "tls_cert": [str(chain)], "tls_key": [str(key)]}


def together(*certificates):
    files = {name: [file for each in certificates for file in each[name]] for name in ("tls_cert", "tls_key")}
    return {"tls_port": 0, **files}


def client_context(version=None):
    context = ssl.create_default_context(cafile=CA_FILE)
    if version:
        context.minimum_version = context.maximum_version = version
    return context
