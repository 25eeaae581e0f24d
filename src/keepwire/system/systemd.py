"""The service's side of sd_notify(3), sd_watchdog_enabled(3) and sd_listen_fds(3)."""

import contextlib
import os
import socket
import time

_FIRST_ACTIVATED_FD = 3


def notify(*lines: str) -> None:
    """Send `KEY=value` lines to systemd as one datagram. Never raises or blocks."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    # An error message in STATUS= must not start an assignment of its own.
    message = "\n".join(" ".join(line.splitlines())[:1000] for line in lines)
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.setblocking(False)
        sock.sendto(message.encode(errors="replace"), address)


def reloading() -> None:
    """Announce a reload. READY=1 must follow, whether it succeeds or not."""
    notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")


def watchdog_interval() -> float | None:
    """Seconds between two WATCHDOG=1 messages (half of WatchdogSec), or None if none are expected."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    if not ours or not microseconds.isdecimal():
        return None
    return int(microseconds) / 2e6 or None


def activated_sockets() -> list[tuple[str, socket.socket]]:
    """Take the sockets that systemd passed, with their names, which may repeat. Works once."""
    pid = os.environ.pop("LISTEN_PID", "")
    count = os.environ.pop("LISTEN_FDS", "")
    names = os.environ.pop("LISTEN_FDNAMES", "").split(":")
    if pid != str(os.getpid()) or not count.isdecimal():
        return []
    sockets = []
    for index in range(int(count)):
        fd = _FIRST_ACTIVATED_FD + index
        with contextlib.suppress(OSError):  # A unit can also pass FIFOs and files.
            os.set_inheritable(fd, False)
            sock = socket.socket(fileno=fd)
            sock.setblocking(False)
            sockets.append(((names[index] if index < len(names) else "") or "unknown", sock))
    return sockets
