"""The real pusher-js, through an account's expiry and renewal."""

import pytest

from tests.sdks.backend import python_sdk
from tests.support.server import APP
from tests.support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.slow

RETRY_SECONDS = 15  # How long pusher-js waits after a refused handshake.


def test_pusher_js_comes_back_by_itself_after_a_renewal(tab, serve):
    server = serve({"apps": [{"id": "other", "key": "other", "secret": "other"}]})
    server.cli("accounts", "create", "acme")
    keys = (f"id={APP.id}", f"key={APP.key}", f"secret={APP.secret}")
    server.cli("apps", "create", "shop", "--account", "acme", *keys)
    ann = tab.connect("ann", server.port)
    ann.join("private-orders")

    refusals = []
    tab.page.on("websocket", lambda socket: socket.on("socketerror", refusals.append))
    server.cli("accounts", "set", "acme", "expires=2020-01-01")
    wait_until(lambda: ann.run("return pusher.connection.state") != "connected" and refusals)
    assert "Unexpected response code" in refusals[0]

    server.cli("accounts", "renew", "acme", "--days", 30)
    subscribed = "private-orders pusher:subscription_succeeded"
    wait_until(lambda: len(ann.seen(subscribed)) == 2, 2 * RETRY_SECONDS + PATIENCE)
    python_sdk(server.port).trigger("private-orders", "paid", {"id": 7})
    assert ann.wait("private-orders paid") == [{"id": 7}]
