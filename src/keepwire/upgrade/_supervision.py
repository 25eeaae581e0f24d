"""Telling those who watch the service which process it is: a PID file, the keeper, systemd."""

import contextlib
import logging
import os
from pathlib import Path

from keepwire.system import files
from keepwire.system.launch import take_descriptors
from keepwire.system.sockets import StrPath
from keepwire.system.systemd import notify

KEEPER_VARIABLE = "KEEPWIRE_UPGRADE_KEEPER"

log = logging.getLogger("keepwire.upgrade")


class Supervision:
    def __init__(self, pid_file: StrPath | None) -> None:
        self._pid_file = Path(pid_file).absolute() if pid_file else None
        self.keeper: int | None = next(iter(take_descriptors(KEEPER_VARIABLE)), None)

    def started(self) -> None:
        self._write_pid_file(os.getpid())
        notify("READY=1")

    def trying(self, pid: int) -> None:
        self._tell_keeper(f"candidate {pid}")

    def staying(self) -> None:
        self._tell_keeper(f"current {os.getpid()}")

    def moved_to(self, pid: int) -> None:
        """The upgrade has been committed, so nothing here may fail."""
        self._tell_keeper(f"current {pid}")
        try:
            self._write_pid_file(pid)
        except OSError as error:
            log.error("%s", error)
        notify(*([f"MAINPID={pid}"] if self.keeper is None else []), "READY=1", "STATUS=")

    def stopped(self) -> None:
        with contextlib.suppress(OSError):
            if self._pid_file and self._pid_file.read_bytes() == b"%d\n" % os.getpid():
                self._pid_file.unlink()

    def close(self) -> None:
        if self.keeper is not None:
            os.close(self.keeper)
            self.keeper = None

    def _tell_keeper(self, line: str) -> None:
        if self.keeper is not None:
            with contextlib.suppress(OSError):
                os.write(self.keeper, f"{line}\n".encode())

    def _write_pid_file(self, pid: int) -> None:
        if self._pid_file:
            try:
                files.replace(self._pid_file, b"%d\n" % pid, private=False)
            except OSError as error:
                raise OSError(error.errno, f"cannot write {self._pid_file}: {error.strerror}") from error
