"""The send loop, in its three forms.

Each writes to the `direct` descriptor of every writer, without waiting: one buffer to all, or a
tuple with one for each. It returns those that took less than all of theirs, with how much they took. A
negative descriptor or a failed socket takes nothing; epoll reports the failure. No writer may
appear twice, since a short write must not be followed by another.

If `direct` has the bit SEALS, the data is sealed with the writer's TLS keys first. After a short write such
a writer is returned with the sealed bytes that it still owes, or with 0 if nothing was sealed.
"""

import os
import socket
from collections.abc import Callable
from itertools import repeat
from types import SimpleNamespace
from typing import Any

SEALS = 1 << 29
Shorts = list[tuple[Any, int | bytes]]
Send = Callable[[tuple[Any, ...], bytes | tuple[bytes, ...]], Shorts]


def by_python(writers: tuple[Any, ...], data: bytes | tuple[bytes, ...]) -> Shorts:
    shorts: Shorts = []
    for writer, own in zip(writers, repeat(data) if isinstance(data, bytes) else data, strict=False):
        if not SEALS <= (direct := writer.direct) < 2 * SEALS:
            if (sent := _write(direct, own)) != len(own):
                shorts.append((writer, sent))
        elif (sealed := writer.seal_unless_due(own)) is None:
            shorts.append((writer, 0))
        elif owed := sealed[_write(direct - SEALS, sealed) :]:
            shorts.append((writer, owed))
    return shorts


def _write(fd: int, data: bytes) -> int:
    try:
        return os.write(fd, data) if fd >= 0 else 0
    except OSError:
        return 0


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
        if send(tuple(SimpleNamespace(direct=each.fileno()) for each in (ours, theirs)), b"?"):
            raise OSError("a trial send failed")
    return send
