import asyncio
import json
from contextlib import asynccontextmanager

import msgspec
import pytest

from keepwire.net.frames import encode
from keepwire.tools.bench.display import columns_of
from keepwire.tools.bench.load import Load
from keepwire.tools.bench.results import Figures, Step
from keepwire.tools.bench.subscriber import Subscriber
from keepwire.tools.bench.tally import Tally
from keepwire.tools.bench.target import Target
from tests.bench import faulty
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow


@asynccontextmanager
async def load_on(server, channels=1, fanout=1):
    with server.running() as port:
        async with Load(Target("127.0.0.1", port, "1", "key", "secret"), timeout=PATIENCE) as load:
            await load.grow(channels, fanout)
            yield load


async def publish_in_turn(load, events):
    channel = load.channels[0]
    for _ in range(events):
        load.publish(channel)
        await eventually(lambda: not channel.unanswered)


async def test_a_sound_server_shows_no_failure():
    async with load_on(faulty.Faulty(), channels=3, fanout=2) as load:
        await load.run(seconds=0.25, interval=0.0625)
        tally = load.take()
    assert (tally.connected, tally.published, tally.expected, tally.received) == (6, 12, 24, 24)
    assert not tally.failures


async def test_events_lost_in_the_middle_and_at_the_end_are_counted():
    async with load_on(faulty.Loses(), fanout=2) as load:
        await publish_in_turn(load, 4)
        await eventually(lambda: load.tally.received == 4)
        load.timeout = 0
        await load.settle()
        await load.settle()
        assert load.take().failures == {("delivery", "lost"): 4}


@pytest.mark.parametrize(("server", "fault"), [(faulty.Repeats, "repeated"), (faulty.Reorders, "reordered")])
async def test_a_repeat_or_a_swap_is_counted_once_under_its_own_name(server, fault):
    async with load_on(server()) as load:
        await publish_in_turn(load, 4)
        await load.settle()
        tally = load.take()
    assert (tally.failures, tally.received) == ({("delivery", fault): 1}, 4)


async def test_publishes_in_flight_together_may_arrive_in_either_order():
    async with load_on(faulty.Reorders()) as load:
        load.publish(load.channels[0])
        load.publish(load.channels[0])
        await load.settle()
        tally = load.take()
    assert (tally.failures, tally.received) == ({}, 2)


async def test_an_event_on_the_wrong_channel_is_noticed():
    async with load_on(faulty.Misroutes(), channels=2) as load:
        await publish_in_turn(load, 1)
        await eventually(lambda: load.tally.failures == {("delivery", "misrouted"): 1})


async def test_a_refused_publish_is_counted_with_its_answer_and_is_not_a_loss():
    async with load_on(faulty.RefusesPublishes()) as load:
        await publish_in_turn(load, 4)
        await load.settle()
        tally = load.take()
    assert (tally.failures, tally.received) == ({("publish", "HTTP 429"): 2}, 2)
    assert "slow down" in tally.samples["publish", "HTTP 429"]


async def test_a_stall_delays_every_event_that_was_due_during_it():
    async with load_on(faulty.Stalls(0.5)) as load:
        await load.run(seconds=0.25, interval=2**-10)  # More than the pool has connections for.
        tally = load.take()
    assert (tally.received, tally.failures) == (256, {})
    assert tally.latency.ms(1) > 240


async def test_a_publish_without_an_answer_times_out():
    with faulty.Stalls(3600).running() as port:
        async with Load(Target("127.0.0.1", port, "1", "key", "secret"), timeout=0.1) as load:
            load.publish(load.add_channel())
            await load.settle()
            assert load.take().failures == {("publish", "timeout"): 1}


async def test_a_dropped_connection_is_counted_by_its_close_code():
    async with load_on(faulty.Drops()) as load:
        await publish_in_turn(load, 1)
        await load.settle()
        assert (load.active, load.take().samples) == (0, {("dropped", "code 4200"): "restarting"})


async def test_a_quiet_subscriber_pings_as_often_as_the_server_asks():
    server = faulty.Faulty()
    server.activity_timeout = 0.1
    async with load_on(server) as load:
        await eventually(lambda: server.pings >= 2)
        await publish_in_turn(load, 1)
        await load.settle()
        before = server.pings
        await eventually(lambda: server.pings > before + 1)
        assert not load.take().failures


async def test_a_schedule_that_the_tester_cannot_keep_ends_and_blames_the_tester():
    async with load_on(faulty.Faulty()) as load:
        load.timeout = 0
        await asyncio.wait_for(load.schedule(seconds=0.01, interval=1e-12), PATIENCE)
        tally = load.take()
    assert tally.failed("publish", "not sent") == 10**10 - load.channels[0].sent
    assert "not the server" in judge(tally).likely_cause


async def test_publishes_that_wait_for_the_testers_own_connections_are_warned_of():
    async with load_on(faulty.Stalls(3600)) as load:
        for _ in range(65):
            load.publish(load.channels[0])
        await eventually(lambda: load.tally.queued_seconds)
    assert "free connection 50% of the time" in judge(Tally(seconds=10, queued_seconds=5)).warning


async def test_any_words_in_a_servers_error_can_be_kept_in_a_file():
    class Garbles(faulty.Faulty):
        async def admit(self, socket):
            await socket.send_json(
                {"event": "pusher:error", "data": {"code": "9" * 999, "message": "\ud83d!"}}
            )

    async with load_on(Garbles()) as load:
        (failure,) = json.loads(msgspec.json.encode(judge(load.take())))["failures"]
    assert (len(failure["cause"]), failure["sample"]) == (60, "?!")


class Wire(asyncio.Transport):
    def write(self, data):
        pass

    def is_closing(self):
        return False

    def abort(self):
        pass


@pytest.mark.parametrize("piece", [1, 7, 100_000])
async def test_frames_count_however_they_are_cut_or_fragmented(piece):
    async with Load(Target("127.0.0.1", 1, "1", "key", "secret")) as load:
        channel = load.add_channel()
        subscriber = Subscriber(load, channel, 0, {})
        subscriber.connection_made(Wire())
        small, medium, large = (
            json.dumps(
                {"event": "bench", "data": json.loads(channel.next_event(1, size)[1])["data"]}
            ).encode()
            for size in (32, 200, 66_000)
        )
        fragments = b"\x01" + encode(small[:30])[1:] + encode(b"", 9) + encode(small[30:], 0)
        wire = b"HTTP/1.1 101 OK\r\n\r\n" + fragments + encode(medium) + encode(large)
        for at in range(0, len(wire), piece):
            subscriber.data_received(wire[at : at + piece])
        tally = load.take()
    assert (tally.received, tally.failures) == (3, {})


def judge(tally, target=100):
    return Step.judge(target, Figures.of(1, target, target, tally, tally), tally, 5)


def test_many_good_deliveries_do_not_hide_refused_connections():
    tally = Tally(published=10**6, expected=10**6, received=10**6)
    tally.fail("connect", "EMFILE", "Too many open files", 4)
    assert judge(tally).likely_cause is None
    tally.fail("connect", "EMFILE", "Too many open files")
    assert "not the server" in judge(tally).likely_cause


def test_a_share_of_100_percent_means_every_delivery():
    tally = Tally(expected=10_000, received=9_999)
    assert columns_of(judge(tally).figures)["received"] == "9,999 (99.9%)"


def test_a_step_without_any_event_fails():
    assert judge(Tally()).likely_cause == "nothing got through"


async def test_a_tester_that_cannot_keep_up_says_so():
    async with Load(Target("127.0.0.1", 1, "1", "key", "secret")) as load:
        await asyncio.sleep(0)
        sum(range(20_000_000))
        await eventually(lambda: load.tally.late_seconds)
        assert "bottleneck" in judge(load.take()).warning
    assert judge(Tally(seconds=10, cpu_seconds=2)).warning is None


async def test_a_repeat_of_the_bytes_that_a_neighbour_read_is_still_a_repeat():
    async with load_on(faulty.Repeats(), fanout=3) as load:
        await publish_in_turn(load, 3)
        await load.settle()
        tally = load.take()
    assert (tally.failures, tally.received) == ({("delivery", "repeated"): 3}, 9)


def test_port_0_is_not_taken_for_the_default_port():
    with pytest.raises(ValueError, match="HOST:PORT"):
        Target.parse("127.0.0.1:0", "1", "key", "secret")
