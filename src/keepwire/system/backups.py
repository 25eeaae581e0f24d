"""How a data folder's last backups went. `keepwire backup` leaves the marks, and /metrics reads them."""

from contextlib import suppress
from pathlib import Path

from keepwire.system import files

_SUCCEEDED, _FAILED = "run/backup-succeeded", "run/backup-failed"


def record(data_dir: Path, *, succeeded: bool) -> None:
    with suppress(OSError):  # The folder may be a read-only snapshot.
        files.replace(data_dir / (_SUCCEEDED if succeeded else _FAILED), b"")
        if succeeded:
            (data_dir / _FAILED).unlink(missing_ok=True)


def last_success(data_dir: Path) -> float | None:
    stamp = files.stamp(data_dir / _SUCCEEDED)
    return stamp and stamp[1] / 1e9


def is_failing(data_dir: Path) -> bool:
    return files.stamp(data_dir / _FAILED) is not None
