import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepwire.net.http import MAX_HEAD
from tests.net.drivers import BODY_LIMIT, RequestRecorder, split

bodies = st.lists(
    st.sampled_from([b"a", b"\r\n", b"\r\n\r\n", b"0\r\n", b"GET / HTTP/1.1", b"\xff"]), max_size=6
)
CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


@st.composite
def pipelines(draw):
    """Valid requests in a row, and the (method, target, headers, body) of each."""
    wire, meaning = b"", []
    for _ in range(draw(st.integers(1, 3))):
        method, parts = draw(st.sampled_from(["GET", "POST"])), draw(bodies)
        target, body = "/" + draw(st.text("ab/?=&%", max_size=8)), b"".join(parts)
        headers = draw(
            st.dictionaries(st.sampled_from([b"Host", b"X-A"]), st.sampled_from([b"", b"v", b"a: b"]))
        )
        if draw(st.booleans()):
            headers[b"Transfer-Encoding"] = b"chunked"
            extension, trailer = (
                draw(st.sampled_from([b"", b";a=b"])),
                draw(st.sampled_from([b"", b"T: 1\r\n"])),
            )
            framed = b"".join(b"%X%s\r\n%s\r\n" % (len(part), extension, part) for part in parts)
            framed += b"0\r\n%s\r\n" % trailer
        else:
            headers[b"Content-Length"], framed = b"%d" % len(body), body
        lines = b"".join(b"%s: %s\r\n" % header for header in headers.items())
        wire += f"{method} {target} HTTP/1.1\r\n".encode() + lines + b"\r\n" + framed
        wire += draw(st.sampled_from([b"", b"\r\n"]))
        meaning.append((method, target, {name.lower(): value for name, value in headers.items()}, body))
    return wire, meaning


@settings(max_examples=60)
@given(pipelines())
def test_requests_mean_the_same_split_at_any_byte(pipeline):
    wire, meaning = pipeline
    assert RequestRecorder.read(split(wire, range(len(wire)))) == meaning
    for cut in range(len(wire)):
        assert RequestRecorder.read(split(wire, [cut])) == meaning


@settings(max_examples=300)
@given(pipelines(), st.data())
def test_damaged_requests_fail_alike_however_they_are_split(pipeline, data):
    wire = bytearray(pipeline[0])
    wire[data.draw(st.integers(0, len(wire) - 1))] = data.draw(st.sampled_from(b"\r\n :09\x00\xff"))
    assert RequestRecorder.read(split(bytes(wire), range(len(wire)))) == RequestRecorder.read([bytes(wire)])


@pytest.mark.parametrize(
    ("wire", "status"),
    [
        (b"POST / HTTP/1.1\r\nContent-Length: +1\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: 1_0\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length:\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length : 1\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: " + b"9" * 5000 + b"\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: " + b"0" * 5000 + b"\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (BODY_LIMIT + 1), 413),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\nHost: x\n\n", 400),
        (b"GET / HTTP/1.1\r\nX: " + b"x" * MAX_HEAD + b"\r\n\r\n", 431),
        (CHUNKED + b"-1\r\n", 400),
        (CHUNKED + b"0x1\r\n", 400),
        (CHUNKED + b"1\r\nab\r\n", 400),
        (CHUNKED + b"1" * 300, 400),
        (CHUNKED + b"%x\r\n" % (BODY_LIMIT + 1), 413),
        (CHUNKED + b"1\r\nx\r\n" * 20_000, 413),
        (CHUNKED + b"0\r\nT: " + b"x" * MAX_HEAD, 431),
    ],
    ids=lambda value: ascii(value[16:60]) if isinstance(value, bytes) else None,
)
def test_a_request_whose_end_is_unclear_or_too_far_is_refused(wire, status):
    assert RequestRecorder.read([wire]) == [status]
