"""The certificate files: reading them, noticing a change, and choosing one for a client's name."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from keepwire.logs import log
from keepwire.settings.tls import CertificateFiles

Context = TypeVar("Context")
_RETRY_SECONDS = 30  # A file may be unreadable for a passing reason.


class CertificateError(Exception):
    """The message names the file and the cause."""


class Certificate(NamedTuple):
    path: Path
    key_path: Path
    names: tuple[str, ...]
    key_type: str
    starts: datetime
    expires: datetime
    digest: bytes  # Of the chain's file.

    @classmethod
    def read(cls, files: CertificateFiles) -> "Certificate":
        path, key_path = files.certificate, files.key
        try:
            chain, key_text = path.read_bytes(), key_path.read_bytes()
        except OSError as error:
            raise CertificateError(f"{error.filename}: {error.strerror}") from None
        try:
            leaf = x509.load_pem_x509_certificates(chain)[0]
            public = leaf.public_key()
            names = [
                each.value for each in leaf.extensions if isinstance(each.value, x509.SubjectAlternativeName)
            ]
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension):
            raise CertificateError(f"{path}: expected certificates in PEM, with the server's first") from None
        try:  # The check of an RSA key would hold the GIL for a long time, and OpenSSL makes its own.
            key = load_pem_private_key(key_text, None, unsafe_skip_rsa_key_validation=True)
        except TypeError:
            raise CertificateError(f"{key_path}: the key has a password; `openssl pkey` removes it") from None
        except (ValueError, UnsupportedAlgorithm):
            raise CertificateError(f"{key_path}: expected a private key in PEM") from None
        if key.public_key() != public:
            raise CertificateError(f"{key_path} is not the key of the first certificate in {path}")
        hosts = tuple(name.lower() for each in names for name in each.get_values_for_type(x509.DNSName))
        return cls(
            path,
            key_path,
            hosts,
            type(public).__name__,
            leaf.not_valid_before_utc,
            leaf.not_valid_after_utc,
            sha256(chain).digest(),
        )

    def covers(self, name: str) -> bool:
        return name in self.names or _wildcard(name) in self.names


class Certificates(Generic[Context]):
    """Keeps a context for each name. One context holds a certificate of each key type, such as RSA."""

    def __init__(
        self, files: Sequence[CertificateFiles], make_context: Callable[[Sequence[Certificate]], Context]
    ) -> None:
        """Blocks. Raises CertificateError, unless the fault is only that one is still being ordered."""
        self._files, self._make_context = files, make_context
        self._stamps: dict[CertificateFiles, object] = {}
        self._served: dict[CertificateFiles, Certificate] = {}
        self._contexts: dict[str, Context] = {}  # By name. "" is for any other name, and for none.
        self._made: dict[tuple[Certificate, ...], Context] = {}
        self._loaded_at = 0.0
        self.problem = self._load()  # Why some files, as they are now, are not served.
        if self.problem:
            raise CertificateError(self.problem)

    def for_name(self, name: str) -> Context | None:
        contexts, name = self._contexts, name.lower().removesuffix(".")
        return contexts.get(name) or contexts.get(_wildcard(name)) or contexts.get("")

    @property
    def changed(self) -> bool:
        retry = bool(self.problem) and monotonic() > self._loaded_at + _RETRY_SECONDS
        return retry or self._stamps != self._stamp_files()

    def reload(self) -> None:
        """Blocks, and may run on another thread. Where a file is bad, its old certificate stays."""
        before, self.problem = self.problem, self._load()
        if not self.problem:
            log.info("certificates loaded", names=",".join(filter(None, self._contexts)))
        elif self.problem != before:
            log.error("a changed certificate is not used, and the old one stays", cause=self.problem)

    def report(self) -> list[dict[str, Any]]:
        return [
            {
                "file": str(each.path),
                "names": each.names,
                "starts": each.starts.timestamp(),
                "expires": each.expires.timestamp(),
            }
            for each in self._served.values()
        ]

    def _load(self) -> str:
        """Returns what was wrong."""
        self._stamps, self._loaded_at = self._stamp_files(), monotonic()
        served, problems = {}, []
        for files in self._files:
            old = self._served.get(files)
            try:
                served[files] = self._read(files, old)
            except CertificateError as error:
                if old or not files.ordered:  # Otherwise it will be ordered again.
                    problems.append(str(error))
                served |= {files: old} if old else {}
        contexts: dict[str, Context] = {}
        made: dict[tuple[Certificate, ...], Context] = {}
        for name, group in _by_name(list(served.values())).items():
            try:
                made[group] = made.get(group) or self._made.get(group) or self._make_context(group)
                contexts[name] = made[group]
            except CertificateError as error:
                problems.append(str(error))
                contexts |= {name: self._contexts[name]} if name in self._contexts else {}
        self._served, self._contexts, self._made = served, contexts, made
        return "; ".join(dict.fromkeys(problems))

    def _read(self, files: CertificateFiles, old: Certificate | None) -> Certificate:
        new, now = Certificate.read(files), datetime.now(UTC)
        if new != old:
            self._made[new,] = self._make_context((new,))  # OpenSSL may refuse it, for a short key say.
        if new != old and new.expires < now:
            message = f"{new.path}: it expired on {new.expires:%Y-%m-%d}"
            if old and old.expires > now:
                raise CertificateError(message)
            log.warning("serving an expired certificate", cause=message)
        return new

    def _stamp_files(self) -> dict[CertificateFiles, object]:
        return {each: (_stamp(each.certificate), _stamp(each.key)) for each in self._files}


def _by_name(certificates: list[Certificate]) -> dict[str, tuple[Certificate, ...]]:
    """For each name, the first certificate of each key type. One that has the name beats a wildcard."""
    groups: dict[str, tuple[Certificate, ...]] = {}
    for name in [name for each in certificates for name in each.names]:
        covering = [each for each in certificates if each.covers(name)]
        covering.sort(key=lambda each: name not in each.names)
        groups[name] = tuple({each.key_type: each for each in reversed(covering)}.values())
    if certificates:
        alike = [each for each in certificates if each.names == certificates[0].names]
        groups[""] = tuple({each.key_type: each for each in reversed(alike)}.values())
    return groups


def _wildcard(name: str) -> str:
    return f"*.{name.partition('.')[2]}"


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
