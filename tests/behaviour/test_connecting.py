import json
import re

import pytest

from tests.support.api import App, fetch
from tests.support.client import PING, PONG, frame


async def refusal(client):
    """The code of a permanent refusal, which comes as an error and then as the close code."""
    error = (await client.expect("pusher:error"))["data"]
    assert error["message"]
    assert await client.closed() == error["code"]
    return error["code"]


@pytest.mark.parametrize("protocol", [5, 6, 7])
async def test_the_first_frame_gives_a_socket_id_and_the_activity_timeout(site, protocol):
    client = await site.open(query=f"protocol={protocol}&client=js&version=8.6.0&flash=false")
    data = json.loads((await client.expect("pusher:connection_established"))["data"])
    assert re.fullmatch(r"\d+\.\d+", data["socket_id"])
    assert data["activity_timeout"] == 30 and isinstance(data["activity_timeout"], int)


async def test_socket_ids_are_unique_and_not_a_sequence(site):
    ids = [(await site.connect()).socket_id for _ in range(20)]
    numbers = [tuple(map(int, socket_id.split("."))) for socket_id in ids]
    assert len(set(ids)) == 20
    assert numbers != sorted(numbers)


async def test_sockudos_own_protocol_is_refused_for_good(site):
    assert await refusal(await site.open(query="protocol=2")) == 4007


async def test_an_unknown_key_is_refused_for_good(site):
    assert await refusal(await site.open(App("0", "unknown", ""))) == 4001


async def test_a_disabled_app_refuses_clients_and_calls(site):
    assert await refusal(await site.open("disabled")) == 4003
    response = await site.api("disabled").try_publish("a")
    assert (response.status, response.cause) == (403, "app_disabled")


async def test_the_subprotocol_that_swift_offers_is_echoed(site):
    client = await site.connect(subprotocols=["other", "pusher-channels-protocol-7"])
    assert client.ws.subprotocol == "pusher-channels-protocol-7"
    assert (await site.websocket()).ws.subprotocol is None


@pytest.mark.parametrize("ping", ['{"event":"pusher:ping","data":{}}', '{"event":"pusher:ping"}'])
async def test_a_ping_gets_a_pong_with_data(site, ping):
    client = await site.connect()
    await client.send_text(ping)
    assert (await client.expect("pusher:pong")).payload == {}


async def test_a_websocket_ping_gets_its_payload_back(site):
    client = await site.connect(raw=True)
    await client.write(frame(b"are you there", PING))
    assert await client.next_frame() == (PONG, b"are you there")


async def test_an_unasked_pong_is_ignored(site):
    client = await site.connect()
    await client.send("pusher:pong")
    assert await client.sync() == []


async def test_a_close_is_answered(site):
    client = await site.websocket()
    await client.close()
    assert client.ws.close_code == 1000


async def test_only_listed_origins_may_connect(site):
    await site.connect("origins", origin="https://app.example.com")
    await site.connect("main", origin="https://anywhere.test")
    assert await refusal(await site.open("origins", origin="https://example.com.evil.test")) == 4009


async def test_a_socket_that_proves_nothing_by_the_deadline_is_closed(site, name):
    private = await site.subscriber(f"private-{name}", app="deadline")
    user = await site.connect("deadline")
    await user.signin(name)
    anonymous = await site.subscriber(name, app="deadline")
    assert await anonymous.closed() == 4009
    assert await private.sync() == await user.sync() == []


@pytest.mark.parametrize("route", ["/up", "/ready"])
async def test_health_routes_need_no_signature(site, route):
    for node in site.nodes:
        assert (await fetch(node.address, route)).status == 200
