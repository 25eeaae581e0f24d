"""`python -m keepwire.holder DATA_DIR HOLD_TIME`, as `keepwire hold` executes it."""

import json
import os
import resource
import select
import signal
import socket
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from keepwire.holder import PROTOCOL, SOCKET_NAME
from keepwire.holder.parcels import Parcels
from keepwire.logs import log
from keepwire.system import files, systemd
from keepwire.system.errors import UpgradeError
from keepwire.system.handover import End
from keepwire.system.packets import Kind, PacketSocket, close_all
from keepwire.system.sockets import bind_unix, grow_descriptor_table, peer_uid, raise_descriptor_limit

_REQUEST_SECONDS = 5.0
_TICK = 0.25


class _Listener:
    def __init__(self, path: Path) -> None:
        self.socket = bind_unix(path, 0o600, kind=socket.SOCK_SEQPACKET)
        files.give_to_folders_owner(path)
        self._path, self._file = path, path.stat()
        self.owner = self._file.st_uid

    @property
    def is_reachable(self) -> bool:
        """Not once the data folder has been replaced, as by a backup."""
        try:
            return os.path.samestat(self._path.stat(), self._file)
        except OSError:
            return False


def _answer(parcels: Parcels, request: dict[str, Any], fds: list[int]) -> dict[str, Any]:
    match request, fds:
        case {"command": "status"}, []:
            return {"protocol": PROTOCOL, "hold_time": parcels.hold_time, "parcels": parcels.describe()}
        case {"command": "take", "label": label}, [link, token]:
            threading.Thread(target=parcels.take, args=(label, End(link, token))).start()
        case {"command": "give", "id": int(number)}, [link, token]:
            threading.Thread(target=parcels.give, args=(number, End(link, token))).start()
        case {"command": "drop", "id": int(number)}, []:
            parcels.drop(number)
        case _:
            close_all(fds)
            raise ValueError("unknown command; expected status, take, give or drop")
    return {}


def _serve(client: socket.socket, owner: int, parcels: Parcels) -> None:
    is_allowed = peer_uid(client) in (0, owner)
    with closing(PacketSocket(client.detach(), "a client")) as sock, suppress(UpgradeError):
        try:
            if not is_allowed:
                raise ValueError("only the data folder's owner and root may use the holder")
            _, request, fds = sock.exchange(_REQUEST_SECONDS)
            sock.queue(Kind.WELCOME, json.dumps(_answer(parcels, json.loads(request), fds)).encode())
        except ValueError as error:
            log.warning("refused a request", cause=str(error))
            sock.queue(Kind.FAILED, str(error).encode())
        sock.exchange(_REQUEST_SECONDS)  # Until the client has its answer, and hangs up.


def main() -> None:
    data_dir, parcels = Path(sys.argv[1]), Parcels(float(sys.argv[2]))
    log.configure("holder", "auto")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would hold every connection's keys.
    raise_descriptor_limit()
    grow_descriptor_table()
    stopped = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopped.set())
    path = data_dir / "run" / SOCKET_NAME
    try:
        files.make_folder(path.parent)
        listener = _Listener(path)
    except OSError as error:
        sys.exit(f"keepwire: {f'{error.filename}: ' if error.filename else ''}{error.strerror}")
    log.info("ready to hold", data_dir=str(data_dir), hold_time=parcels.hold_time)
    systemd.notify("READY=1")
    while not stopped.is_set():
        if select.select([listener.socket], [], [], _TICK)[0]:
            try:
                client = listener.socket.accept()[0]
                threading.Thread(target=_serve, args=(client, listener.owner, parcels)).start()
            except OSError as error:
                log.occasionally("cannot accept", error=error.strerror)
                stopped.wait(_TICK)
        parcels.end_overdue()
        if not listener.is_reachable:
            with suppress(OSError):  # Until a server has made the folder again.
                listener, earlier = _Listener(path), listener
                earlier.socket.close()
    if listener.is_reachable:
        path.unlink(missing_ok=True)
    log.info("stopping", parcels=len(parcels.describe()))
    log.flush(0.1)
    os._exit(0)  # Which closes what it holds, unless a server that is starting has all of it already.


if __name__ == "__main__":
    main()
