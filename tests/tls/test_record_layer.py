import random
import socket
from itertools import product
from types import SimpleNamespace

import pytest

from keepwire.net import sending
from keepwire.net.tls import compiled
from keepwire.net.tls import record_layer as layer
from keepwire.net.tls.record_layer import Alert, Cipher, TlsError
from tests.tls.peer import ALERT, DATA, HANDSHAKE, Direction, split_records

# From RFC 8448, section 3.
SERVER = bytes.fromhex("a11af9f05531f856ad47116b45a950328204b4f44bfb6b3a4b4f1f3fcb631643")
CLIENT = bytes.fromhex("9e40646ce79a7f9dc05af8889bce6552875afa0b06df0087f792ebb7c17504a5")
SERVER_DATA = bytes.fromhex(
    "17030300432e937e11ef4ac740e538ad36005fc4a46932fc3225d05f82aa1b36e30efaf97d90e6dffc602dcb501a59a8fcc49c4b"
    "f2e5f0a21c0047c2abf332540dd032e167c2955d"
)
CLIENT_DATA = bytes.fromhex(
    "1703030043a23f7054b62c94d0affafe8228ba55cbefacea42f914aa66bcab3f2b9819a8a5b46b395bd54a9a20441e2b62974e1f"
    "5a6292a2977014bd1e3deae63aeebb21694915e4"
)
SERVER_ALERT = bytes.fromhex("1703030013b58fd67166ebf599d24720cfbe7efa7a8864a9")
CLIENT_ALERT = bytes.fromhex("1703030013c9872760655666b74d7ff1153efd6db6d0b0e3")
SUITES = pytest.mark.parametrize(("cipher", "is_12"), list(product(Cipher, (False, True))))


def server_keys():
    return layer.keys_13(Cipher.AES_128_GCM, SERVER, CLIENT, 2**14)


def looped(cipher, is_12, most=2**14):
    return compiled.looped_keys(cipher, is_12, most)


def refusal(keys, wire):
    """Compiled opening must take none of it, or else what Python takes."""
    compiled.enable("auto")
    for record in split_records(wire):
        ours, twin = keys.copy(), keys.copy()
        if data := compiled.open_one(twin, record):
            assert layer.open_records(ours, record) == (data, b"")
        assert ours == twin
    with pytest.raises(TlsError) as caught:
        layer.open_records(keys, wire)
    return caught.value.alert


def test_the_records_of_rfc_8448():
    keys = server_keys()
    layer.count_written(keys, Direction(SERVER).seal(b"the ticket", HANDSHAKE))
    assert layer.seal(keys, bytes(range(50))) == SERVER_DATA
    assert layer.seal_alert(keys, Alert.CLOSE_NOTIFY) == SERVER_ALERT
    assert layer.open_records(keys, CLIENT_DATA + CLIENT_ALERT + b"ignored") == (bytes(range(50)), b"")
    assert layer.peer_has_closed(keys)


def test_a_record_that_openssl_numbered_otherwise_ends_the_handshake():
    with pytest.raises(TlsError):
        layer.count_written(server_keys(), SERVER_DATA)  # Its number is 1.


@SUITES
@pytest.mark.parametrize("path", ["auto", "c", "python"])
def test_every_send_loop_seals_the_same_bytes_and_returns_what_it_owes(cipher, is_12, path):
    assert compiled.enable(path) == path
    send, chance = sending.choose(path)[1], random.Random(1)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        for most, size in product((63, 512, 2**14), (1, 62, 63, 64, 2**14, 2**14 + 1, 70_000)):
            keys, data = looped(cipher, is_12, most), chance.randbytes(size)
            keys[:8] = chance.choice([0, 255, 65_535]).to_bytes(8)
            writer = SimpleNamespace(direct=ours.fileno() | sending.SEALS, keys=keys.copy())
            writer.seal_unless_due = lambda data, writer=writer: layer.seal(writer.keys, data)
            owed = b"".join(rest for _, rest in send((writer,), data))
            assert theirs.recv(200_000) + owed == layer.seal(keys, data) and writer.keys == keys
            assert bool(owed) or size < 70_000


@pytest.mark.parametrize("path", ["auto", "c"])
def test_the_compiled_loop_leaves_a_due_key_and_a_closed_socket_alone_and_a_failed_one_owes(path):
    compiled.enable(path)
    send, (ours, theirs) = sending.choose(path)[1], socket.socketpair()
    due, closed, failed = (
        SimpleNamespace(direct=ours.fileno() | sending.SEALS, keys=server_keys()) for _ in "abc"
    )
    due.keys[8:16], closed.direct = bytes(8), -1
    theirs.close()
    with ours:
        owed = layer.seal(server_keys(), b"data")
        assert send((due, closed, failed), b"data") == [(due, 0), (closed, 0), (failed, owed)]
    assert [each.keys[7] for each in (due, closed, failed)] == [0, 0, 1]


@SUITES
def test_c_opens_one_whole_record_of_data_as_python_does_and_leaves_the_rest_to_it(cipher, is_12):
    compiled.enable("auto")
    sealing, ours, twin = (looped(cipher, is_12) for _ in range(3))
    for size in (1, 15, 16, 17, 2**14):
        record = layer.seal(sealing, data := random.Random(size).randbytes(size - 1) + b"\0")
        assert [compiled.open_one(twin, each) for each in (b"", record[:-1], record + b"x")] == [b""] * 3
        assert compiled.open_one(twin, record) == layer.open_records(ours, record)[0] == data and ours == twin
    alert = layer.seal_alert(sealing, Alert.CLOSE_NOTIFY)
    assert compiled.open_one(twin, alert) == layer.open_records(twin, alert)[0] == b""
    assert compiled.open_one(twin, layer.seal(sealing, b"too late")) == b""


@SUITES
def test_records_open_however_they_are_cut(cipher, is_12):
    for cut in range(120):
        keys = looped(cipher, is_12, 40)
        wire = layer.seal(keys, b"x" * 60)
        first, rest = layer.open_records(keys, wire[:cut])
        assert layer.open_records(keys, rest + wire[cut:]) == (b"x" * (60 - len(first)), b"")


@SUITES
@pytest.mark.slow
def test_no_altered_replayed_or_skipped_record_opens(cipher, is_12):
    keys = looped(cipher, is_12)
    first, second = layer.seal(keys, b"first"), layer.seal(keys, b"second")
    for at, bit in product(range(len(first)), range(8)):
        altered = bytearray(first)
        altered[at] ^= 1 << bit
        refusal(looped(cipher, is_12), bytes(altered) + bytes(20_000))
    for wire in (first + first, second, *(first[:3] + size.to_bytes(2) + first[5:] for size in range(9))):
        assert refusal(looped(cipher, is_12), wire) == Alert.BAD_RECORD_MAC


@SUITES
def test_a_record_that_is_too_long_is_refused_by_its_header_or_its_content(cipher, is_12):
    header = b"\x17\3\3" + (2**14 + (2049 if is_12 else 257)).to_bytes(2)
    assert refusal(looped(cipher, is_12), header) == Alert.RECORD_OVERFLOW
    keys = looped(cipher, is_12, 2**14 + 1)
    assert refusal(keys, layer.seal(keys, bytes(2**14 + 1))) == Alert.RECORD_OVERFLOW


@pytest.mark.parametrize(
    ("records", "alert"),
    [
        ([(b"", 0)], Alert.UNEXPECTED_MESSAGE),  # All padding.
        ([(b"x", 99)], Alert.UNEXPECTED_MESSAGE),
        ([(b"\1", 20)], Alert.UNEXPECTED_MESSAGE),
        ([(b"", HANDSHAKE)], Alert.UNEXPECTED_MESSAGE),
        ([(b"", ALERT)], Alert.UNEXPECTED_MESSAGE),
        ([(b"\1", ALERT)], Alert.DECODE_ERROR),
        ([(b"\1\x28", ALERT)], None),  # In 1.3 an error is fatal whatever its level.
        ([(b"\4\0\0\0", HANDSHAKE)], Alert.UNEXPECTED_MESSAGE),
        ([(b"\x18\0\0\2\0\0", HANDSHAKE)], Alert.DECODE_ERROR),
        ([(b"\x18\0\0\1\2", HANDSHAKE)], Alert.ILLEGAL_PARAMETER),
        ([(b"\x18\0\0\1\0\x18", HANDSHAKE)], Alert.UNEXPECTED_MESSAGE),
        ([(b"\x18\0", HANDSHAKE), (b"data", DATA)], Alert.UNEXPECTED_MESSAGE),
        ([(b"", DATA)] * 33, Alert.UNEXPECTED_MESSAGE),
        ([(b"\1\x5a", ALERT)] * 33, Alert.UNEXPECTED_MESSAGE),
    ],
)
def test_what_tls_13_forbids(records, alert):
    client = Direction(CLIENT)
    assert refusal(server_keys(), b"".join(client.seal(*each) for each in records)) == alert


@pytest.mark.parametrize("wire", [b"\x14\3\3\0\1\1", b"\x15\3\3\0\2\1\0"])
def test_an_unprotected_record_is_refused(wire):
    assert refusal(server_keys(), wire) == Alert.UNEXPECTED_MESSAGE
    assert refusal(looped(Cipher.AES_128_GCM, True), wire) is not None


def test_tls_12_refuses_renegotiation_and_bears_a_few_warnings():
    keys = looped(Cipher.AES_128_GCM, True)
    wire = layer.seal(keys, b"\1\x64", ALERT) + layer.seal(keys, b"data")
    assert layer.open_records(keys, wire) == (b"data", b"")
    assert refusal(keys, layer.seal(keys, b"\1\0\0\0", HANDSHAKE)) == Alert.UNEXPECTED_MESSAGE


@pytest.mark.parametrize("cut", range(1, 6))
def test_a_key_update_may_be_split_and_any_number_of_requests_get_one_answer(cut):
    keys, client, server = server_keys(), Direction(CLIENT), Direction(SERVER)
    parts = filter(None, (b"\x18\0\0\1\1"[:cut], b"\x18\0\0\1\1"[cut:]))
    wire = b"".join(client.seal(part, HANDSHAKE, padding=7) for part in parts)
    client.update()
    wire += client.key_update(True) + client.seal(b"after", padding=100)
    assert layer.open_records(keys, wire) == (b"after", b"") and layer.is_due(keys, 1)
    assert server.open(layer.update_key(keys)) == (HANDSHAKE, b"\x18\0\0\1\0")
    server.update()
    assert not layer.is_due(keys, 1)
    assert [server.open(each) for each in split_records(layer.seal(keys, b"new"))] == [(DATA, b"new")]


def test_a_flood_of_key_updates_is_refused_even_with_data_among_them():
    client = Direction(CLIENT)
    wire = b"".join(client.key_update(False) + client.seal(b"x") for _ in range(33))
    assert refusal(server_keys(), wire) == Alert.UNEXPECTED_MESSAGE
