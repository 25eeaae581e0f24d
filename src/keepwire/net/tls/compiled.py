"""Turns on the record layer's two compiled cases, if they give the same bytes as Python does."""

import _ssl
import socket
from itertools import product
from types import SimpleNamespace

from keepwire.logs import log
from keepwire.net.sending import SEALS
from keepwire.net.tls import record_layer
from keepwire.net.tls.record_layer import Cipher, Keys


def open_one(keys: Keys, record: bytes, /) -> bytes:
    """The data, if this is exactly one good record of data and C is in use. Otherwise empty."""
    return b""


def enable(send_path: str) -> str:
    """Returns the send path that can be used with TLS."""
    global open_one
    if send_path == "python":
        return send_path
    if not _agrees():
        log.warning("there is no compiled send loop that can seal records, so sending is done in Python")
        return "python"
    from keepwire.net._send import open_one

    return send_path


def looped_keys(cipher: Cipher, is_12: bool, max_plaintext: int) -> Keys:
    """For trials: they are no secret, and open what they seal."""
    secret = bytes(48 if cipher is Cipher.AES_256_GCM else 32)
    keys = record_layer.keys_13(cipher, secret, secret, max_plaintext)
    if is_12:
        keys = record_layer.keys_12(cipher, secret, b"", b"", max_plaintext)
        record_layer.read_own_records(keys)
    return keys


def _agrees() -> bool:
    try:
        from keepwire.net import _send
    except ImportError:
        return False
    if not _send.load_ciphers(getattr(_ssl, "__file__", None)):  # None: it is part of the interpreter.
        return False
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for cipher, is_12 in product(Cipher, (False, True)):
            keys, data = looped_keys(cipher, is_12, 64), bytes(range(50))
            writer = SimpleNamespace(direct=ours.fileno() | SEALS, keys=keys.copy())
            for _ in range(2):
                record = record_layer.seal(keys, data)
                if _send.by_loop((writer,), data) or theirs.recv(1024) != record:
                    return False
                if (
                    _send.open_one(keys, record[:-1] + bytes([record[-1] ^ 1]))
                    or _send.open_one(keys, record) != data
                ):
                    return False
    return True
