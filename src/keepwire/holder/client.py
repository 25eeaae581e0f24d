"""Asking the holder. It answers at once, so these calls block. A failure is an UpgradeError."""

import json
import socket
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from keepwire.holder import SOCKET_NAME
from keepwire.system.errors import UpgradeError
from keepwire.system.handover import End, open_ends
from keepwire.system.packets import Kind, PacketSocket, close_all
from keepwire.system.sockets import connect_unix

PATIENCE = 2.0


class NoHolder(UpgradeError):
    pass


class Holder:
    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / "run" / SOCKET_NAME

    def status(self, timeout: float = PATIENCE) -> dict[str, Any]:
        return self._ask({"command": "status"}, (), timeout)

    def parcels(self) -> list[dict[str, Any]]:
        """Empty if there is no holder."""
        try:
            return list(self.status()["parcels"])
        except NoHolder:
            return []

    def deposit(self, label: dict[str, Any]) -> End:
        """The giver's end of a handover to the holder."""
        giver, taker = open_ends()
        return self._open({"command": "take", "label": label}, giver, taker)

    def collect(self, parcel: dict[str, Any]) -> End:
        """The taker's end of a handover from the holder."""
        giver, taker = open_ends()
        return self._open({"command": "give", "id": parcel["id"]}, taker, giver)

    def drop(self, parcel: dict[str, Any]) -> None:
        self._ask({"command": "drop", "id": parcel["id"]})

    def _open(self, request: dict[str, Any], ours: End, theirs: End) -> End:
        try:
            self._ask(request, theirs)
        except UpgradeError:
            close_all(ours)
            raise
        finally:
            close_all(theirs)
        return ours

    def _ask(
        self, request: dict[str, Any], fds: Sequence[int] = (), timeout: float = PATIENCE
    ) -> dict[str, Any]:
        try:
            connection = connect_unix(self._path, timeout, socket.SOCK_SEQPACKET)
        except (FileNotFoundError, ConnectionRefusedError):
            raise NoHolder("no holder is running") from None
        except OSError as error:
            raise UpgradeError(f"cannot reach the holder: {error.strerror or error}") from None
        with closing(PacketSocket(connection.detach(), "the holder")) as sock:
            sock.queue(Kind.HELLO, json.dumps(request).encode(), fds)
            answer: dict[str, Any] = json.loads(sock.exchange(timeout).body)
            return answer
