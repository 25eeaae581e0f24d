import json

import pytest

from tests.support.client import SUBSCRIBED

ADDED, REMOVED = "pusher_internal:member_added", "pusher_internal:member_removed"


@pytest.fixture
def room(name):
    return f"presence-{name}"


def members(client):
    presence = json.loads(client.acknowledgement["data"])["presence"]
    assert sorted(presence["ids"]) == sorted(presence["hash"])
    assert presence["count"] == len(presence["ids"])
    return presence["hash"]


async def test_a_joiner_gets_the_list_and_the_others_hear_of_it(site, room):
    ann = await site.subscriber(room, "ann", {"name": "Ann"})
    bob = await site.subscriber(room, "bob", {"name": "Bob"})
    assert members(ann) == {"ann": {"name": "Ann"}}
    assert members(bob) == {"ann": {"name": "Ann"}, "bob": {"name": "Bob"}}
    added = await ann.expect(ADDED)
    assert added["channel"] == room
    assert json.loads(added["data"]) == {"user_id": "bob", "user_info": {"name": "Bob"}}
    assert await site.received(bob, room) == []


@pytest.mark.parametrize("how", ["unsubscribe", "close", "drop"])
async def test_leaving_is_announced_once(site, api, room, how):
    ann, bob = await site.subscriber(room, "ann"), await site.subscriber(room, "bob")
    await ann.expect(ADDED)
    if how == "drop":
        bob.abort()
    else:
        await (bob.close() if how == "close" else bob.unsubscribe(room))
    assert json.loads((await ann.expect(REMOVED))["data"]) == {"user_id": "bob"}
    assert await site.received(ann, room) == []
    assert await api.get(f"channels/{room}/users") == {"users": [{"id": "ann"}]}


async def test_a_users_sockets_are_one_member_with_the_first_ones_info(site, room):
    watcher = await site.subscriber(room, "watcher", app="counting")
    first = await site.subscriber(room, 7, "first", app="counting")
    second = await site.subscriber(room, "7", "second", app="counting")
    assert members(second) == {"watcher": None, "7": "first"}
    first.abort()
    await site.wait_for_subscribers(room, 2)
    assert [m.payload for m in await site.received(watcher, room)] == [{"user_id": "7", "user_info": "first"}]
    second.abort()
    assert (await watcher.expect(REMOVED)).payload == {"user_id": "7"}


async def test_subscribing_twice_needs_only_one_leave(site, room):
    ann, bob = await site.subscriber(room, "ann"), await site.subscriber(room, "bob")
    assert (await bob.subscribe(room, "bob")).payload["presence"]["count"] == 2
    await bob.unsubscribe(room)
    assert [message.event for message in await ann.take(2)] == [ADDED, REMOVED]


@pytest.mark.parametrize("info", [True, 0, "text", [1, None], {"a": {"b": "\u00e9\U0001f600"}}, 2**70])
async def test_user_info_may_be_any_json(site, room, info):
    assert members(await site.subscriber(room, "7", info)) == {"7": info}


async def test_a_user_id_is_any_text(site, api, room):
    user_id = 'Zo\u00eb "z" <z@example.com>'
    assert members(await site.subscriber(room, user_id)) == {user_id: None}
    assert await api.get(f"channels/{room}/users") == {"users": [{"id": user_id}]}


async def test_channel_data_is_checked_exactly_as_it_was_signed(site, room):
    client, channel_data = await site.connect(), '{ "user_id" :\t"7" }'
    auth = client.app.auth(client.socket_id, room, '{"user_id":"7"}')
    await client.send("pusher:subscribe", {"channel": room, "channel_data": channel_data, "auth": auth})
    assert SUBSCRIBED not in [message.event for message in await client.take(2)]
    await client.subscribe(room, channel_data=channel_data)


@pytest.mark.parametrize(
    "channel_data",
    [
        "",
        "nonsense",
        "[]",
        "{}",
        '{"user_id":null}',
        '{"user_id":""}',
        '{"user_id":true}',
        '{"user_id":{}}',
        pytest.param(json.dumps({"user_id": "7", "user_info": "x" * 11_000}), id="too-large"),
        pytest.param('{"user_id":"7","user_info":' + "[" * 4000 + "]" * 4000 + "}", id="too-deep"),
    ],
)
async def test_signed_but_unusable_member_data_is_refused(site, api, room, channel_data):
    client = await site.connect()
    await client.send("pusher:subscribe", client.subscription(room, channel_data=channel_data))
    assert {message.event for message in await client.take(2)} == {
        "pusher:error",
        "pusher:subscription_error",
    }
    assert await api.get(f"channels/{room}/users") == {"users": []}


async def test_a_signed_in_user_joins_as_itself_unless_channel_data_says_otherwise(site, room, name):
    client = await site.connect()
    await client.signin(name, user_info={"from": "sign-in"})
    assert (await client.subscribe(room)).payload["presence"]["hash"] == {name: {"from": "sign-in"}}
    assert (await client.subscribe(f"{room}-2", "alias")).payload["presence"]["ids"] == ["alias"]


async def test_a_full_channel_takes_no_new_member_but_more_sockets_of_its_own(site, room):
    for user_id in ("ann", "bob", "bob"):
        await site.subscriber(room, user_id, app="small")
    late = await site.connect("small")
    await late.send("pusher:subscribe", late.subscription(room, "cy"))
    assert {message.event for message in await late.take(2)} == {"pusher:error", "pusher:subscription_error"}


async def test_there_is_no_cap_of_100_members(site, room):
    for n in range(120):
        last = await site.subscriber(room, n, raw=True)
    assert members(last).keys() == {str(n) for n in range(120)}


async def test_members_who_join_at_once_each_learn_of_every_other_once(site, room):
    clients = [await site.connect() for _ in range(20)]
    for n, client in enumerate(clients):
        await client.send("pusher:subscribe", client.subscription(room, n))
    known = [(await client.expect(SUBSCRIBED)).payload["presence"]["ids"] for client in clients]
    await site.api().publish(room, "end")
    for client, ids in zip(clients, known, strict=True):
        ids += [message.payload["user_id"] for message in await client.until("end")]
        assert sorted(map(int, ids)) == list(range(20))


async def test_a_members_info_can_change_by_its_own_socket_or_by_the_api(site, api, name):
    room, updated = f"presence-{name}", "pusher_internal:member_updated"
    ann, bob = await site.subscriber(room, "ann", {"mood": 1}), await site.subscriber(room, "bob")
    await ann.send("pusher:update_member", ann.subscription(room, "ann", {"mood": 2}))
    assert (await bob.expect(updated)).payload == {"user_id": "ann", "user_info": {"mood": 2}}
    await api.post(f"channels/{room}/users/ann", {"user_info": {"mood": 3}})
    assert (await bob.expect(updated)).payload["user_info"] == {"mood": 3}
    late = await site.subscriber(room, "cy")
    assert late.acknowledgement.payload["presence"]["hash"]["ann"] == {"mood": 3}
    assert (await api.request("POST", f"channels/{room}/users/dan", {"user_info": {}})).status == 404


async def test_only_a_signature_for_the_same_member_changes_its_info(site, name):
    room = f"presence-{name}"
    ann, bob = await site.subscriber(room, "ann", 1), await site.subscriber(room, "bob", 1)
    forged = bob.subscription(room, "bob", 1) | {"channel_data": '{"user_id":"bob","user_info":2}'}
    for data in (bob.subscription(room, "ann", 2), forged):
        await bob.send("pusher:update_member", data)
        await bob.expect("pusher:error")
    assert [each.event for each in await site.received(ann, room)] == ["pusher_internal:member_added"]
