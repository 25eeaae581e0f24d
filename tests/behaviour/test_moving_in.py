"""What clients and back ends that were written for Reverb, Soketi or Sockudo send."""

import json
from urllib.parse import quote

import pytest

from tests.support.api import Api, App, fetch
from tests.support.client import BINARY, Client, frame
from tests.support.in_process import InProcessNode
from tests.support.server import APP


@pytest.fixture(scope="module")
def prefixed():
    with InProcessNode({"path_prefix": "/sockets"}) as node:
        yield node


@pytest.mark.parametrize("query", ["", "client=flutter", "protocol=8"])
async def test_a_client_need_not_name_the_protocol(site, query):
    assert await (await (await site.open(query=query)).established()).sync() == []


@pytest.mark.parametrize("signed", ["/apps/1/events", "/sockets/apps/1/events"])
async def test_a_signature_may_cover_the_prefix_or_not(prefixed, signed):
    body = b'{"name":"e","channel":"a","data":""}'
    query = Api("", APP).target("POST", signed, body).partition("?")[2]
    assert (await fetch(prefixed.address, f"/sockets/apps/1/events?{query}", "POST", body)).status == 200
    assert (
        await fetch(prefixed.address, f"/sockets/apps/1/batch_events?{query}", "POST", body)
    ).status == 401


@pytest.mark.parametrize(
    "ending", ["tenant:1", "App\\Models\\User.1", "auth0|7", "a+b/c", "caf\u00e9", "\\u0000"]
)
@pytest.mark.parametrize("kind", ["cache-kept-", "presence-"])
async def test_channel_names_of_other_servers_work_everywhere(site, api, name, kind, ending):
    channel = f"{kind}{name}{ending}"
    client = await site.subscriber(channel, "7" if kind == "presence-" else None)
    await api.publish(channel)
    await client.until("e")
    assert client.acknowledgement["channel"] == channel
    encoded = f"/apps/{api.app.id}/channels/{quote(channel, safe='')}"
    for signed in (encoded, f"/apps/{api.app.id}/channels/{channel}"):
        query = api.target("GET", signed).partition("?")[2]
        assert (await fetch(api.address, f"{encoded}?{query}")).json() == {"occupied": True}


async def test_a_signature_for_one_channel_opens_no_other_by_way_of_a_colon(site, name):
    client, channel = await site.connect(), f"private-{name}"
    for_longer, for_empty_data = (client.app.auth(client.socket_id, channel, end) for end in ("b", ""))
    for data in (
        {"channel": channel, "channel_data": "b", "auth": for_longer},
        {"channel": f"{channel}:", "auth": for_empty_data},
        {"channel": f"{channel}:{{}}", "auth": client.app.auth(client.socket_id, channel, "{}")},
    ):
        await client.send("pusher:subscribe", data)
        assert [each.event for each in await client.take(2)] == ["pusher:error", "pusher:subscription_error"]
    await client.subscribe(f"{channel}:b", auth=for_longer.partition(":")[2])


async def test_a_text_that_is_cut_inside_an_emoji_is_relayed(site, api, name):
    cut, mended = "\U0001f600 \\ud83d \ude00 cut \ud83d", "\U0001f600 \\ud83d \ufffd cut \ufffd"
    reader = await site.subscriber(room := f"presence-{name}", "reader")
    sender = await site.subscriber(room, "sender", {"bio": cut})
    assert (await reader.next()).payload["user_info"] == {"bio": mended}
    await sender.send("client-e", {"text": cut}, channel=room)
    assert (await reader.next()).payload == {"text": mended}
    await api.publish(room, data=cut)
    assert (await reader.next())["data"] == mended


@pytest.mark.parametrize(
    "line",
    [
        "OPTIONS / HTTP/1.0",
        "OPTIONS * HTTP/1.1",
        "GET /live HTTP/1.1",
        "GET /accept-traffic HTTP/1.1",
        "GET /up/1 HTTP/1.1",
    ],
)
async def test_other_servers_probes_are_answered(site, line):
    sock = await site.open_socket()
    await sock.write(f"{line}\r\n\r\n".encode())
    assert (await sock.response()).status == 200


async def test_info_is_answered_as_reverb_does(site, api, name):
    plain, room = f"{name}-a", f"presence-{name}"
    await (await site.subscriber(plain)).subscribe(room, "7")
    assert await api.get(f"channels/{plain}", info="occupied,user_count,cache,colour") == {"occupied": True}
    listed = (await api.get("channels", info="user_count,occupied"))["channels"]
    assert (listed[plain], listed[room]) == ({"occupied": True}, {"occupied": True, "user_count": 1})
    assert await api.publish(f"{name}-b", info="occupied") == {"channels": {f"{name}-b": {"occupied": False}}}


async def test_users_can_be_listed_with_their_info(site, api, name):
    for number in range(40):
        await site.subscriber(f"presence-{name}", number, {"n": number})
    users = (await api.get(f"channels/presence-{name}/users", with_user_info=1))["users"]
    assert sorted((int(each["id"]), each["user_info"]["n"]) for each in users) == [(n, n) for n in range(40)]


@pytest.mark.parametrize("data", [{"a": [1, "b"]}, [], 10**30, None])
@pytest.mark.parametrize("socket_id", ["undefined", 1.5])
async def test_a_publish_may_have_any_json_as_its_data_and_an_odd_socket_id(site, api, name, data, socket_id):
    client = await site.subscriber(name)
    await api.publish(name, data=data, socket_id=socket_id)
    assert json.loads((await client.next())["data"]) == data


async def test_a_batchs_event_may_have_several_channels(site, api, name):
    client = await site.subscriber(name)
    await api.post("batch_events", {"batch": [{"name": "e", "channels": ["other", name], "data": "1"}]})
    assert (await client.next())["data"] == "1"


async def test_sockudos_idempotency_keys_are_heeded(site, api, name):
    client, event = await site.subscriber(name), {"name": "e", "channel": name}
    for _ in range(2):
        await api.publish(name, data="header", headers={"X-Idempotency-Key": f"{name}1"})
        await api.publish(name, data="body", idempotency_key=f"{name}2")
        batch = [event | {"data": "item", "idempotency_key": f"{name}3"}, event | {"data": "keyless"}]
        await api.post("batch_events", {"batch": batch})
    assert [each["data"] for each in await site.received(client, name)] == [
        "header",
        "body",
        "item",
        *["keyless"] * 2,
    ]


async def test_json_may_come_in_a_binary_frame(site):
    client = await site.connect(raw=True)
    await client.write(
        frame('{"event":"pusher:ping"}', BINARY) + frame(b'{"event":"a","data":["\xff"]}', BINARY)
    )
    await client.expect("pusher:pong")
    assert "UTF-8" in (await client.expect("pusher:error")).payload["message"]


@pytest.mark.parametrize(
    ("prefix", "key", "words"),
    [
        ("/ws", APP.key, "/ws is not this server's path_prefix, which is /sockets"),
        ("/sockets/", APP.key, "two slashes"),
        (f"/app/{APP.key}", APP.key, "the client adds that"),
        ("", APP.id, "a client needs its key"),
        ("", "undefined", "was not set"),
    ],
)
async def test_a_clients_mistake_is_named(prefixed, closing, prefix, key, words):
    client = closing(await Client.open(prefixed.address, App("", key, ""), prefix=prefix))
    assert words in (await client.expect("pusher:error")).payload["message"]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/realtime/apps/1/events", 'set path_prefix = "/realtime"'),
        ("/app/1/events", "under /apps/ID"),
        ("/apps/key1/events", "needs its id"),
        ("/socket.io/", "Socket.IO"),
    ],
)
async def test_a_back_ends_mistake_is_named(site, path, words):
    assert words in (await fetch(site.nodes[0].address, path, "POST", b"{}")).text
