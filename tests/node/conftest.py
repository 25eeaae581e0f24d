from contextlib import AsyncExitStack

import pytest

from tests.node.faults import Faults
from tests.support.server import Server
from tests.support.worker import APP, Visible, node_in

pytest.register_assert_rewrite("tests.node.crowd")


@pytest.fixture(scope="session")
def default_server():
    with Server(console=False) as server:
        yield server


@pytest.fixture
async def server(default_server, connect, name):
    """A shared server at its defaults. Whatever the test does to it, a bystander must notice nothing."""
    offset = len(default_server.logs)
    bystander = await connect(default_server)
    await bystander.subscribe(f"bystander-{name}")
    yield default_server
    await default_server.api().publish(f"bystander-{name}", "still-served")
    await bystander.expect("still-served")
    assert "Traceback" not in default_server.logs[offset:], default_server.logs[offset:]


@pytest.fixture
async def start(tmp_path):
    """`await start(app, **settings)` gives a worker in this process. Calling it again restarts it."""
    async with AsyncExitStack() as stack:

        async def start(app=None, **settings):
            await stack.aclose()
            node = await stack.enter_async_context(
                node_in(tmp_path, **{"apps": [APP | (app or {})]} | settings)
            )
            await node.open()
            return Visible(node, stack)

        yield start


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))
