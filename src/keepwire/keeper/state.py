"""The keeper's state, which is passed as JSON on a descriptor each time it executes a new keeper.

Keepers of different releases read it, so fields may only be added, with defaults.
"""

import json
import os
import signal
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NoReturn, Self, TypedDict

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)
Address = tuple[str, int] | str  # A host and a port, or a Unix socket's path.


class LaunchPlan(TypedDict):
    """How one release would run this configuration: the output of `keepwire serve --print-plan`."""

    version: str
    python: str
    launch: list[str]  # The command that makes the next plan, with whatever is installed by then.
    directory: str
    programs: list[str]  # Beside the workers.
    listeners: dict[str, list[Address]]
    fixed: dict[str, Any]  # The settings that an upgrade cannot change.
    settings: dict[str, Any]


@dataclass
class KeeperState:
    plan: LaunchPlan
    lock: int
    listeners: dict[str, list[int]]
    socket_files: list[str]  # Those that we made, and must remove.
    children: list[dict[str, Any]] = field(default_factory=list)
    restarts: dict[str, int] = field(default_factory=dict)
    started_at: float = 0.0
    upgrades: int = 0
    last_upgrade: dict[str, Any] | None = None
    store_is_due: bool = False  # Held connections were waiting, so the tenant store has yet to be readied.

    @classmethod
    def read(cls, fd: int) -> Self:
        given = json.loads(read_all(fd))
        os.close(fd)
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})

    @property
    def run_dir(self) -> Path:
        return Path(self.plan["settings"]["data_dir"]) / "run"

    def descriptors(self) -> Iterator[int]:
        yield self.lock
        for fds in self.listeners.values():
            yield from fds
        for child in self.children:
            yield from (child["link"], child["last_words"])

    def keeper_command(self) -> tuple[list[str], int]:
        """The command that starts this plan's keeper, and the descriptor from which it reads this state."""
        fd = anonymous_file(json.dumps(asdict(self)).encode())
        return [self.plan["python"], "-P", "-m", "keepwire.keeper", str(fd)], fd

    def exec_keeper(self) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # They wait until the next keeper can handle them.
        command, state_fd = self.keeper_command()
        for fd in (state_fd, *self.descriptors()):
            os.set_inheritable(fd, True)
        os.execv(command[0], command)


def anonymous_file(content: bytes = b"") -> int:
    """In memory where possible, so that a full disk cannot stop a restart."""
    try:
        fd = os.memfd_create("keepwire")
    except (AttributeError, OSError):
        import tempfile

        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    with os.fdopen(fd, "wb", closefd=False) as out:
        out.write(content)
    return fd


def read_all(fd: int) -> bytes:
    return os.pread(fd, os.fstat(fd).st_size, 0)
