import asyncio
import contextlib
import os
import random
import resource
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from keepwire.system.giver import Giver
from keepwire.system.handover import Taker, claim, open_ends
from keepwire.system.packets import PACKET_BYTES, Kind, close_all
from keepwire.upgrade import UpgradeError
from tests.support.waiting import PATIENCE
from tests.upgrade_library.harness import HERE, descriptors


@pytest.fixture
def sides():
    old, new = open_ends()
    with contextlib.closing(Giver(old)) as giver, contextlib.closing(Taker(new, PATIENCE)) as taker:
        yield giver, taker


@pytest.fixture
def in_thread():
    with ThreadPoolExecutor(2) as pool:
        yield pool.submit


def take_all(taker):
    taker.greet([1], {})
    received = []
    for state, fds, final in taker.batches():
        assert not any(map(os.get_inheritable, fds))
        received.append((state, [os.fstat(fd).st_ino for fd in fds], final))
        close_all(fds)
    taker.commit()
    return received


async def test_the_highest_common_format_is_agreed(sides, in_thread):
    giver, taker = sides
    agreed = in_thread(taker.greet, [2, 3, 4], {"version": "é" * 100_000})
    assert await giver.greet([1, 2, 3]) == (3, {"version": "é" * 100_000})
    assert agreed.result() == 3


async def test_without_a_common_format_both_sides_hear_both_lists(sides, in_thread):
    giver, taker = sides
    agreed = in_thread(taker.greet, [3], {})
    with pytest.raises(UpgradeError, match=r"writes \[1, 2\].*reads \[3\]"):
        await giver.greet([1, 2])
    assert "writes [1, 2]" in str(agreed.exception())


@pytest.mark.parametrize(
    ("size", "count"), [(0, 0), (0, 1), (PACKET_BYTES, 250), (PACKET_BYTES + 1, 251), (5_000_000, 400)]
)
async def test_state_and_descriptors_arrive_whole_and_in_order(sides, in_thread, size, count):
    giver, taker = sides
    before = descriptors()
    state = random.Random(size).randbytes(size)
    fds = [socket.socket().detach() for _ in range(count)]
    inodes = [os.fstat(fd).st_ino for fd in fds]
    received = in_thread(take_all, taker)
    await giver.greet([1])
    await giver.copy(state, fds)
    giver.finish(state[::-1], fds[::-1], PATIENCE)
    assert received.result() == [(state, inodes, False), (state[::-1], inodes[::-1], True)]
    assert not giver.abort()
    close_all(fds)
    assert descriptors() <= before


async def test_a_copy_returns_only_when_the_batch_has_been_applied(sides):
    giver, taker = sides
    copy = asyncio.create_task(giver.copy(b"x" * 3_000_000))
    batches = taker.batches()
    await asyncio.to_thread(next, batches)
    assert not (await asyncio.wait([copy], timeout=0.05))[0]
    following = asyncio.create_task(asyncio.to_thread(next, batches))
    await copy
    giver.close()
    with pytest.raises(UpgradeError, match="the old process went away"):
        await following


@pytest.mark.parametrize("size", [1, 5_000_000])
def test_the_new_process_s_reason_survives_its_exit(sides, size):
    giver, taker = sides
    taker.fail("apps[0].key: missing")
    taker.close()
    with pytest.raises(UpgradeError, match=r"apps\[0\].key: missing"):
        giver.finish(b"x" * size)
    assert giver.abort()


async def test_the_reason_survives_an_exit_that_leaves_a_batch_unread(sides):
    giver, taker = sides
    copy = asyncio.create_task(giver.copy(b"unread"))
    await asyncio.sleep(0)
    taker.fail("no room")
    taker.close()
    with pytest.raises(UpgradeError, match="no room"):
        await copy


def test_a_silent_new_process_loses_the_token_for_good(sides):
    giver, taker = sides
    with pytest.raises(UpgradeError, match=r"did not answer within 0\.05 s"):
        giver.finish(b"state", timeout=0.05)
    assert next(taker.batches()).state == b"state"
    with pytest.raises(UpgradeError, match="aborted"):
        taker.commit()
    assert giver.abort()


def test_an_abort_by_a_third_party_leaves_the_old_process_in_charge(sides):
    giver, taker = sides
    assert claim(giver._token)
    with pytest.raises(UpgradeError, match="aborted"):
        taker.commit()
    taker.close()
    with pytest.raises(UpgradeError, match="went away"):
        giver.finish(b"state")


def test_an_interrupted_freeze_still_settles_the_owner(sides, monkeypatch):
    giver, taker = sides

    def interrupt(timeout):
        raise KeyboardInterrupt

    monkeypatch.setattr(giver._socket, "exchange", interrupt)
    with pytest.raises(KeyboardInterrupt):
        giver.finish(b"")
    with pytest.raises(UpgradeError, match="aborted"):
        taker.commit()


def test_the_new_process_gives_up_on_a_silent_old_one():
    old, new = open_ends()
    with contextlib.closing(Taker(new, 0.05)) as taker, pytest.raises(UpgradeError, match="did not answer"):
        taker.greet([1], {})
    close_all(old)


async def test_another_protocol_is_refused_by_name():
    old, new = open_ends()
    os.write(new.link, b"GET / HTTP/1.1\r\n")
    with contextlib.closing(Giver(old)) as giver, pytest.raises(UpgradeError, match="does not speak"):
        await giver.greet([1])
    close_all(new)


@pytest.mark.parametrize("has_memfd", [True, False])
def test_a_race_for_the_token_has_exactly_one_winner(in_thread, monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    start = threading.Barrier(2)

    def commit(taker):
        start.wait()
        with contextlib.suppress(UpgradeError):
            taker.commit()
            return True
        return False

    def abort(giver):
        start.wait()
        return giver.abort()

    winners = set()
    for round in range(300):
        old, new = open_ends()
        with contextlib.closing(Giver(old)) as giver, contextlib.closing(Taker(new, 1)) as taker:
            racers = [(commit, taker), (abort, giver)][:: 1 if round % 2 else -1]
            won = {act: future.result() for act, future in [(act, in_thread(act, on)) for act, on in racers]}
            assert won[commit] != won[abort]
            assert claim(old.token) == won[abort]
            winners.add(won[commit])
    assert winners == {True, False}


def test_a_receiver_out_of_descriptors_says_so_and_leaks_none(sides):
    giver, taker = sides
    giver._socket.queue(Kind.FINAL, b"", [giver._token] * 250)
    giver._socket.flush()
    before, limits = descriptors(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 50, limits[1]))
    try:
        with pytest.raises(UpgradeError, match=r"only \d+ of 250 descriptors.*ulimit -n"):
            next(taker.batches())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    taker.close()
    assert descriptors() <= before - 2


def test_a_user_with_too_many_descriptors_in_flight_waits_and_may_close_them_meanwhile():
    result = subprocess.run(
        [sys.executable, HERE / "servers" / "crowded.py"], capture_output=True, text=True, timeout=PATIENCE
    )
    assert (result.stderr, result.stdout.split()) == ("", ["crowded", "20", "crowded", "20", "committed"])
