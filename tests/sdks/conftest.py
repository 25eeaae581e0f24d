import pytest

from tests.sdks.backend import Backend, python_sdk
from tests.sdks.tab import Tab
from tests.support.browser import browser, page  # noqa: F401
from tests.support.server import APP, Server


@pytest.fixture(scope="module")
def backend():
    with Backend() as backend:
        yield backend


@pytest.fixture(scope="module")
def server(backend):
    app = APP.config(
        subscription_count=True,
        webhooks=[{"url": f"{backend.url}/webhook", "channels": ["*hooked*"]}],
        channels=[{"match": "*kept*", "history": 1000}, {"match": "*brief*", "history": 5}],
    )
    with Server({"apps": [app], "webhook_leave_delay": 0}, console=False) as server:
        yield server


@pytest.fixture
def tab(page, backend):  # noqa: F811
    return Tab(page, backend)


@pytest.fixture
def sdk(server):
    return python_sdk(server.port)
