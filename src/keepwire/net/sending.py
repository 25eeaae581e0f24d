"""The send loop, in its three forms.

Each writes one buffer to the `direct` descriptor of every connection, without waiting, and returns
those that took less than all of it, with how much they took. A negative descriptor or a failed socket
takes nothing; epoll reports the failure.
"""

import os
import socket
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

Send = Callable[[tuple[Any, ...], bytes], list[tuple[Any, int]]]


def by_python(connections: tuple[Any, ...], data: bytes) -> list[tuple[Any, int]]:
    shorts = []
    for connection in connections:
        try:
            sent = os.write(connection.direct, data) if connection.direct >= 0 else 0
        except OSError:
            sent = 0
        if sent != len(data):
            shorts.append((connection, sent))
    return shorts


def choose(wanted: str = "auto") -> tuple[str, Send]:
    """The fastest form that works here, or the one named. Raises OSError if that one does not."""
    for name in ("io_uring", "c"):
        if wanted in ("auto", name):
            try:
                return name, _tried(name)
            except (ImportError, OSError) as error:
                if wanted == name:
                    raise OSError(f'send_path = "{name}" does not work here: {error}') from None
    return "python", by_python


def _tried(name: str) -> Send:
    from keepwire.net import _send

    send: Send = _send.by_ring if name == "io_uring" else _send.by_loop
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if send((SimpleNamespace(direct=ours.fileno()),), b"?"):
            raise OSError("a trial send failed")
    return send
