"""The named descriptors that each process passes to the next.

It holds the application's own objects, never duplicates: what the application closes is really
closed, and is not passed on.
"""

import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from keepwire.system.packets import close_all
from keepwire.system.sockets import remove_if_stale
from keepwire.system.systemd import activated_sockets

_ACTIVATED = "systemd:"


class HasFileno(Protocol):
    def fileno(self) -> int: ...


class Label(NamedTuple):
    key: str
    path: str | None = None  # The socket file to remove when nobody needs it any more.


def adopt(fd: int) -> socket.socket:
    """Wrap a received descriptor without changing O_NONBLOCK, which both processes share."""
    sock = socket.socket(fileno=fd)
    if not os.get_blocking(fd):
        sock.setblocking(False)
    return sock


class DescriptorRegistry:
    def __init__(self) -> None:
        self._unclaimed: list[tuple[Label, int]] = []
        self._entries: list[tuple[Label, HasFileno]] = []
        self._sockets: list[socket.socket] = []  # Ours to close in the end.
        self._activated: list[tuple[str, socket.socket]] = []

    def activate(self) -> None:
        for name, sock in activated_sockets():
            self._add_activated(name, sock)

    def inherit(self, labels: Sequence[Label], fds: Sequence[int]) -> None:
        for label, fd in zip(labels, fds, strict=True):
            if label.key.startswith(_ACTIVATED):
                self._add_activated(label.key.removeprefix(_ACTIVATED), adopt(fd))
            else:
                self._unclaimed.append((label, fd))

    def export(self) -> tuple[list[Label], list[int]]:
        self._entries = [(label, file) for label, file in self._entries if _is_open(file)]
        return [label for label, _ in self._entries], [file.fileno() for _, file in self._entries]

    def add(self, key: str, file: HasFileno) -> None:
        self._entries = [entry for entry in self._entries if entry[0].key != key]
        self._entries.append((Label(key), file))

    def take(self, key: str) -> int | None:
        for index, (label, fd) in enumerate(self._unclaimed):
            if label.key == key:
                del self._unclaimed[index]
                return fd
        return None

    def listen(
        self, kind: socket.SocketKind, address: str | tuple[str, int], bind: Callable[[], socket.socket]
    ) -> socket.socket:
        """The socket at `address`: systemd's, else the old process's, else a new one."""
        for _, sock in self._activated:
            if _is_open(sock) and sock.type == kind and _is_bound_to(sock, address):
                return sock
        path = address if isinstance(address, str) else None
        key = f"{kind.name}:{path or f'{address[0]}:{address[1]}'}"
        fd = self.take(key)
        return self._own(Label(key, path), bind() if fd is None else adopt(fd))

    def activated(self, name: str) -> list[socket.socket]:
        return [sock for its_name, sock in self._activated if its_name == name]

    def datagram_pair(self, name: str) -> tuple[socket.socket | None, socket.socket]:
        fd = self.take(f"pair:{name}")
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._own(Label(f"pair:{name}"), theirs)
        inherited = None if fd is None else adopt(fd)
        self._sockets += filter(None, (ours, inherited))
        return inherited, ours

    def drop_unclaimed(self) -> None:
        in_use = {label.path for label, _ in self._entries}
        for label, fd in self._unclaimed:
            os.close(fd)
            if label.path not in in_use:
                _unlink(label.path)
        self._unclaimed = []

    def unlink_paths(self) -> None:
        for label, file in self._entries:
            if _is_open(file):
                _unlink(label.path)
            elif label.path:
                with contextlib.suppress(OSError):  # Another server may have bound it since it was closed.
                    remove_if_stale(label.path)

    def close(self) -> None:
        close_all(fd for _, fd in self._unclaimed)
        for sock in self._sockets:
            sock.close()
        self._unclaimed, self._entries, self._sockets = [], [], []

    def _own(self, label: Label, sock: socket.socket) -> socket.socket:
        self._entries.append((label, sock))
        self._sockets = [*filter(_is_open, self._sockets), sock]
        return sock

    def _add_activated(self, name: str, sock: socket.socket) -> None:
        # Passed on even if unused: systemd will not offer it again to a release that wants it.
        self._activated.append((name, self._own(Label(_ACTIVATED + name), sock)))


def _is_open(file: HasFileno) -> bool:
    try:
        return file.fileno() >= 0
    except ValueError:
        return False


def _is_bound_to(sock: socket.socket, address: str | tuple[str, int]) -> bool:
    bound = sock.getsockname()
    if isinstance(address, str) or sock.family == socket.AF_UNIX:
        return bool(bound == address)
    # A unit's bare port is "::", and holds that port for every other host as well.
    return bound[1] == address[1] and bound[0] in (address[0], "::", "0.0.0.0")


def _unlink(path: str | None) -> None:
    if path:
        with contextlib.suppress(OSError):
            Path(path).unlink()
