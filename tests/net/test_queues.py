"""The outbox and the timer wheel, each against a plain model."""

from hypothesis import given
from hypothesis import strategies as st

from keepwire.net.outbox import Latest, Outbox
from keepwire.net.wheel import Wheel

pushes = st.tuples(st.sampled_from(["plain", "gold", "oil"]), st.integers(0, 20))
writes = st.tuples(st.just("write"), st.integers(1, 40))


@given(st.lists(pushes | writes, min_size=20))
def test_an_outbox_sends_whole_frames_in_order_and_replaces_only_stale_ones(steps):
    outbox, pushed, wire = Outbox(0.0), [], b""
    for number, (kind, size) in enumerate([*steps, ("write", 10**6)]):
        if kind == "write":
            taken = outbox.next_write()[:size]
            outbox.advance(len(taken))
            wire += taken
        else:
            frame = f"{kind} {number} {'x' * size}\n".encode()
            if kind != "plain":
                frame = Latest.of(frame, kind)
                outbox.supersede(frame)
            outbox.push(frame)
            pushed.append(frame)
        assert len(outbox) == len(outbox.next_write())

    sent = wire.splitlines(keepends=True)
    newest = {frame.split()[0]: frame for frame in pushed}.values()
    assert sent == [frame for frame in pushed if frame in sent]
    assert {*newest, *(frame for frame in pushed if frame.startswith(b"plain"))} <= set(sent)
    assert not outbox and not outbox.latest


class Timed:
    def __init__(self, fd):
        self.fd, self.due = fd, 0


@given(st.lists(st.tuples(st.integers(0, 4), st.none() | st.floats(-1, 5), st.floats(0, 2)), min_size=10))
def test_a_timer_fires_once_never_early_and_at_most_a_slot_late(steps):
    now, timers, deadlines = 100.0, list(map(Timed, range(5))), {}
    wheel = Wheel(now, dict(enumerate(timers)))
    for index, delay, pause in steps:
        if delay is None:
            wheel.cancel(timers[index])
            deadlines.pop(timers[index], None)
        else:
            wheel.set(timers[index], now + delay)
            deadlines[timers[index]] = now + max(delay, 0)
        now += pause
        while fired := wheel.pop_due(now):
            assert deadlines.pop(fired) <= now
        assert all(deadline > now - 0.101 for deadline in deadlines.values())
        assert len(wheel) == len(deadlines)
