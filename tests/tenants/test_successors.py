"""A running server, whose app is deleted and has its id given out again in the same instant."""

import asyncio
import json

import pytest

from keepwire.tenants.registry import Registry
from tests.intake.formats import PATHS
from tests.intake.rig import Client, intake_in_thread
from tests.intake.stores import MockStore
from tests.support.api import App
from tests.support.redis import Redis
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
BY = {"actor": "test"}
OLD, NEW = App("7", "old-key", "old-secret"), App("7", "new-key", "new-secret")
SETTINGS = {"channels": [{"match": "chat", "history": 10}], "publish_rate": "2/h", "max_connections": 1}


@pytest.fixture(params=["memory", "redis"])
def broker(request):
    if request.param == "memory":
        yield {}
    else:
        with Redis() as redis:
            yield {"redis": redis.url}


def replace_app(store: Registry, values):
    with store.together():
        store.delete_app("7", **BY)
        store.create_app(values, **BY)


async def known(server, app):
    async def answers():
        return (await server.api(app).request("GET", "channels")).status == 200

    await eventually(answers)


async def test_the_next_app_starts_with_nothing(serve, open_registry, connect, broker, tmp_path):
    server, store = serve(broker, folder=tmp_path), open_registry()
    store.create_app(OLD.config(**SETTINGS), **BY)
    await known(server, OLD)
    old = await connect(server, OLD)
    epoch = (await old.subscribe("chat"))["epoch"]
    await server.api(OLD).publish("chat", "private", idempotency_key="once")
    await server.api(OLD).publish("cache-news", "private")
    await old.expect("private")

    replace_app(store, NEW.config(**SETTINGS))
    await known(server, NEW)
    assert json.loads(server.console_get("/api/v1/apps/7/stats"))["counters"].get("events", 0) == 0
    new = await connect(server, NEW)
    assert not (await new.subscribe("chat", resume={"epoch": epoch, "seq": 0}))["recovered"]
    await new.subscribe("cache-news")
    await new.expect("pusher:cache_miss")
    await server.api(NEW).publish("chat", "first", idempotency_key="once")
    await new.expect("first")
    assert await old.closed() == 4003

    await asyncio.to_thread(server.upgrade)
    await server.api(NEW).publish("chat", "second")
    await new.expect("second")
    history = await server.api(NEW).get("channels/chat/history", after=0)
    assert [event["seq"] for event in history["events"]] == [1, 2]
    (figures,) = (app for app in server.stats()["apps"] if app["app_id"] == "7")
    assert (figures["connections"], figures["counters"]["events"]) == (1, 2)
    channels = json.loads(server.console_get("/api/v1/apps/7/channels"))["channels"]
    assert {channel["name"] for channel in channels} == {"chat", "cache-news"}


def test_the_next_apps_telemetry_is_another_tenants(open_registry, tmp_path):
    with MockStore() as mock:
        backends = {"metrics_url": mock.url, "metrics_read_url": mock.url, "metrics_cluster": True}
        with intake_in_thread(tmp_path, {"intake": backends}) as (address, service):
            store, client = open_registry(), Client(None, "7", address=address)
            tokens = {"intake_tokens": ["write-7"], "read_tokens": ["read-7"], "max_series": 1}
            store.create_app(OLD.config(**tokens), **BY)
            assert client.send(PATHS[0], "old").status == 204
            replace_app(store, NEW.config(**tokens))
            assert client.send(PATHS[0], "new").status == 204
            assert client.read("/api/v1/query", {"query": "old"}).status == 200
            assert [app["active_series"] for app in service._stats()["apps"]] == [1]
    first, second, read = (seen.path.split("/")[2] for seen in mock.seen)
    assert first == "7:0" != second == read
