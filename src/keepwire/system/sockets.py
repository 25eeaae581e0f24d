"""Binding and connecting. Failures are OSErrors that name the address."""

import contextlib
import errno
import fcntl
import os
import resource
import socket
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

StrPath = str | os.PathLike[str]
Configure = Callable[[socket.socket], object]

_LONGEST_UNIX_ADDRESS = 107
_TCP_NOTSENT_LOWAT = 0x201 if sys.platform == "darwin" else 25
_KERNEL_QUEUE = 16 * 1024  # Without this a client that stops reading holds megabytes in the kernel.


def bind_tcp(host: str, port: int, backlog: int = 4096, configure: Configure | None = None) -> socket.socket:
    """A non-blocking listener. The host "::" takes IPv4 clients too."""
    with _closed_on_failure(_bind_ip(host, port, socket.SOCK_STREAM, configure)) as sock:
        sock.listen(backlog)
    return sock


def every_address() -> str:
    """The host that takes both families, or IPv4 where the kernel has no IPv6."""
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def tune_for_clients(listener: socket.socket) -> None:
    """Connections that arrive from now on inherit these options."""
    if listener.family != socket.AF_UNIX:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _KERNEL_QUEUE)
        if hasattr(socket, "TCP_DEFER_ACCEPT"):  # Clients speak first, so one wake-up can accept and read.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)


def bind_udp(host: str, port: int, configure: Configure | None = None) -> socket.socket:
    return _bind_ip(host, port, socket.SOCK_DGRAM, configure)


def _bind_ip(host: str, port: int, kind: socket.SocketKind, configure: Configure | None) -> socket.socket:
    with _naming(f"{host}:{port}"):
        if not 0 <= port <= 65535:  # getaddrinfo() would wrap it round.
            raise OSError(errno.EINVAL, "a port is a number from 0 to 65535")
        found = socket.getaddrinfo(host.strip("[]") or None, port, type=kind, flags=socket.AI_PASSIVE)
        # Of a name with both families, take IPv4: clients of "localhost" all try that one.
        family, _, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with _closed_on_failure(socket.socket(family, kind, protocol)) as sock:
            if kind == socket.SOCK_STREAM:  # On UDP it would let two servers share the port.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            if configure:
                configure(sock)
            sock.bind(address)
            sock.setblocking(False)
    return sock


def bind_unix(
    path: StrPath,
    mode: int,
    backlog: int = 4096,
    configure: Configure | None = None,
    kind: socket.SocketKind = socket.SOCK_STREAM,
) -> socket.socket:
    """A non-blocking listener. It replaces a stale socket file, but not a live one or any other file."""
    with (
        _naming(path),
        _short_address(path) as address,
        _closed_on_failure(socket.socket(socket.AF_UNIX, kind)) as sock,
    ):
        remove_if_stale(path)
        if sys.platform == "linux":
            os.fchmod(sock.fileno(), mode)  # The file is born with this mode, less the umask.
        if configure:
            configure(sock)
        sock.bind(address)
        Path(address).chmod(mode)
        if kind != socket.SOCK_DGRAM:
            sock.listen(backlog)
        sock.setblocking(False)
    return sock


def remove_if_stale(path: StrPath) -> None:
    """Remove a socket file that nobody has bound. Anything else at `path` is an OSError."""
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise OSError(errno.EEXIST, "the path exists and is not a socket")
    with _short_address(path) as address, socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        outcome = probe.connect_ex(address)  # A live socket of another kind gives EPROTOTYPE.
    if outcome == errno.EACCES:
        raise OSError(outcome, os.strerror(outcome))
    if outcome not in (errno.ECONNREFUSED, errno.ENOENT):
        raise OSError(errno.EADDRINUSE, "another process is listening there")
    Path(path).unlink(missing_ok=True)


def connect_unix(
    path: StrPath, timeout: float, kind: socket.SocketKind = socket.SOCK_STREAM
) -> socket.socket:
    """A connected socket, with `timeout` set on it."""
    deadline = time.monotonic() + timeout
    with _short_address(path) as address, _closed_on_failure(socket.socket(socket.AF_UNIX, kind)) as sock:
        sock.settimeout(timeout)
        while True:
            try:
                sock.connect(address)
                return sock
            except BlockingIOError:  # The backlog is full, and no poll reports when it has room.
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"{path} accepted no connection within {timeout:g} s") from None
                time.sleep(0.01)
            except OSError as error:
                if error.errno:
                    error.filename = os.fspath(path)
                raise


def peer_uid(client: socket.socket) -> int:
    if sys.platform == "linux":
        credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)  # struct ucred
    else:
        credentials = client.getsockopt(0, socket.LOCAL_PEERCRED, 128)  # SOL_LOCAL, struct xucred
    return int(struct.unpack_from("II", credentials)[1])


def raise_descriptor_limit() -> int:
    """Raise the soft limit on open files as far as allowed, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, yet refuses values beyond one of its own.
    for wanted in (1_048_576, 65_536, 10_240) if hard == resource.RLIM_INFINITY else (hard,):
        if wanted > soft:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft


def grow_descriptor_table() -> None:
    """Linux doubles the table as it fills, and once there are threads each doubling takes about 20 ms."""
    highest = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 131_072) - 1
    with contextlib.suppress(OSError):
        os.close(fcntl.fcntl(2, fcntl.F_DUPFD, highest))


@contextlib.contextmanager
def _short_address(path: StrPath) -> Iterator[str]:
    """A name for `path` that fits in sockaddr_un."""
    if sys.platform != "linux" or len(os.fsencode(path)) <= _LONGEST_UNIX_ADDRESS:
        yield os.fspath(path)
        return
    folder = os.open(Path(path).parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{Path(path).name}"
    finally:
        os.close(folder)


@contextlib.contextmanager
def _closed_on_failure(sock: socket.socket) -> Iterator[socket.socket]:
    try:
        yield sock
    except BaseException:
        sock.close()
        raise


@contextlib.contextmanager
def _naming(address: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"cannot listen on {address}: {error.strerror or error}"
        raise OSError(error.errno or errno.EINVAL, reason) from error
