import pytest

from tests.node.faults import Faults
from tests.support.server import Server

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


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))
