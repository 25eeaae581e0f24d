"""The compiled send loops and their Python twin, through the same cases."""

import gc
import os
import socket
import sys
import tracemalloc
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from keepwire import net
from keepwire.net import sending
from tests.support.sanitizers import run_sanitized


@pytest.fixture(params=["io_uring", "c", "python"])
def send(request):
    """A missing build fails. Where the kernel refuses io_uring, the refusal is what gets checked."""
    try:
        return sending.choose(request.param)[1]
    except OSError as error:
        assert request.param == "io_uring" and "[Errno" in str(error)
        name, send = sending.choose("auto")
        assert name == "c"
        return send


@pytest.fixture
def connection():
    with ExitStack() as stack:

        def connection():
            ours, peer = map(stack.enter_context, socket.socketpair())
            ours.setblocking(False)
            peer.setblocking(False)
            return SimpleNamespace(direct=ours.fileno(), peer=peer)

        yield connection


def received(connection):
    data = b""
    with suppress(BlockingIOError):
        while True:
            data += connection.peer.recv(1 << 20)
    return data


@pytest.mark.parametrize("count", [0, 1, 255, 256, 257, 400])
def test_everyone_gets_each_buffer_once(send, connection, count):
    connections = tuple(connection() for _ in range(count))
    assert send(connections, b"one") == send(connections, b"two") == []
    assert [received(each) for each in connections] == [b"onetwo"] * count


def test_a_short_write_says_exactly_how_much_was_taken(send, connection):
    slow, data = connection(), os.urandom(4_000_000)
    [(who, sent)] = send((slow,), data)
    assert who is slow and 0 < sent < len(data)
    assert send((slow,), b"more") == [(slow, 0)]
    assert received(slow) == data[:sent]
    assert received(slow) == b"", "nothing may be sent after the call has returned"


def test_those_that_take_nothing_are_returned_in_order_and_the_rest_are_served(send, connection):
    connections = [connection() for _ in range(300)]
    connections[0].direct = -1
    connections[255].peer.close()
    connections[256].direct = 2**31 - 1
    assert send(tuple(connections), b"data") == [(connections[at], 0) for at in (0, 255, 256)]
    assert {received(each) for each in connections[1:255] + connections[257:]} == {b"data"}


def test_a_whole_batch_may_have_no_descriptor(send):
    connections = tuple(SimpleNamespace(direct=-1) for _ in range(600))
    assert send(connections, b"data") == [(each, 0) for each in connections]


@pytest.mark.parametrize(
    ("broken", "error"), [(SimpleNamespace(), AttributeError), (SimpleNamespace(direct="3"), TypeError)]
)
def test_an_object_that_is_no_connection_raises_and_leaks_nothing(send, broken, error):
    short, data = SimpleNamespace(direct=-(10**6)), bytes(bytearray(b"data"))
    watched = (short, short.direct, broken, data)
    before = list(map(sys.getrefcount, watched))
    for _ in range(20):
        with pytest.raises(error):
            send((short,) * 300 + (broken,), data)
    gc.collect()
    assert list(map(sys.getrefcount, watched)) == before


def test_references_and_memory_are_given_back(send, connection):
    served, short, data = connection(), SimpleNamespace(direct=-(10**6)), bytes(bytearray(b"data"))
    connections = (served, short)
    watched = (served, short, short.direct, connections, data)
    before = list(map(sys.getrefcount, watched))
    tracemalloc.start()
    try:
        for _ in range(2000):
            send(connections, data)
            served.peer.recv(4)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert list(map(sys.getrefcount, watched)) == before
    assert kept < 20_000


def test_without_the_extension_python_serves_unless_c_was_asked_for(monkeypatch):
    monkeypatch.delattr(net, "_send", raising=False)
    monkeypatch.setitem(sys.modules, "keepwire.net._send", None)
    assert sending.choose() == ("python", sending.by_python)
    with pytest.raises(OSError, match='send_path = "c"'):
        sending.choose("c")


@pytest.mark.slow
def test_the_cases_above_pass_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    arguments = [__file__, "-qs", "--noconftest", "-m", "not slow", "-k", "not python"]
    run_sanitized("keepwire.net._send", tmp_path, f"import pytest; sys.exit(pytest.main({arguments!r}))")


def test_each_connection_can_be_given_its_own_data(send, connection):
    connections = (*(connection() for _ in range(300)), SimpleNamespace(direct=-1))
    assert send(connections, tuple(b"%d" % n for n in range(301))) == [(connections[-1], 0)]
    assert [received(each) for each in connections[:-1]] == [b"%d" % n for n in range(300)]
