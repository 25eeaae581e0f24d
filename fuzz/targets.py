"""Each target raises if the input shows a fault, and has a few valid inputs to start from."""

import json
from contextlib import suppress

from keepwire.protocol import inbound, names, outbound, signing
from tests.net.drivers import FrameRecorder, RequestRecorder, split
from tests.support.client import CLOSE, CONTINUATION, PING, frame


def _read_alike(recorder, data):
    """However the bytes are split, the same comes of them. The first byte chooses the split."""
    step, wire = data[0] % 7 + 1 if data else 1, data[1:]
    assert recorder.read(split(wire, range(0, len(wire), step))) == recorder.read(split(wire, []))


def websocket(data):
    _read_alike(FrameRecorder, data)


def http(data):
    _read_alike(RequestRecorder, data)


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


TARGETS = {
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
