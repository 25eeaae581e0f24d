import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode

from keepwire.net import frames
from tests.net.drivers import FrameRecorder, split
from tests.support.client import BINARY, CLOSE, CONTINUATION, PING, PONG, TEXT, frame

masks = st.binary(min_size=4, max_size=4)


@st.composite
def conversations(draw):
    """A valid stream, with fragments cut anywhere and pings between them, and what it means."""
    wire, meaning = b"", []
    for _ in range(draw(st.integers(1, 3))):
        is_text = draw(st.booleans())
        payload = draw(st.text(max_size=12)).encode() if is_text else draw(st.binary(max_size=12))
        payload += b"x" * draw(st.sampled_from([0, 0, 120]))
        fragments = split(payload, draw(st.lists(st.integers(0, 12), max_size=3))) or [b""]
        for at, fragment in enumerate(fragments):
            if draw(st.booleans()):
                wire += frame(b"hi", PING, mask=draw(masks))
                meaning.append(("sent", b"\x8a\x02hi"))
            opcode = CONTINUATION if at else TEXT if is_text else BINARY
            wire += frame(fragment, opcode, fin=at == len(fragments) - 1, mask=draw(masks))
        meaning.append(("text" if is_text else "binary", payload))
    return wire, meaning


@settings(max_examples=60)
@given(conversations())
def test_a_stream_means_the_same_split_at_any_byte(conversation):
    wire, meaning = conversation
    assert FrameRecorder.read(split(wire, range(len(wire)))) == meaning
    for cut in range(len(wire)):
        assert FrameRecorder.read(split(wire, [cut])) == meaning


@settings(max_examples=200)
@given(conversations(), st.data())
def test_a_damaged_stream_fails_alike_however_it_is_split(conversation, data):
    wire = bytearray(conversation[0])
    wire[data.draw(st.integers(0, len(wire) - 1))] = data.draw(st.integers(0, 255))
    assert FrameRecorder.read(split(bytes(wire), range(len(wire)))) == FrameRecorder.read([bytes(wire)])


@pytest.mark.parametrize("size", [0, 1, 125, 126, 127, 65_535, 65_536])
def test_each_length_class_agrees_with_the_websockets_library(size):
    payload = (bytes(range(256)) * 257)[:size]
    theirs = Frame(Opcode.BINARY, payload)
    assert frames.encode(payload, BINARY) == theirs.serialize(mask=False)
    for cut in range(16):
        assert FrameRecorder.read(split(theirs.serialize(mask=True), [cut])) == [("binary", payload)]


def closing(code, reason=b""):
    return frame(code.to_bytes(2) + reason, CLOSE)


@pytest.mark.parametrize(
    ("wire", "code"),
    [
        (frame(b"", CLOSE), 1000),
        *((closing(code), code) for code in (1000, 1001, 1011, 3000, 4999)),
        *((closing(code), 1002) for code in (0, 999, 1004, 1005, 1006, 1015, 2999, 5000)),
        (frame(b"x", CLOSE), 1002),
        (closing(1000, b"\xff"), 1007),
        (frame(b"x" * 126, PING), 1002),
        (frame(b"", PONG, fin=False), 1002),
        (frame("a", fin=False) + frame("b"), 1002),
        (frame(b"\xed\xa0", fin=False) + frame(b"\x80", CONTINUATION), 1007),
        *((frame(b"", opcode), 1002) for opcode in (0, 3, 7, 11, 15)),
        *((frame(b"", rsv=rsv), 1002) for rsv in (1, 2, 4)),
    ],
    ids=lambda value: value[:8].hex() if isinstance(value, bytes) else None,
)
def test_nothing_is_read_after_a_close_or_a_violation(wire, code):
    assert FrameRecorder.read([frame("before") + wire + frame("after")]) == [
        ("text", b"before"),
        ("close", code),
    ]


def test_a_long_close_reason_is_cut_between_characters():
    wire = io.BytesIO(frames.encode_close(4100, "\u00e9" * 100))
    _, size = wire.read(2)
    assert (size, int.from_bytes(wire.read(2)), wire.read().decode()) == (124, 4100, "\u00e9" * 61)
