"""The conversation with an ACME authority, through Certbot's library. Everything here blocks."""

import json
import re
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import requests
from acme import challenges, client, crypto_util, errors, messages
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from josepy import jwa, jwk

from keepwire import __version__
from keepwire.certificates.state import challenges_path
from keepwire.settings.server import Settings
from keepwire.system import files

_REQUEST_TIMEOUT = 20
_CAUSES = {
    "dns": "dns",
    "unknownHost": "dns",
    "caa": "caa",
    "connection": "port_80",
    "unauthorized": "wrong_server",
    "incorrectResponse": "wrong_server",
    "tls": "wrong_server",  # Something redirected the challenge to https, and we never do.
    "rateLimited": "rate_limit",
    "serverInternal": "authority",
    "badNonce": "authority",
}
_ADVICE = {
    "dns": "the authority cannot resolve the domain; check its A and AAAA records in DNS",
    "caa": "a CAA record in DNS forbids this authority to issue for the domain",
    "port_80": "the authority cannot reach port 80; check the firewall, and where DNS points",
    "wrong_server": "another server answers on the domain's port 80; check where DNS points, and any proxy",
    "rate_limit": "the authority's rate limit is used up",
    "refused": "the authority refused the request",
    "authority": "the authority cannot be reached, or does not work; check acme_directory and acme_ca",
    "files": "a file cannot be used",
}


class UnusableFile(Exception):
    pass


class Authority:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.retry_at = 0.0  # When it last told us to come back, with a refusal.

    def renewal_advice(self, chain: bytes) -> tuple[float | None, float]:
        """When to renew, if the authority has a view (ARI), and when to ask again."""
        renew, ask_again = self._connect(None).renewal_time(chain)
        return renew.timestamp() if renew else None, ask_again.timestamp()

    def order(self) -> bytes:
        """A new key and its chain, in PEM."""
        settings, key = self._settings, _new_key()
        account_key = _account_key(settings.data_dir / "tls" / "account.pem")
        acme = self._connect(account_key)
        self._sign_in(acme)
        order = acme.new_order(crypto_util.make_csr(key, list(settings.domain)))
        pending = [
            _http_challenge(each.body)
            for each in order.authorizations
            if each.body.status == messages.STATUS_PENDING
        ]
        answers = {each.chall.path: each.chall.validation(account_key) for each in pending}
        files.replace(challenges_path(settings.data_dir), json.dumps(answers).encode())
        try:
            for each in pending:
                acme.answer_challenge(each, each.chall.response(account_key))
            chain: str = acme.poll_and_finalize(order).fullchain_pem
        finally:
            challenges_path(settings.data_dir).unlink(missing_ok=True)
        return key + chain.encode()

    def _connect(self, key: jwk.JWK | None) -> client.ClientV2:
        trusted: Any = str(self._settings.acme_ca) if self._settings.acme_ca else True
        network = client.ClientNetwork(
            key,
            alg=jwa.ES256,
            verify_ssl=trusted,
            user_agent=f"keepwire/{__version__}",
            timeout=_REQUEST_TIMEOUT,
        )
        network.session.hooks["response"].append(self._note_retry_after)
        return client.ClientV2(client.ClientV2.get_directory(self._settings.acme_directory, network), network)

    def _note_retry_after(self, response: requests.Response, **_: object) -> None:
        """The library's errors leave the header out."""
        if not response.ok and (header := response.headers.get("Retry-After", "")):
            self.retry_at = _retry_time(header)

    def _sign_in(self, acme: client.ClientV2) -> None:
        contact = self._settings.acme_contact
        try:
            acme.new_account(messages.NewRegistration.from_data(email=contact, terms_of_service_agreed=True))
        except errors.ConflictError as known:
            body = messages.Registration.from_data(email=contact)
            acme.net.account = account = messages.RegistrationResource(uri=known.location, body=body)
            if contact:
                acme.update_registration(account)


def explain(error: Exception) -> tuple[str, str]:
    """The cause as a word, and a line for people."""
    reported: object = error
    if isinstance(error, errors.ValidationError):
        reported = next(each.error for each in error.failed_authzrs[0].body.challenges if each.error)
    elif isinstance(error, errors.IssuanceError):
        reported = error.error
    if isinstance(reported, messages.Error):
        cause, detail = _CAUSES.get(reported.code or "", "refused"), reported.detail or reported.typ
        if cause == "port_80" and re.search("could not resolve |while resolving ", detail):
            cause = "dns"  # Pebble reports it as a failure to connect.
    else:
        is_local = isinstance(error, OSError | UnusableFile) and not isinstance(
            error, requests.RequestException
        )
        cause, detail = "files" if is_local else "authority", str(error) or type(error).__name__
    printable = "".join(each if each.isprintable() else " " for each in detail[:500])
    return cause, f"{_ADVICE[cause]} ({printable})"


def _retry_time(header: str) -> float:
    if header.isascii() and header.isdigit():
        return time.time() + float(header)
    try:
        return datetime.strptime(header.replace("GMT", "+0000"), "%a, %d %b %Y %H:%M:%S %z").timestamp()
    except ValueError:
        return 0.0


def _http_challenge(authorization: messages.Authorization) -> Any:
    for each in authorization.challenges:
        if isinstance(each.chall, challenges.HTTP01):
            return each
    raise errors.Error(f"it offers no HTTP-01 challenge for {authorization.identifier.value}")


def _new_key() -> bytes:
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _account_key(path: Path) -> jwk.JWK:
    if not path.exists():
        files.replace(path, _new_key(), durable=True)
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise UnusableFile(f"{path} is not an account key; restore it, or delete it to get a new account")
    return jwk.JWKEC(key=key)
