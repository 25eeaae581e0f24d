"""The C client behind `make bench` must not turn a faulty server into a good figure."""

import pytest

from benchmarks.shapes.client import Client, RunFailed, Shape, Way
from tests.bench import faulty
from tests.support.api import App
from tests.support.tls import certificate

pytestmark = pytest.mark.slow
SHAPE = Shape(subscribers=6, channels=2, rate=0, seconds=0.2, publishers=8)


@pytest.mark.parametrize("tls", [False, True])
def test_its_counts_agree_with_the_servers(serve, tmp_path, tls):
    apps = [App.numbered(number).config(frame_rate="100000/s", frame_burst=100_000) for number in (1, 2)]
    server = serve({"apps": apps} | certificate(tmp_path), console=False)
    port = int(server.tls_address.rpartition(":")[2]) if tls else server.port

    def deliveries():
        return sum(app["counters"]["deliveries"] for app in server.worker_stats()["apps"])

    for changes, each in [
        ({}, 3),
        ({"way": Way.NEW_CONNECTION}, 3),
        ({"way": Way.BODY_APART, "rate": 500, "publishers": 1}, 3),
        ({"batch": 10}, 30),
        ({"size": 10_240}, 3),
        ({"apps": 2}, 3),
        ({"prefix": "private-", "way": Way.CLIENT_EVENT}, 2),
        ({"prefix": "presence-"}, 3),
    ]:
        with Client(SHAPE._replace(**changes), port, tls=tls) as client:
            before = deliveries()
            counts = client.run()
            assert deliveries() - before == counts.deliveries == each * counts.published > 0, changes


def test_a_stall_delays_the_events_that_were_due_in_it():
    shape = SHAPE._replace(rate=100, seconds=2, publishers=1)
    with faulty.Stalls(0.5).running() as port, Client(shape, port) as client:
        counts = client.run()
    assert counts.p99_ms > 450
    assert counts.p50_ms < counts.p99_ms


class RepeatsOneForAnother(faulty.Faulty):
    async def deliver(self, channel, number, frame):
        for _ in range({1: 0, 2: 2}.get(number, 1)):
            await super().deliver(channel, number, frame)


@pytest.mark.parametrize(
    ("server", "evidence"),
    [
        (faulty.Misroutes, "miscounted=[1-9]"),
        (RepeatsOneForAnother, "miscounted=[1-9]"),
        (faulty.RefusesPublishes, "failed=[1-9]"),
        (faulty.Drops, "gave up"),
    ],
)
def test_a_fault_voids_the_run(server, evidence):
    with server().running() as port, Client(SHAPE, port) as client, pytest.raises(RunFailed, match=evidence):
        client.run()
