"""Lets the compiled send loop seal records, if it gives the same bytes as Python does."""

import _ssl
import socket
from itertools import product
from types import SimpleNamespace

from keepwire.logs import log
from keepwire.net.sending import SEALS
from keepwire.net.tls.record_layer import Cipher, keys_12, keys_13, seal


def usable_send_path(wanted: str) -> str:
    if wanted == "python" or _compiled_loop_can_seal():
        return wanted
    log.warning("there is no compiled send loop that can seal records, so sending is done in Python")
    return "python"


def _compiled_loop_can_seal() -> bool:
    try:
        from keepwire.net import _send
    except ImportError:
        return False
    if not _send.load_ciphers(getattr(_ssl, "__file__", None)):  # None: it is part of the interpreter.
        return False
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for cipher, is_12 in product(Cipher, (False, True)):
            # Keys for this trial only, so the copy does no harm.
            keys = (
                keys_12(cipher, b"trial", b"", b"", 64)
                if is_12
                else keys_13(cipher, bytes(48), bytes(48), 64)
            )
            writer, data = SimpleNamespace(direct=ours.fileno() | SEALS, keys=keys.copy()), bytes(range(100))
            if _send.by_loop((writer,), data) or theirs.recv(1024) != seal(keys, data) or writer.keys != keys:
                return False
    return True
