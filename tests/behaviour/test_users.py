import json

import pytest

from tests.support.api import Api
from tests.support.client import SUBSCRIBED

WATCHLIST = "pusher_internal:watchlist_events"


def changes(message):
    return {(event["name"], user) for event in message.payload["events"] for user in event["user_ids"]}


@pytest.fixture
def user(site):
    async def user(user_id, app="main", **fields):
        client = await site.connect(app)
        await client.signin(user_id, **fields)
        return client

    return user


async def test_signing_in_returns_the_user_data_with_its_id_as_text(site):
    success = await (await site.connect()).signin(7, user_info={"name": "Ann"})
    assert json.loads(success.payload["user_data"]) == {"id": "7", "user_info": {"name": "Ann"}}


async def test_an_event_for_a_user_reaches_each_of_its_sockets(api, user, name):
    tabs, channel = [await user(name) for _ in range(2)], f"#server-to-user-{name}"
    for tab in tabs:
        await tab.subscribe(channel)
    await api.publish(channel, "hello")
    for tab in tabs:
        assert await tab.next() == {"event": "hello", "channel": channel, "data": "{}"}


async def test_no_one_else_may_join_a_users_channel(site, user, name):
    for client in (await site.connect(), await user(f"{name}x"), await user(name[:-1])):
        await client.send("pusher:subscribe", {"channel": f"#server-to-user-{name}"})
        assert SUBSCRIBED not in [message.event for message in await client.take(2)]


async def test_a_sign_in_with_another_sockets_signature_fails(site, name):
    client = await site.connect()
    client.socket_id = "1.1"
    await client.send_signin(name)
    assert "signature" in (await client.expect("pusher:error"))["data"]["message"]


@pytest.mark.parametrize("user_id", ["", None, True, {}])
async def test_a_sign_in_needs_an_id(site, user_id):
    client = await site.connect()
    await client.send_signin(user_id)
    assert "id" in (await client.expect("pusher:error"))["data"]["message"]


async def test_a_socket_may_sign_in_again_but_not_as_someone_else(user, name):
    client = await user(name)
    await client.signin(name)
    await client.send_signin("someone-else")
    await client.expect("pusher:error")


async def test_a_watcher_gets_the_current_state_and_then_changes(user, name):
    ann, bob = f"ann{name}", f"bob{name}"
    first_tab = await user(ann)
    watcher = await user(name, watchlist=[ann, bob])
    state = changes(await watcher.expect(WATCHLIST))
    assert ("online", ann) in state and ("online", bob) not in state

    second_tab = await user(ann)
    await first_tab.close()
    await user(f"unwatched{name}")
    await user(bob)
    assert changes(await watcher.expect(WATCHLIST)) == {("online", bob)}
    second_tab.abort()
    assert changes(await watcher.expect(WATCHLIST)) == {("offline", ann)}


async def test_a_long_watchlist_keeps_its_first_100(site, user, name):
    ids = [f"{name}-{n}" for n in range(101)]
    for user_id in (ids[0], ids[100]):
        await user(user_id)
    watcher = await site.connect()
    await watcher.send_signin(name, watchlist=ids)
    frames = {message.event: message for message in await watcher.take(3)}
    assert frames.keys() == {"pusher:signin_success", "pusher:error", WATCHLIST}
    assert frames["pusher:error"]["data"]["code"] == 4302
    assert {who for state, who in changes(frames[WATCHLIST]) if state == "online"} == {ids[0]}


async def test_watchlists_can_be_turned_off(site, user, name):
    watcher = await user(name, "plain", watchlist=[f"{name}2"])
    await watcher.subscribe(name)
    await user(f"{name}2", "plain")
    assert await site.received(watcher, name) == []


async def test_terminating_closes_a_users_sockets_and_those_that_joined_as_that_member(site, api, user, name):
    tabs = [await user(name) for _ in range(2)]
    member, other = await site.subscriber(f"presence-{name}", name), await user(f"{name}2")
    neighbour = await site.subscriber(f"presence-{name}-2", f"{name}2")
    assert await api.post(f"users/{name}/terminate_connections", {}) == {}
    assert [await tab.closed() for tab in (*tabs, member)] == [4009] * 3
    assert await other.sync() == await neighbour.sync() == []
    assert await (await user(name)).sync() == []


async def test_terminating_works_on_the_path_that_the_python_sdk_uses(api, user, name):
    client = await user(f"{name}@example.com")
    await api.post(f"/users/{name}@example.com/terminate_connections", {})
    assert await client.closed() == 4009


async def test_a_terminated_user_leaves_its_presence_channels(site, api, user, name):
    watcher, client = await site.subscriber(f"presence-{name}", "watcher"), await user(name)
    await client.subscribe(f"presence-{name}")
    await api.post(f"users/{name}/terminate_connections", {})
    assert len(await watcher.until("pusher_internal:member_removed")) == 1


class TestIsolation:
    """Two apps that use the same names share nothing."""

    async def test_events(self, site, api, name):
        channel = f"private-{name}"
        ours, sender = await site.subscriber(channel), await site.subscriber(channel)
        theirs = await site.subscriber(channel, app="other")
        await api.publish(channel)
        await sender.send("client-x", channel=channel)
        await ours.take(2)
        assert await site.received(theirs, channel) == []

    async def test_channels_and_members(self, site, name):
        await site.subscriber(f"presence-{name}", "ours")
        assert await site.api("other").get("channels", filter_by_prefix=f"presence-{name}") == {
            "channels": {}
        }
        theirs = await site.subscriber(f"presence-{name}", "theirs", app="other")
        assert theirs.acknowledgement.payload["presence"]["ids"] == ["theirs"]

    async def test_caches_history_and_idempotency_keys(self, site, api, name):
        channel, key = f"cache-kept-{name}", {"Idempotency-Key": name}
        await api.publish(channel, "ours", headers=key)
        theirs = await site.subscriber(channel, app="other")
        await theirs.expect("pusher:cache_miss")
        assert (await site.api("other").get(f"channels/{channel}/history"))["events"] == []
        await site.api("other").publish(channel, "theirs", headers=key)
        await theirs.expect("theirs")

    async def test_users_and_watchlists(self, site, api, user, name):
        ours, theirs = await user(name), await user(name, "other")
        await user(f"{name}2")
        watcher = await user("watcher", "other", watchlist=[name, f"{name}2"])
        assert ("online", f"{name}2") not in changes(await watcher.expect(WATCHLIST))
        await api.post(f"users/{name}/terminate_connections", {})
        await ours.closed()
        assert await theirs.sync() == []

    async def test_credentials(self, site, api):
        intruder = Api(api.address, site.apps["other"])
        for path in ("channels", "stats"):
            assert (await intruder.request("GET", f"/apps/{api.app.id}/{path}")).status == 401

    async def test_a_descriptor_that_changes_hands_carries_nothing_over(self, site, api, name):
        back_end = await site.open_socket()
        for _ in range(30):
            leaver = await site.subscriber(name, raw=True)
            await back_end.write(api.publish_wire(name, "secret") * 20)
            leaver.reset()
            newcomer = await site.subscriber(name, app="other", raw=True)
            assert await site.received(newcomer, name) == []
            newcomer.abort()


async def test_statistics_count_exactly_and_return_to_zero(site, user, name):
    clients = [await user(name, "measured"), await site.connect("measured"), await site.connect("measured")]
    for client in clients:
        await client.subscribe(name)
    await clients[0].subscribe(f"presence-{name}")
    await site.api("measured").publish(name)
    for client in clients:
        await client.expect("e")
    await site.wait_for_figures("measured", connections=3, authenticated_connections=1)
    await site.wait_for_figures("measured", "occupancy", subscriptions=4, presence_subscriptions=1)

    for client in clients:
        client.abort()
    await site.wait_for_figures("measured", connections=0, authenticated_connections=0)
    await site.wait_for_figures("measured", "occupancy", subscriptions=0, presence_subscriptions=0)
    await site.wait_for_figures("measured", "counters", connects=3, disconnects=3, events=1, deliveries=3)
