import pytest

pytest.register_assert_rewrite("tests.cluster.rig", "tests.node.crowd")

from tests.cluster.rig import Cluster  # noqa: E402
from tests.support.postgres import database_url, postgres  # noqa: E402, F401


@pytest.fixture(scope="module")
def running():
    """A module may give its own, with another layout."""
    with Cluster({}, {}) as cluster:
        yield cluster


@pytest.fixture
async def cluster(running):
    """The module's cluster, whole again. A node that meets an exception fails the test."""
    await running.heal()
    offsets = [len(node.logs) for node in running.nodes]
    yield running
    logs = "\n".join(node.logs[offset:] for node, offset in zip(running.nodes, offsets, strict=True))
    print(logs[-20_000:])
    assert "Traceback" not in logs


@pytest.fixture
def join(connect):
    """`await join(node, channel, user_id)` gives a subscriber, with its acknowledgement as `ack`."""

    async def join(node, channel, user_id=None, *, app=None, **fields):
        client = await connect(node, app)
        client.ack = await client.subscribe(channel, user_id, **fields)
        return client

    return join
