"""The address rule through a real server, for a webhook that a tenant sets."""

import os

import pytest

from tests.console.support import PASSWORD, client_of, ok
from tests.support.api import App
from tests.support.server import ADMIN_TOKEN, APP
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("networks", "status"), [([], "refused"), (["127.0.0.1/32"], "delivered")])
async def test_a_tenants_webhook_reaches_loopback_only_if_the_operator_allows_it(
    serve, connect, receiver, networks, status
):
    hook = {"url": receiver.url, "events": ["channel_occupied"]}
    server = serve({"apps": [APP.config(webhooks=[hook])], "webhook_networks": networks})
    await (await connect(server)).subscribe("from-the-file")
    await receiver.wait_for(1)  # Trusted, and it leaves an open connection that a tenant must not borrow.

    with client_of(server.console_address, ADMIN_TOKEN) as operator:
        ok(operator.post("accounts", json={"name": "acme"}))
        ok(operator.put("accounts/acme/password", json={"password": PASSWORD}))
        token = ok(operator.post("tokens", json={"name": "test", "account": "acme"}))["token"]
    with client_of(server.console_address, token) as tenant:
        by_name = hook | {"url": receiver.url.replace("127.0.0.1", "localhost")}
        made = ok(tenant.post("apps", json={"webhooks": [hook, by_name]}))
        app, receiver.secret = App(made["id"], made["key"], made["secret"]), made["secret"]

        async def known():
            return (await server.api(app).try_publish("a")).status == 200

        def statuses():
            return [sent["status"] for sent in ok(tenant.get(f"apps/{app.id}/deliveries"))["deliveries"]]

        await eventually(known)
        await (await connect(server, app)).subscribe("from-the-store")
        await eventually(lambda: statuses() == [status, status])
    assert len(receiver.calls) == (3 if networks else 1)


async def test_the_first_webhook_waits_while_a_deploy_has_broken_the_http_library(
    serve, connect, receiver, tmp_path
):
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    server = serve({"apps": None, "webhook_networks": ["127.0.0.1"]}, env={"PYTHONPATH": path})
    with client_of(server.console_address, ADMIN_TOKEN) as operator:
        ok(
            operator.post(
                "apps", json=APP.config(webhooks=[{"url": receiver.url, "events": ["channel_occupied"]}])
            )
        )
    await eventually(lambda: "error" not in server.ask_worker("slowest", app=APP.id))
    (broken := tmp_path / "aiohttp.py").write_text("import what_is_missing")
    await (await connect(server, APP)).subscribe("news")
    await eventually(lambda: "aiohttp cannot be loaded" in server.logs)
    broken.unlink()
    assert await receiver.wait_for(1) == [{"name": "channel_occupied", "channel": "news"}]
