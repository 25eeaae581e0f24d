"""The C client behind `make bench` must not turn a faulty server into a good figure."""

import pytest

from benchmarks.shapes.client import Client, RunFailed, Shape
from tests.bench import faulty

pytestmark = pytest.mark.slow
SHAPE = Shape(subscribers=6, channels=2, rate=0, seconds=0.2, publishers=8)


def test_its_counts_agree_with_the_servers(serve):
    server = serve(console=False)
    with Client(SHAPE, server.port) as client:
        counts = client.run()
    counters = server.worker_stats()["apps"][0]["counters"]
    assert (counts.published, counts.deliveries) == (counters["events"], counters["deliveries"])
    assert counts.deliveries == 3 * counts.published > 0


@pytest.mark.parametrize(
    ("server", "evidence"),
    [
        (faulty.Misroutes, "miscounted=[1-9]"),
        (faulty.RefusesPublishes, "failed=[1-9]"),
        (faulty.Drops, "gave up"),
    ],
)
def test_a_fault_voids_the_run(server, evidence):
    with server().running() as port, Client(SHAPE, port) as client, pytest.raises(RunFailed, match=evidence):
        client.run()
