"""What an application gives to an upgrade, and gets from it."""

import enum
import socket
from collections.abc import Sequence
from typing import NamedTuple

from keepwire.system.errors import UpgradeError


class Outcome(enum.Enum):
    """Why this process should stop taking new work."""

    UPGRADED = "upgraded"
    STOPPED = "stopped"
    PARTLY_STOPPED = "partly stopped"  # systemd is not told, and socket and PID files stay.


class Report(NamedTuple):
    """A successful upgrade. The first three fields describe the new process."""

    pid: int
    version: str
    prefix: str  # Its sys.prefix: which installation really started.
    moved: int  # Connections.
    pause: float  # Seconds for which the old process was frozen.


class Snapshot(NamedTuple):
    """State, and the connections that it describes. The sockets arrive in the order given."""

    state: bytes = b""
    sockets: Sequence[socket.socket] = ()


class Hooks:
    """Override what you need. A call of save() is always followed by either release() or resume().

    From save() to then, an AsyncUpgrader blocks its loop, so nothing else runs. An Upgrader calls
    every hook on its own thread: take a lock in save() that stops your threads.
    """

    def prepare(self, format: int) -> bytes:
        """Old process, still serving: the new one's `early_state`. Raise to refuse the upgrade."""
        return b""

    def save(self, format: int) -> Snapshot:
        """Old process, frozen: describe everything, and change nothing."""
        return Snapshot()

    def restore(self, snapshot: Snapshot, format: int) -> None:
        """New process: rebuild, but use no socket until ready() returns. Raise to roll back."""
        if snapshot.state or snapshot.sockets:
            raise UpgradeError("the old process sent a snapshot, but this one has no restore() hook")

    def release(self) -> None:
        """Old process: the sockets have moved. Unregister and close() them; no write, no shutdown()."""

    def resume(self) -> None:
        """Old process: the sockets are still yours, untouched."""

    def failed(self, error: UpgradeError) -> None:
        """Old process: an upgrade failed, whatever started it."""
