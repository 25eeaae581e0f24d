import os
import signal
import uuid
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support.client import Client, RawSocket
from tests.support.server import Server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tests start hundreds of processes, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture
def serve():
    """`serve(config, **options)` starts a Server that ends with the test. A failed test shows its log."""
    with ExitStack() as stack:

        def start(config=None, **options):
            server = stack.enter_context(Server(config, **options))
            stack.callback(lambda: print(server.logs[-20_000:]))
            return server

        yield start


@pytest.fixture
async def closing():
    """`closing(client)` returns the client, and drops its connection when the test ends."""
    clients = []

    def keep(client):
        clients.append(client)
        return client

    yield keep
    for client in clients:
        client.abort()


@pytest.fixture
def connect(closing):
    """`await connect(server, app=None, raw=False)` gives a client that has its socket id."""

    async def connect(server, app=None, *, raw=False, **options):
        kind = RawSocket if raw else Client
        return closing(await kind.connect(server.address, app or server.app, **options))

    return connect


@pytest.fixture
def open_socket(closing):
    """`await open_socket(server)` gives a RawSocket on which nothing has been sent."""

    async def open_socket(server, **options):
        return closing(await RawSocket.open(server.address, **options))

    return open_socket


@pytest.fixture
def name():
    """A word that no other test uses, for channels and users on a shared server."""
    return uuid.uuid4().hex[:12]
