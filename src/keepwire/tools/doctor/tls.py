"""The certificates, in their files and as they are served, judged as a client would judge them."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509

from keepwire.net.tls.certificates import Certificate, CertificateError
from keepwire.settings.server import Settings
from keepwire.system.trust import client_context
from keepwire.tools.doctor.finding import Finding
from keepwire.tools.doctor.server import Server

_TIMEOUT = 10
_NOTICE = timedelta(days=14)
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_RENEW = "Renew it. For a `domain`, the log says why that has not happened."
_TRUST = "Put the intermediates after it in the file, or name a private authority with --ca-file."


def check_tls(settings: Settings, server: Server, ca_file: Path | None) -> Iterator[Finding]:
    if not settings.certificates:
        return
    client = client_context(ca_file)
    client.check_hostname = False  # Names have a check of their own.
    leaves: dict[Certificate, x509.Certificate] = {}
    for files in settings.certificates:
        try:
            certificate = Certificate.read(files)
        except CertificateError as error:
            if files.ordered and not files.key.exists():
                found = f"none has been obtained for {', '.join(settings.domain)}"
                yield Finding(
                    "problem", "certificate", found, "The server orders it, and its log says why not."
                )
            else:
                yield Finding(
                    "problem", "certificate", str(error), "Mend it, or the server will not start again."
                )
            continue
        leaves[certificate] = leaf = x509.load_pem_x509_certificate(certificate.path.read_bytes())
        yield _judge("certificate", str(certificate.path), leaf, _distrust_of_files(client, certificate))
    yield from _check_names(settings, list(leaves.values()))
    yield from _check_served(server, client, list(leaves.values()))


def _judge(subject: str, label: str, leaf: x509.Certificate, distrust: str | None) -> Finding:
    names, expires = _names(leaf), leaf.not_valid_after_utc
    left, lifetime = expires - datetime.now(UTC), expires - leaf.not_valid_before_utc
    if left < timedelta(0):
        return Finding("problem", subject, f"{label} expired on {expires:%Y-%m-%d}", _RENEW)
    if not names:
        advice = "Clients ignore the common name. Have it issued with a subjectAltName."
        return Finding("problem", subject, f"{label} names no host", advice)
    if distrust:
        return Finding("problem", subject, f"{label} is not trusted: {distrust}", _TRUST)
    if left < min(_NOTICE, lifetime / 5):  # One that is issued for days is renewed later.
        return Finding("warning", subject, f"{label} expires on {expires:%Y-%m-%d %H:%M} UTC", _RENEW)
    return Finding("ok", subject, f"{label} is trusted for {', '.join(names)} until {expires:%Y-%m-%d}")


def _check_names(settings: Settings, leaves: list[x509.Certificate]) -> Iterator[Finding]:
    names = {name for leaf in leaves for name in _names(leaf)}

    def uncovered(host: str) -> bool:
        return bool(leaves) and not names & {host.lower(), f"*.{host.lower().partition('.')[2]}"}

    for domain in filter(uncovered, settings.domain):
        yield Finding(
            "problem", "names", f"no certificate is for {domain}", "The log says why none was issued."
        )
    url = urlsplit(settings.public_url or "")
    if url.scheme == "https" and url.hostname and uncovered(url.hostname):
        found = f"no certificate is for {url.hostname}, the host of public_url"
        yield Finding("warning", "names", found, "Unless a proxy serves that name, add it to tls_cert.")


def _check_served(
    server: Server, client: ssl.SSLContext, on_disk: list[x509.Certificate]
) -> Iterator[Finding]:
    addresses = server.status.get("addresses", {}).get("tls")
    if not addresses:
        return
    for problem in {each.get("certificate_problem") for each in server.worker_stats} - {None, ""}:
        yield Finding(
            "problem", "TLS port", f"a changed certificate is not used: {problem}", "Mend the file."
        )
    loaded = [each for stats in server.worker_stats for each in stats.get("certificates", ())]
    credulous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    credulous.check_hostname, credulous.verify_mode = False, ssl.CERT_NONE
    for name in dict.fromkeys(each["names"][0] if each["names"] else "" for each in loaded):
        label, distrust = f"the certificate for {name or 'any name'} on {addresses[0]}", None
        try:
            try:
                leaf = _fetch(client, addresses[0], name)
            except ssl.SSLCertVerificationError as error:
                leaf, distrust = _fetch(credulous, addresses[0], name), error.verify_message
        except OSError as error:
            yield Finding("problem", "TLS port", f"no handshake on {addresses[0]}: {error}", "See the log.")
            return
        finding = _judge("TLS port", label, leaf, distrust)
        if finding.level == "ok" and leaf not in on_disk:
            advice = "A changed file is read within seconds. A changed setting needs `keepwire upgrade`."
            finding = Finding("warning", "TLS port", f"{label} is not the one in the files", advice)
        yield finding


def _fetch(context: ssl.SSLContext, address: str, name: str) -> x509.Certificate:
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    with (
        socket.create_connection((_LOOPBACK.get(host, host), int(port)), _TIMEOUT) as plain,
        context.wrap_socket(plain, server_hostname=name.replace("*", "any") or None) as secure,
    ):
        return x509.load_der_x509_certificate(secure.getpeercert(binary_form=True) or b"")


def _distrust_of_files(client: ssl.SSLContext, certificate: Certificate) -> str | None:
    """Why a client would refuse them. A handshake in memory applies all of OpenSSL's rules."""
    context, up, down = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        context.load_cert_chain(certificate.path, certificate.key_path)
        ours, theirs = client.wrap_bio(down, up), context.wrap_bio(up, down, server_side=True)
        for side in (ours, theirs) * 3:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLError as error:
        return getattr(error, "verify_message", None) or str(error)
    return None


def _names(leaf: x509.Certificate) -> list[str]:
    lists = [each.value for each in leaf.extensions if isinstance(each.value, x509.SubjectAlternativeName)]
    hosts = [name for each in lists for name in each if isinstance(name, x509.DNSName | x509.IPAddress)]
    return [str(name.value).lower() for name in hosts]
