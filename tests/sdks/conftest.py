import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.sdks.backend import HISTORY, Backend, python_sdk
from tests.sdks.tab import Tab
from tests.support.browser import browser, page  # noqa: F401
from tests.support.proxy import Proxy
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
        channels=HISTORY,
    )
    with Server({"apps": [app], "webhook_leave_delay": 0}, console=False) as server:
        yield server


@pytest.fixture
def tab(page, backend):  # noqa: F811
    return Tab(page, backend)


@pytest.fixture
def sdk(server):
    return python_sdk(server.port)


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def recovering(tab, server, proxy):
    """Connects a client through the proxy, with the add-on as the server serves it."""

    def connect(name="ann", **options):
        if not tab.page.evaluate("'Keepwire' in window"):
            tab.page.add_script_tag(url=f"http://{server.address}/keepwire.js")
        client = tab.connect(name, proxy.port, **options)
        client.run("Keepwire.recover(echo ?? pusher, {onLoss: loss => note('losses', loss)})")
        return client

    return connect


@pytest.fixture
def channels(name):
    return [f"{kind}kept-{name}" for kind in ("", "private-", "presence-", "private-encrypted-")]


@pytest.fixture
def publish(sdk):
    def publish(channels, numbers, **options):
        for number in numbers:
            for channel in channels:
                sdk.trigger(channel, "n", str(number), **options)

    return publish


@pytest.fixture
def call(server):
    """A signed request. Playwright's loop is running in this thread."""

    def call(method, path, body=b""):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, server.api().request(method, path, body)).result().json()

    return call
