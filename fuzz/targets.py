"""Each target raises if the input shows a fault, and has a few valid inputs to start from."""

import json
from contextlib import suppress

from keepwire import speedups as compiled
from keepwire.net import proxy_header
from keepwire.net.http import parse_head, parse_usual
from keepwire.net.tls import hello, record_layer
from keepwire.protocol import inbound, names, outbound, signing
from keepwire.speedups import twins
from tests.net.drivers import FrameRecorder, RequestRecorder, split
from tests.support.client import CLOSE, CONTINUATION, PING, frame
from tests.tls.peer import HANDSHAKE, Direction


def _read_alike(recorder, data):
    """However the bytes are split, the same comes of them. The first byte chooses the split."""
    step, wire = data[0] % 7 + 1 if data else 1, data[1:]
    assert recorder.read(split(wire, range(0, len(wire), step))) == recorder.read(split(wire, []))


def websocket(data):
    _read_alike(FrameRecorder, data)


def http(data):
    _read_alike(RequestRecorder, data)


def tls_records(data):
    """A fuzzer cannot forge a tag, so its records are sealed for it: each is a type, a length and content."""
    secret, wire, rest = bytes(32), b"", data[1:]
    client = Direction(secret)
    while len(rest) > 1:
        kind, content, rest = rest[0], rest[2 : 2 + rest[1]], rest[2 + rest[1] :]
        wire += content if kind == 255 else client.seal(content, kind & 31, padding=kind >> 5)
        if kind & 31 == HANDSHAKE and content[-2:] in (b"\1\0", b"\1\1"):
            client.update()

    def read(pieces):
        keys, heard, partial = (
            record_layer.keys_13(record_layer.Cipher.AES_128_GCM, secret, secret, 64),
            b"",
            b"",
        )
        try:
            for piece in pieces:
                more, partial = record_layer.open_records(keys, partial + piece)
                heard += more
        except record_layer.TlsError:
            return None
        return heard, partial, keys[:72] + keys[73:]  # All but the count of idle records.

    if whole := read([wire]):
        assert read(split(wire, range(0, len(wire), data[0] % 7 + 1 if data else 1))) == whole
    with suppress(record_layer.TlsError):
        keys = record_layer.keys_12(record_layer.Cipher(len(data) % 3 + 1), secret, b"", b"", 64)
        assert record_layer.open_records(keys, data)[0] == b""


def tls_hello(data):
    """Also the PROXY header, which may come before it."""
    with suppress(record_layer.TlsError):
        assert 63 <= hello.max_plaintext(hello.first_message(data) or data) <= 2**14
    with suppress(ValueError):
        if found := proxy_header.parse(data):
            assert found[1] <= len(data) and proxy_header.parse(data + b"more") == found


def messages(data):
    """Only `Invalid` may be raised, and whatever is accepted can be passed on as JSON."""
    with suppress(names.Invalid):
        event = inbound.decode(inbound.PUBLISH, data, "the body")
        json.loads(outbound.event(event.name, "a", event.data))
    text = data.decode(errors="replace")  # The frame layer lets only UTF-8 through.
    with suppress(names.Invalid):
        message = inbound.message(text.encode())
        json.loads(outbound.client_event(message.event, "a", inbound.data_as_text(message), None))
        names.check_channel(inbound.data_of(message, inbound.SUBSCRIBE).channel)
    with suppress(names.Invalid):
        json.loads(json.loads(outbound.member_added("a", *inbound.member(text)))["data"])
    with suppress(names.Invalid):
        assert isinstance(json.loads(inbound.user(text).data)["id"], str)


def signatures(data):
    """Nothing passes without the secret, and only `SignatureError` may be raised."""
    text = data.decode(errors="replace")
    with suppress(signing.SignatureError):
        signing.check_request("POST", "/apps/1/events", text, b"", "key", ["secret"], 1_700_000_000)
        raise AssertionError("an unsigned request passed")
    with suppress(signing.SignatureError):
        signing.check_auth(text, "key", ["secret"], ["1.1:private-a"])
        raise AssertionError("an unsigned subscription passed")


def speedups(data):
    """C and its twins agree, and a GET that takes the short way means the same to httptools."""
    for name, *arguments in (
        ("parse_publish", data, b""),
        ("parse_publish", data, b"/ws"),
        ("parse_get", data),
        ("parse_text_frame", data),
        ("text_frame", data),
    ):
        assert getattr(compiled, name)(*arguments) == getattr(twins, name)(*arguments), name
    if data.startswith(b"GET") and (request := parse_usual(data, "", None)):
        head, target, end = parse_head(data)
        assert (target, end) == (request.target, len(data))
        assert all(getattr(head, name) == getattr(request.head, name) for name in head.__slots__)


_FIELDS = b"auth_timestamp=1700000000&auth_version=1.0&body_md5=99914b932bd37a50b983c5e7c90ae93b"
_SIGNATURE, _REST = b"auth_signature=" + b"0a" * 32, b" HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}"
TARGETS = {
    "speedups": (
        speedups,
        [
            b"POST /apps/1/events?auth_key=k&%b&%b%b" % (_FIELDS, _SIGNATURE, _REST),
            b"POST /ws/apps/a-1/batch_events?auth_key=k_~.&%b&%b%b" % (_SIGNATURE, _FIELDS, _REST),
            b"GET /app/k?a=b HTTP/1.1\r\nHo:  a \r\nConnection: Upgrade\r\nUpgrade: websocket\r\nX:\r\n\r\n",
            b"GET / HTTP/1.1\r\nProxy-Connection: close\r\nconnection: keep\r\nContent-Lengt: 1\r\n\r\n",
            frame("hello"),
            frame("a" * 130),
        ],
    ),
    "websocket": (
        websocket,
        [
            b"\0" + frame("caf\u00e9") + frame(b"\x03\xe8bye", CLOSE),
            b"\1" + frame("a", fin=False) + frame(b"", PING) + frame("b" * 130, CONTINUATION),
        ],
    ),
    "http": (
        http,
        [
            b"\0POST /a?b HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}GET / HTTP/1.0\r\n\r\n",
            b"\1POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\n{}\r\n0\r\nT: 1\r\n\r\n",
            b"\2GET /app/k HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        ],
    ),
    "tls_records": (
        tls_records,
        [
            b"\0\x17\2hi\x16\5\x18\0\0\1\1\x77\1x\x15\2\1\0",
            b"\3\x16\2\x18\0\x16\3\0\1\0\x17\0\xff\5\x17\3\3\0\x20",
            b"\x17\3\3\0\x18" + bytes(24),
        ],
    ),
    "tls_hello": (
        tls_hello,
        [
            b"\x16\3\1\0\x3a\1\0\0\x36\3\3" + bytes(33) + b"\0\2\x13\1\1\0\0\x0b\0\1\0\1\1\0\x1c\0\2\1\0",
            b"PROXY TCP6 ::1 ::2 1 2\r\n",
            b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c" + bytes(12),
        ],
    ),
    "messages": (
        messages,
        [
            b'{"event":"pusher:subscribe","data":{"channel":"a","resume":{"epoch":"e","seq":1}}}',
            b'{"name":"e","channels":["a"],"data":"\\u00e9","event":"client-x"}',
            b'{"user_id":7,"id":7,"watchlist":["a",1],"user_info":' + b"[" * 63 + b'"]"' + b"]" * 63 + b"}",
        ],
    ),
    "signatures": (
        signatures,
        [b"auth_key=key&auth_timestamp=1700000000&auth_version=1.0&auth_signature=00&A=%2C+", b"key:00"],
    ),
}
