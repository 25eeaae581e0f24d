"""OpenSSL's part: one handshake, through memory buffers, at the end of which it gives up the keys."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from OpenSSL import SSL

from keepwire.net.tls import record_layer
from keepwire.net.tls.certificates import Certificate, CertificateError
from keepwire.net.tls.hello import whole_records
from keepwire.net.tls.record_layer import CHANGE_CIPHER_SPEC, Alert, Cipher, Keys, TlsError

_SUITES_13 = b"TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"
_SUITES_12 = b"ECDHE+AES128+AESGCM:ECDHE+AES256+AESGCM:ECDHE+CHACHA20"
_OP_PRIORITIZE_CHACHA = 1 << 21  # For clients that put it first, which have no AES instructions.
_OUTPUT_SIZE = 32 * 1024


def make_context(
    for_name: Callable[[str], SSL.Context | None] | None, certificates: Sequence[Certificate]
) -> SSL.Context:
    """Blocks. `for_name` finds the context for the name that a client asks for."""
    context = SSL.Context(SSL.TLS_SERVER_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    context.set_max_proto_version(SSL.TLS1_3_VERSION)
    context.set_tls13_ciphersuites(_SUITES_13)
    context.set_cipher_list(_SUITES_12)
    # A ticket's key could be neither shared among workers nor handed over.
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    context.set_options(SSL.OP_NO_TICKET | SSL.OP_NO_RENEGOTIATION | SSL.OP_NO_COMPRESSION)
    context.set_options(SSL.OP_CIPHER_SERVER_PREFERENCE | _OP_PRIORITIZE_CHACHA)
    context.set_keylog_callback(_keep_secret)
    context.set_alpn_select_callback(_choose_protocol)
    if for_name:

        def choose_certificate(connection: SSL.Connection) -> None:
            if chosen := for_name((connection.get_servername() or b"").decode("latin-1")):
                connection.set_context(chosen)

        context.set_tlsext_servername_callback(choose_certificate)
    for each in certificates:
        try:
            context.use_certificate_chain_file(each.path)
            context.use_privatekey_file(each.key_path)
            context.check_privatekey()
        except SSL.Error as error:
            raise CertificateError(f"{each.path}: OpenSSL refuses it: {_reason(error)}") from None
    return context


class Negotiation:
    __slots__ = ("_connection", "_context", "_max_plaintext", "_secrets", "output")

    def __init__(self, context: SSL.Context, max_plaintext: int) -> None:
        self._connection, self._max_plaintext = SSL.Connection(context), max_plaintext
        self._context = context  # Or a reload could free it while its callback replaces it.
        self._secrets: dict[bytes, bytes] = {}
        self._connection.set_app_data(self._secrets)
        self._connection.set_accept_state()
        self.output = b""  # For the client, after an error too. The caller takes it.

    def feed(self, record: bytes) -> Keys | None:
        """Takes one record, so that OpenSSL sees nothing that follows the handshake. Raises TlsError."""
        connection = self._connection
        connection.bio_write(record)
        if record[0] == CHANGE_CIPHER_SPEC:  # It needs no answer, and never is the last.
            return None
        try:
            connection.do_handshake()
        except SSL.WantReadError:
            return None
        except SSL.Error as error:
            raise TlsError(None, _reason(error)) from None
        finally:
            written = self._take_output()
        return self._export(record, written)

    def _take_output(self) -> bytes:
        written = b""
        with suppress(SSL.WantReadError):
            while len(written) % _OUTPUT_SIZE == 0:
                written += self._connection.bio_read(_OUTPUT_SIZE)
        self.output += written
        return written

    def _export(self, finished: bytes, written: bytes) -> Keys:
        """No counter is assumed: each record that OpenSSL used these keys for is opened and counted."""
        connection, records = self._connection, list(whole_records(written))
        cipher = _cipher_of(connection.get_cipher_name() or "")
        if connection.get_protocol_version() == SSL.TLS1_3_VERSION:
            ours, theirs = (
                self._secrets[b"SERVER_TRAFFIC_SECRET_0"],
                self._secrets[b"CLIENT_TRAFFIC_SECRET_0"],
            )
            keys = record_layer.keys_13(cipher, ours, theirs, self._max_plaintext)
        else:
            master, randoms = (
                connection.master_key(),
                (connection.client_random(), connection.server_random()),
            )
            assert master and randoms[0] and randoms[1]
            keys = record_layer.keys_12(cipher, master, randoms[0], randoms[1], self._max_plaintext)
            record_layer.count_read(keys, finished)
            records = records[[each[0] for each in records].index(CHANGE_CIPHER_SPEC) + 1 :]
        for record in records:
            record_layer.count_written(keys, record)
        return keys


def _cipher_of(suite: str) -> Cipher:
    if "CHACHA20" in suite:
        return Cipher.CHACHA20_POLY1305
    return Cipher.AES_256_GCM if suite.endswith("SHA384") else Cipher.AES_128_GCM


def _keep_secret(connection: SSL.Connection, line: bytes) -> None:
    label, _, secret = line.split()
    if label.endswith(b"_TRAFFIC_SECRET_0"):
        connection.get_app_data()[label] = bytes.fromhex(secret.decode())


def _choose_protocol(_: SSL.Connection, offered: list[bytes]) -> bytes:
    for protocol in (b"http/1.1", b"http/1.0"):
        if protocol in offered:
            return protocol
    raise TlsError(Alert.ILLEGAL_PARAMETER, "the client does not offer http/1.1")


def _reason(error: SSL.Error) -> str:
    found = error.args[0] if error.args else None
    return (
        ", ".join(each[-1] for each in found) if isinstance(found, list) and found else type(error).__name__
    )
