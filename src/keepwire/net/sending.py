"""The send loop, in its three forms.

Each writes to the `direct` descriptor of every writer, without waiting: one buffer to all, or a
tuple with one for each. It returns those that took less than all of theirs, with how much they took. A
negative descriptor or a failed socket takes nothing; epoll reports the failure. No writer may
appear twice, since a short write must not be followed by another.
"""

import os
import socket
from collections.abc import Callable
from itertools import repeat
from types import SimpleNamespace
from typing import Any

Send = Callable[[tuple[Any, ...], bytes | tuple[bytes, ...]], list[tuple[Any, int]]]


def by_python(writers: tuple[Any, ...], data: bytes | tuple[bytes, ...]) -> list[tuple[Any, int]]:
    shorts = []
    for writer, own in zip(writers, repeat(data) if isinstance(data, bytes) else data, strict=False):
        try:
            sent = os.write(writer.direct, own) if writer.direct >= 0 else 0
        except OSError:
            sent = 0
        if sent != len(own):
            shorts.append((writer, sent))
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
