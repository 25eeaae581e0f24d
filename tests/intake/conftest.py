from contextlib import ExitStack

import pytest

from tests.console.support import client_of
from tests.intake.rig import IntakeServer
from tests.intake.stores import MockStore, VictoriaMetrics
from tests.support.server import ADMIN_TOKEN


@pytest.fixture(scope="session")
def victoria():
    with VictoriaMetrics() as victoria:
        yield victoria


@pytest.fixture(scope="module")
def mock():
    with MockStore() as mock:
        yield mock


@pytest.fixture
def store(mock):
    """The mock, which a test may break or hold up, and which must have seen nothing that it forbids."""
    mock.seen.clear()
    yield mock
    mock.failure = None
    mock.open.set()
    faults, mock.faults = mock.faults, []
    assert not faults


@pytest.fixture(scope="module")
def backends(victoria, mock):
    return {"metrics_url": victoria.url, "logs_url": mock.url, "traces_url": mock.url}


@pytest.fixture(scope="module")
def mock_backends(mock):
    urls = dict.fromkeys(("metrics_url", "metrics_read_url", "logs_url", "traces_url"), mock.url)
    return urls | {"metrics_cluster": True}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack):
    """`start(intake, apps, config)` gives an IntakeServer that ends with the test."""

    def start(*args, console=False, **options):
        server = stack.enter_context(IntakeServer(*args, console=console, **options))
        stack.callback(lambda: print(server.logs[-20_000:]))
        return server

    return start


@pytest.fixture
def operator(server):
    with client_of(server.console_address, ADMIN_TOKEN) as client:
        yield client
