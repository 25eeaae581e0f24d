"""The files through which the ordering process speaks to its parent, the console and `keepwire status`."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from keepwire.settings.tls import ordered_files
from keepwire.system import files

if TYPE_CHECKING:
    from keepwire.settings.server import Settings


class OrderState(msgspec.Struct):
    """It outlasts a restart, so that a server in a restart loop does not use up the authority's limits."""

    options: list[str] = []  # A change of these or of the domains ends a back-off.
    domains: list[str] = []
    certificate: str = ""  # The digest of the file that the times below were chosen for.
    checked_at: float = 0
    next_check: float = 0
    renew_at: float | None = None
    attempts: int = 0  # Since the last success. One that was interrupted counts.
    cause: str = ""  # Of the last failure, as one of a few words.
    problem: str = ""

    @classmethod
    def read(cls, data_dir: Path) -> Self:
        try:
            return msgspec.json.decode(_state_path(data_dir).read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError):
            return cls()

    def write(self, data_dir: Path) -> None:
        files.replace(_state_path(data_dir), msgspec.json.encode(self), durable=True)

    def report(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _REPORTED}


_REPORTED = ("domains", "next_check", "renew_at", "attempts", "cause", "problem")


def options_of(settings: "Settings") -> list[str]:
    return [
        str(each)
        for each in (settings.acme_directory, settings.acme_contact, settings.acme_ca, settings.acme_port)
    ]


def _state_path(data_dir: Path) -> Path:
    return data_dir / "tls" / "order.json"


def certificate_digest(data_dir: Path) -> str:
    try:
        return hashlib.sha256(ordered_files(data_dir).certificate.read_bytes()).hexdigest()
    except OSError:
        return ""


def challenges_path(data_dir: Path) -> Path:
    """Answers by URL path. In a file, since in an upgrade either of two processes may be asked."""
    return data_dir / "run" / "acme-challenges.json"


def refusals_path(data_dir: Path) -> Path:
    return data_dir / "run" / "acme-refusals.json"


def read_table(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}
