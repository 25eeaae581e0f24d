"""Every call of the official server SDKs, against a running server."""

import base64
import json
from contextlib import ExitStack

import pytest
from nacl.secret import SecretBox

from tests.sdks.drivers import PHP_AUTOLOAD, Driver, SdkError
from tests.support.client import SUBSCRIBED
from tests.support.nginx import nginx
from tests.support.server import Server
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

LANGUAGES = ["python", "node", "go"] + ["php"] * bool(PHP_AUTOLOAD)
SET_UPS = [*LANGUAGES, "node behind nginx"]
ORDER = {"id": 7, "note": 'café "☕" \\ <𝄞>'}


def without(language):
    return pytest.mark.parametrize("set_up", [each for each in SET_UPS if each != language], indirect=True)


everywhere = without(None)


@pytest.fixture(scope="module")
def running(server):
    """Starts each set-up once, when a test first asks for it."""
    started = {}

    def start(set_up):
        if "nginx" not in set_up:
            return server, stack.enter_context(Driver(set_up, server.address))
        behind = stack.enter_context(
            Server({"apps": server.config["apps"], "path_prefix": "/realtime"}, console=False)
        )
        port = stack.enter_context(nginx(behind.port, tls=False, prefix="/realtime"))
        return behind, stack.enter_context(Driver("node", f"127.0.0.1:{port}/realtime"))

    with ExitStack() as stack:
        yield lambda set_up: started.get(set_up) or started.setdefault(set_up, start(set_up))


@pytest.fixture
def set_up(running, request):
    return running(request.param)


@pytest.fixture
def call(set_up):
    return set_up[1].call


@pytest.fixture
def join(set_up, connect, call):
    """Connects a client to channels, with the SDK's own signatures. Counts and members are left unread."""
    server = set_up[0]

    async def join(*channels, **member):
        client = await connect(server, prefix=server.config.get("path_prefix", ""))
        for channel in channels:
            client.grant = {}
            if channel.startswith(("private-", "presence-")):
                client.grant = await call("authorize", socket_id=client.socket_id, channel=channel, **member)
            signed = {key: value for key, value in client.grant.items() if key != "shared_secret"}
            await client.send("pusher:subscribe", {"channel": channel, **signed})
            await client.until(SUBSCRIBED)
        return client

    return join


async def events(client, count):
    found = []
    while len(found) < count:
        if not (message := await client.next()).event.startswith("pusher_internal:"):
            found.append((message["channel"], message.event, message.payload))
    return found


async def sign_in(call, client, user):
    await client.send("pusher:signin", await call("authenticate", socket_id=client.socket_id, user=user))
    await client.expect("pusher:signin_success")


@everywhere
async def test_an_event_reaches_one_channel_or_several(call, join, name):
    a, b = f"a=@,.;{name}", f"private-{name}"
    client = await join(a, b)
    await call("trigger", channels=[a], name="App\\Events\\Paid", data=ORDER)
    await call("trigger", channels=[a, b], name="both", data=ORDER)
    assert await events(client, 3) == [
        (a, "App\\Events\\Paid", ORDER),
        (a, "both", ORDER),
        (b, "both", ORDER),
    ]


@everywhere
async def test_a_socket_id_leaves_the_sender_out(call, join, name):
    sender, other = await join(name), await join(name)
    await call("trigger", channels=[name], name="one", data=ORDER, socket_id=sender.socket_id)
    await call("trigger", channels=[name, "unused"], name="two", data=ORDER, socket_id=sender.socket_id)
    await call("trigger", channels=[name], name="three", data=ORDER)
    assert [event for _, event, _ in await events(other, 3)] == ["one", "two", "three"]
    assert await events(sender, 1) == [(name, "three", ORDER)]


@everywhere
async def test_a_batch_arrives_in_order(call, join, name):
    client = await join(name)
    batch = [{"channel": name, "name": f"e{n}", "data": ORDER} for n in range(10)]
    batch[0]["socket_id"] = client.socket_id
    await call("batch", events=batch)
    assert await events(client, 9) == [(name, f"e{n}", ORDER) for n in range(1, 10)]


@without("python")  # Its trigger has no `info`.
async def test_a_publish_can_ask_for_counts(call, join, name):
    room = f"presence-{name}"
    await join(room, user="7")
    await join(room, user="7")
    event = {"name": "e", "data": ORDER, "info": "user_count,subscription_count"}
    counts = {"user_count": 1, "subscription_count": 2}
    assert await call("trigger", channels=[room], **event) == {"channels": {room: counts}}
    both = await call("trigger", channels=[room, name], **event)
    assert both == {"channels": {room: counts, name: {"subscription_count": 0}}}
    assert await call("batch", events=[{"channel": room, **event}]) == {"batch": [counts]}


@everywhere
async def test_an_encrypted_event_opens_with_the_shared_secret(call, join, name):
    client = await join(f"private-encrypted-{name}")
    await call("trigger", channels=[f"private-encrypted-{name}"], name="e", data=ORDER)
    [(_, _, sealed)] = await events(client, 1)
    box = SecretBox(base64.b64decode(client.grant["shared_secret"]))
    assert (
        json.loads(box.decrypt(*(base64.b64decode(sealed[part]) for part in ("ciphertext", "nonce"))))
        == ORDER
    )


@everywhere
async def test_channels_and_users_can_be_read(call, join, name):
    room = f"presence-{name}=a,b@c"
    for user in ("7", "7", "8"):
        await join(room, user=user)
    assert await call("channels", prefix=room, info="user_count") == {"channels": {room: {"user_count": 2}}}
    assert not (await call("channels", prefix=f"{room}-none", info="user_count"))["channels"]
    info = await call("channel", channel=room, info="user_count,subscription_count")
    assert info.items() >= {"occupied": True, "user_count": 2, "subscription_count": 3}.items()
    assert await call("users", channel=room) == {"users": [{"id": "7"}, {"id": "8"}]}


@everywhere
async def test_an_event_reaches_a_signed_in_user(call, join, name):
    client = await join()
    await sign_in(call, client, name)
    await client.subscribe(f"#server-to-user-{name}")
    await call("send_to_user", user=name, name="notice", data=ORDER)
    assert await events(client, 1) == [(f"#server-to-user-{name}", "notice", ORDER)]


@without("go")  # It has no such call.
async def test_a_users_connections_can_be_terminated(call, join, name):
    client = await join()
    await sign_in(call, client, name)
    await call("terminate", user=name)
    assert await client.closed() == 4009


@everywhere
async def test_webhooks_pass_the_sdks_check(call, join, backend, name):
    room = f"presence-hooked-{name}"
    client = await join(room, user="7")
    await client.send("client-typing", {"on": True}, channel=room)
    await client.unsubscribe(room)
    await eventually(lambda: sum(room in hook["body"] for hook in backend.webhooks) >= 5)
    hooks = [hook for hook in backend.webhooks if room in hook["body"]]
    checked = {event["name"]: event for hook in hooks for event in await call("webhook", **hook)}
    assert set(checked) == {
        "channel_occupied",
        "member_added",
        "client_event",
        "member_removed",
        "channel_vacated",
    }
    assert checked["member_added"]["user_id"] == "7"
    assert json.loads(checked["client_event"]["data"]) == {"on": True}


@pytest.mark.parametrize("language", LANGUAGES)
async def test_the_sdks_error_says_that_the_signature_was_wrong(server, language):
    with (
        Driver(language, server.address, secret="wrong") as driver,
        pytest.raises(SdkError, match="ignature"),
    ):
        await driver.call("trigger", channels=["a"], name="e", data=ORDER)
