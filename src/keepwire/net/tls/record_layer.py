"""The record layer of TLS 1.3 (RFC 8446, 5) and of 1.2 with AEAD suites (RFC 5246, 5288 and 7905).

A connection's whole state is one bytearray, `Keys`, which these functions change in place. Never copy one
except to give it away: sealing twice with one counter reveals the plaintext.
"""

import hmac
from enum import IntEnum
from struct import Struct
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305

CHANGE_CIPHER_SPEC, ALERT, HANDSHAKE, DATA = 20, 21, 22, 23
HEADER = Struct(">BHH")  # The type, the version and the length.
MAX_PLAINTEXT = 2**14
MAX_RECORDS = 2**24 - 2**16  # For one key, which AES-GCM allows about 2**24. The rest is for a goodbye.
_VERSION, _TAG_SIZE, _EXPLICIT_NONCE_SIZE = 0x0303, 16, 8
_KEY_UPDATE = b"\x18\0\0\1"  # And then whether the other side must update too.
_MAX_IDLE_RECORDS = 32  # Key updates, warnings and empty records, with no data between them.

Keys = bytearray
SIZE = 224
# This layout is part of the snapshot's format, and _seal.h repeats it. For sealing: the counter, its limit,
# the cipher, whether this is TLS 1.2, the most plaintext in a record, the IV and the key.
_WRITING = Struct(">QQB?H12s32s")
# For opening: the cipher and the version again; then the counter, the idle records so far, whether the peer
# has closed, how much of a KeyUpdate has come, the IV and the key.
_READING = Struct(">16xB?46xQB?B12s32s")
_NUMBER = Struct(">Q")
_LIMIT, _CIPHER, _IS_12, _WRITE_IV = 8, 16, 17, 20
_READ_COUNTER, _IDLE, _PEER_CLOSED, _UPDATE_SEEN, _READ_IV = 64, 72, 73, 74, 75
_WRITE_SECRET, _READ_SECRET, _WE_CLOSED = 119, 167, 215  # Each secret has 48 bytes.


class Cipher(IntEnum):
    AES_128_GCM = 1
    AES_256_GCM = 2
    CHACHA20_POLY1305 = 3


class _Suite(NamedTuple):
    aead: type[AESGCM] | type[ChaCha20Poly1305]
    key_size: int
    hash: str
    hash_size: int


_SUITES: dict[int, _Suite] = {
    Cipher.AES_128_GCM: _Suite(AESGCM, 16, "sha256", 32),
    Cipher.AES_256_GCM: _Suite(AESGCM, 32, "sha384", 48),
    Cipher.CHACHA20_POLY1305: _Suite(ChaCha20Poly1305, 32, "sha256", 32),
}
_CHACHA = int(Cipher.CHACHA20_POLY1305)


class Alert(IntEnum):
    CLOSE_NOTIFY = 0
    UNEXPECTED_MESSAGE = 10
    BAD_RECORD_MAC = 20
    RECORD_OVERFLOW = 22
    ILLEGAL_PARAMETER = 47
    DECODE_ERROR = 50
    PROTOCOL_VERSION = 70
    INTERNAL_ERROR = 80
    USER_CANCELED = 90


class TlsError(Exception):
    """Ends the connection. `alert` is None if the peer has already ended it with one of its own."""

    def __init__(self, alert: Alert | None, message: str) -> None:
        super().__init__(message)
        self.alert = alert


# Making keys.


def keys_13(cipher: Cipher, write_secret: bytes, read_secret: bytes, max_plaintext: int) -> Keys:
    keys = bytearray(SIZE)
    _WRITING.pack_into(keys, 0, 0, MAX_RECORDS, cipher, False, max_plaintext, b"", b"")
    _set_secret(keys, _WRITE_SECRET, _WRITE_IV, write_secret)
    _set_secret(keys, _READ_SECRET, _READ_IV, read_secret)
    return keys


def keys_12(
    cipher: Cipher, master: bytes, client_random: bytes, server_random: bytes, max_plaintext: int
) -> Keys:
    """The server's, from the key block (RFC 5246, 5 and 6.3)."""
    suite, iv_size = _SUITES[cipher], 12 if cipher == _CHACHA else 4
    link = seed = b"key expansion" + server_random + client_random
    block = b""
    while len(block) < 2 * (suite.key_size + iv_size):
        link = hmac.digest(master, link, suite.hash)
        block += hmac.digest(master, link + seed, suite.hash)
    parts = Struct(f"{suite.key_size}s{suite.key_size}s{iv_size}s{iv_size}s").unpack_from(block)
    client_key, server_key, client_iv, server_iv = parts
    keys = bytearray(SIZE)
    _READING.pack_into(keys, 0, cipher, True, 0, 0, False, 0, client_iv, client_key)
    _WRITING.pack_into(keys, 0, 0, MAX_RECORDS, cipher, True, max_plaintext, server_iv, server_key)
    return keys


def read_own_records(keys: Keys) -> None:
    """For trials only."""
    keys[_READ_IV : _READ_IV + 44] = keys[_WRITE_IV : _WRITE_IV + 44]


def count_written(keys: Keys, record: bytes) -> None:
    """Spends the number of a record that OpenSSL sealed, once opening it has proved which that was."""
    counter, _, cipher, is_12, _, iv, key = _WRITING.unpack_from(keys)
    _open(cipher, is_12, key, iv, counter, record)
    if is_12 and cipher != _CHACHA and counter < _NUMBER.unpack_from(record, HEADER.size)[0] < 2**32:
        raise TlsError(Alert.INTERNAL_ERROR, "OpenSSL chose a nonce that our counter would reach")
    _NUMBER.pack_into(keys, 0, counter + 1)


def count_read(keys: Keys, record: bytes) -> None:
    """Likewise, for one that OpenSSL opened."""
    cipher, is_12, counter, _, _, _, iv, key = _READING.unpack_from(keys)
    _open(cipher, is_12, key, iv, counter, record)
    _NUMBER.pack_into(keys, _READ_COUNTER, counter + 1)


def _set_secret(keys: Keys, secret_at: int, iv_at: int, secret: bytes) -> None:
    suite = _SUITES[keys[_CIPHER]]
    key, iv = _expand(suite, secret, b"key", suite.key_size), _expand(suite, secret, b"iv", 12)
    keys[secret_at : secret_at + len(secret)] = secret
    keys[iv_at : iv_at + 12 + suite.key_size] = iv + key


def _update_secret(keys: Keys, secret_at: int, iv_at: int, counter_at: int) -> None:
    suite = _SUITES[keys[_CIPHER]]
    secret = bytes(keys[secret_at : secret_at + suite.hash_size])
    _set_secret(keys, secret_at, iv_at, _expand(suite, secret, b"traffic upd", suite.hash_size))
    _NUMBER.pack_into(keys, counter_at, 0)


def _expand(suite: _Suite, secret: bytes, label: bytes, size: int) -> bytes:
    """HKDF-Expand-Label with no context (RFC 8446, 7.1), for at most one block."""
    return hmac.digest(secret, b"\0%c%ctls13 %b\0\1" % (size, 6 + len(label), label), suite.hash)[:size]


# Sealing.


def max_plaintext(keys: Keys) -> int:
    return int(_WRITING.unpack_from(keys)[4])


def is_due(keys: Keys, size: int) -> bool:
    """Whether sealing `size` bytes would pass the limit, so that the key must be replaced first."""
    counter, limit, _, _, most, _, _ = _WRITING.unpack_from(keys)
    return bool(counter + (size + most - 1) // most > limit)


def update_key(keys: Keys) -> bytes | None:
    """Returns the KeyUpdate, under the old key. None in TLS 1.2, whose connection must now be closed."""
    if keys[_IS_12]:
        return None
    record = seal(keys, _KEY_UPDATE + b"\0", HANDSHAKE)
    _update_secret(keys, _WRITE_SECRET, _WRITE_IV, 0)
    _NUMBER.pack_into(keys, _LIMIT, MAX_RECORDS)
    return record


def seal(keys: Keys, data: bytes, kind: int = DATA) -> bytes:
    """Spends numbers. What it returns must be sent exactly once and in order, or else nothing after it."""
    counter, _, cipher, is_12, most, iv, key = _WRITING.unpack_from(keys)
    suite, records = _SUITES[cipher], list[bytes]()
    aead, mask = suite.aead(key[: suite.key_size]), int.from_bytes(iv)
    _NUMBER.pack_into(keys, 0, counter + (len(data) + most - 1) // most)  # First, in case anything raises.
    for number, at in enumerate(range(0, len(data), most), counter):
        part, nonce = data[at : at + most], (mask ^ number).to_bytes(12)
        if is_12:
            explicit = b"" if cipher == _CHACHA else nonce[4:]
            covered = _NUMBER.pack(number) + HEADER.pack(kind, _VERSION, len(part))
            header = HEADER.pack(kind, _VERSION, len(explicit) + len(part) + _TAG_SIZE) + explicit
            records += header, aead.encrypt(nonce, part, covered)
        else:
            header = HEADER.pack(DATA, _VERSION, len(part) + 1 + _TAG_SIZE)
            records += header, aead.encrypt(nonce, b"%b%c" % (part, kind), header)
    return b"".join(records)


def seal_alert(keys: Keys, alert: Alert) -> bytes:
    """The last record. Empty if there has been one."""
    if keys[_WE_CLOSED]:
        return b""
    keys[_WE_CLOSED] = True
    return seal(keys, bytes([1 if alert is Alert.CLOSE_NOTIFY else 2, alert]), ALERT)


# Opening.


def peer_has_closed(keys: Keys) -> bool:
    return bool(keys[_PEER_CLOSED])


def open_records(keys: Keys, buffer: bytes) -> tuple[bytes, bytes]:
    """The data in the whole records of `buffer`, and the bytes after those. Raises TlsError."""
    data, at, end = b"", 0, len(buffer)
    while at + HEADER.size <= end:
        cipher, is_12, counter, _, closed, update_seen, iv, key = _READING.unpack_from(keys)
        if closed:
            break
        kind, version, size = HEADER.unpack_from(buffer, at)
        if size > MAX_PLAINTEXT + (2048 if is_12 else 256):
            raise TlsError(Alert.RECORD_OVERFLOW, "a record is too long")
        if kind != DATA and not (is_12 and kind in (ALERT, HANDSHAKE)):
            raise TlsError(Alert.UNEXPECTED_MESSAGE, f"a record of type {kind} came after the handshake")
        if is_12 and version != _VERSION:
            raise TlsError(Alert.PROTOCOL_VERSION, "a record has the wrong version")
        if (after := at + HEADER.size + size) > end:
            break
        kind, content = _open(cipher, is_12, key, iv, counter, buffer[at:after])
        _NUMBER.pack_into(keys, _READ_COUNTER, counter + 1)
        at = after
        if kind == DATA and content and not update_seen:
            data += content
        else:
            _on_other_record(keys, is_12, kind, content)
    if data:
        keys[_IDLE] = 0  # Only now, which also bounds the key updates in one read.
    return data, b"" if keys[_PEER_CLOSED] else buffer[at:]


def _open(cipher: int, is_12: bool, key: bytes, iv: bytes, number: int, record: bytes) -> tuple[int, bytes]:
    suite, kind, body = _SUITES[cipher], record[0], record[HEADER.size :]
    nonce, covered = (int.from_bytes(iv) ^ number).to_bytes(12), record[: HEADER.size]
    if is_12:
        if cipher != _CHACHA:
            nonce, body = iv[:4] + body[:_EXPLICIT_NONCE_SIZE], body[_EXPLICIT_NONCE_SIZE:]
        covered = _NUMBER.pack(number) + HEADER.pack(kind, _VERSION, max(0, len(body) - _TAG_SIZE))
    try:
        if len(body) < _TAG_SIZE:
            raise InvalidTag
        content = suite.aead(key[: suite.key_size]).decrypt(nonce, body, covered)
    except InvalidTag:
        raise TlsError(Alert.BAD_RECORD_MAC, "a record does not match its tag") from None
    if len(content) > MAX_PLAINTEXT + (not is_12):
        raise TlsError(Alert.RECORD_OVERFLOW, "a record's content is too long")
    if is_12:
        return kind, content
    if not (content := content.rstrip(b"\0")):
        raise TlsError(Alert.UNEXPECTED_MESSAGE, "a record is all padding")
    return content[-1], content[:-1]


def _on_other_record(keys: Keys, is_12: bool, kind: int, content: bytes) -> None:
    if keys[_IDLE] >= _MAX_IDLE_RECORDS:
        raise TlsError(Alert.UNEXPECTED_MESSAGE, "too many records have carried no data")
    keys[_IDLE] += 1
    if kind == HANDSHAKE and content and not is_12:
        _on_key_update(keys, content)
    elif keys[_UPDATE_SEEN]:
        raise TlsError(Alert.UNEXPECTED_MESSAGE, "another record came in the middle of a KeyUpdate")
    elif kind == ALERT and content:
        _on_alert(keys, is_12, content)
    elif kind != DATA:
        what = "renegotiation" if kind == HANDSHAKE and is_12 else f"this record of type {kind}"
        raise TlsError(Alert.UNEXPECTED_MESSAGE, f"{what} is not allowed")


def _on_key_update(keys: Keys, content: bytes) -> None:
    """It may be split among records, but must end one."""
    message = _KEY_UPDATE[: keys[_UPDATE_SEEN]] + content
    if not _KEY_UPDATE.startswith(message[:4]):
        alert = Alert.DECODE_ERROR if message[0] == _KEY_UPDATE[0] else Alert.UNEXPECTED_MESSAGE
        raise TlsError(alert, "the only handshake message allowed now is a KeyUpdate")
    if len(message) > 5:
        raise TlsError(Alert.UNEXPECTED_MESSAGE, "a KeyUpdate does not end its record")
    keys[_UPDATE_SEEN] = len(message) % 5
    if len(message) == 5:
        if message[4] > 1:
            raise TlsError(Alert.ILLEGAL_PARAMETER, "a KeyUpdate's request is neither 0 nor 1")
        _update_secret(keys, _READ_SECRET, _READ_IV, _READ_COUNTER)
        if message[4]:  # Ours is due before our next data, and one answers any number (RFC 8446, 4.6.3).
            _NUMBER.pack_into(keys, _LIMIT, 0)


def _on_alert(keys: Keys, is_12: bool, content: bytes) -> None:
    if len(content) != 2:
        raise TlsError(Alert.DECODE_ERROR, "an alert does not have two bytes")
    level, description = content
    if description == Alert.CLOSE_NOTIFY:
        keys[_PEER_CLOSED] = True
    elif not (level == 1 if is_12 else description == Alert.USER_CANCELED):
        raise TlsError(None, f"the client sent alert {description}")
