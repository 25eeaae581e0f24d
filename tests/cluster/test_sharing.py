"""What healthy nodes share. tests/behaviour also runs all of Pusher's protocol on two nodes."""

import asyncio
from contextlib import ExitStack, closing

import pytest
from msgspec import msgpack
from redis.crc import key_slot

from keepwire.settings.server import Settings
from keepwire.tenants.registry import Registry
from tests.cluster.rig import DEAD, HISTORY, Cluster, received, start_together, users
from tests.support.api import App
from tests.support.client import RawSocket, handshake
from tests.support.redis import Redis
from tests.support.server import APP
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
FULL, SHOP, BLOG, RATED = map(App.numbered, range(3, 7))
BRACED = App("}a{b}:", "key7", "secret7x")


@pytest.fixture(scope="module")
def running():
    apps = [
        FULL.config(max_connections=10),
        SHOP.config(account="acme"),
        BLOG.config(account="acme"),
        RATED.config(publish_rate="20/h"),
        BRACED.config(channels=HISTORY, subscription_count=True, publish_rate="99/s", address_rate="99/s"),
    ]
    plans, accounts = [{"name": "ten", "max_connections": 10}], [{"name": "acme", "plan": "ten"}]
    with Cluster({}, {}, apps=apps, plans=plans, accounts=accounts) as cluster:
        yield cluster


async def test_a_node_receives_only_the_channels_that_it_has_subscribers_for(cluster, join, name):
    one, two = cluster.nodes

    def listening():
        return cluster.redis.client.pubsub_numsub(f"kw:{{1}}:0:{name}")[0][1]

    await join(two, f"other-{name}")
    first, second = await join(one, name), await join(one, name)
    assert (listening(), cluster.redis.client.pubsub_numpat()) == (1, 0)
    third = await join(two, name)
    assert listening() == 2
    for client in (first, second, third):
        await client.close()
    await eventually(lambda: listening() == 0)


async def test_an_event_published_right_after_the_acknowledgement_arrives(cluster, connect, name):
    one, two = cluster.nodes
    client = await connect(one)
    for number in range(20):
        await client.subscribe(f"{name}-{number}")
        await two.api().publish(f"{name}-{number}", "first")
        await client.expect("first")


async def test_a_client_resumes_on_a_node_that_never_had_the_channel(cluster, join, name):
    (one, two), channel = cluster.nodes, f"kept-{name}"
    client = await join(one, channel)
    await client.close()
    for number in range(6):
        await cluster.nodes[number % 2].api().publish(channel, data=str(number))
    client = await join(two, channel, resume={"epoch": client.ack["epoch"], "seq": 2})
    assert client.ack["recovered"]
    assert [(m["seq"], m.payload) for m in await received(one, client, channel)] == [
        (n + 1, n) for n in range(2, 6)
    ]


@pytest.mark.parametrize("apps", [[FULL], [SHOP, BLOG]], ids=["app", "plan"])
async def test_nodes_that_race_for_the_last_connections_never_exceed_a_quota(cluster, open_socket, apps):
    async def shake_hands(number):
        socket = await open_socket(cluster.nodes[number % 2])
        await socket.write(handshake(apps[number // 2 % len(apps)]))
        return socket, (await socket.response()).status

    for _ in range(3):
        answers = await asyncio.gather(*map(shake_hands, range(40)))
        assert [status for _, status in answers].count(101) <= 10
        # A seat that is only being asked for counts too, so the race may have left some free.
        answers += [await shake_hands(number) for number in range(12)]
        assert sorted(status for _, status in answers) == [101] * 10 + [429] * 42
        for socket, _ in answers:
            socket.abort()
        await eventually(lambda: not cluster.redis.client.exists("kw:{:nodes}:seats"))


async def test_nodes_that_race_share_one_rate_in_a_key_that_expires(cluster):
    answers = await asyncio.gather(*(cluster.nodes[n % 2].api(RATED).try_publish("a") for n in range(50)))
    assert sorted(answer.status for answer in answers) == [200] * 20 + [429] * 30
    key = f"kw:{{:limits}}:3600:publish:app:{RATED.id}"
    assert cluster.redis.client.zcard(key) == 20
    assert 3500 < cluster.redis.client.ttl(key) <= 3601


async def test_an_idempotency_key_that_reaches_two_nodes_at_once_publishes_once(cluster, join, name):
    client = await join(cluster.nodes[0], name)
    headers = {"Idempotency-Key": name}
    await asyncio.gather(*(node.api().publish(name, headers=headers) for node in cluster.nodes * 3))
    assert len(await received(cluster.nodes[1], client, name)) == 1


async def test_each_webhook_is_sent_once_for_the_cluster(cluster, join, name):
    room = f"presence-cache-{name}"
    clients = await asyncio.gather(*(join(node, room, user) for node in cluster.nodes for user in "ab"))
    await clients[0].send("client-wave", channel=room)
    await clients[-1].until("client-wave")
    await asyncio.gather(*(client.close() for client in clients))
    await eventually(lambda: not cluster.redis.client.hexists("kw:{1}:channels", room))
    hooks = await cluster.webhooks(room)
    assert "cache_miss" in hooks  # It is sent again after a second.
    assert [hook for hook in hooks if hook != "cache_miss"] == [
        "channel_occupied",
        "channel_vacated",
        "client_event a",
        *("member_added a", "member_added b", "member_removed a", "member_removed b"),
    ]


async def test_a_member_who_comes_straight_back_on_another_node_causes_no_webhook(
    cluster, join, connect, name
):
    (one, two), room = cluster.nodes, f"presence-{name}"
    before, after = await join(one, room, "ann"), await connect(two)
    await before.unsubscribe(room)
    await eventually(lambda: not cluster.redis.client.hexists("kw:{1}:channels", room))
    await after.subscribe(room, "ann")
    assert await cluster.webhooks(room) == ["channel_occupied", "member_added ann"]


async def test_an_unknown_message_is_counted_and_passed_over(cluster, join, name):
    node = cluster.nodes[0]
    client, before = await join(node, name), node.worker_stats()["counters"]
    event = f'{{"event":"known","channel":"{name}","data":""}}'
    for message in (
        msgpack.encode(["event/2", {"new": "shape"}]),
        b"\xc1 not MessagePack",
        b"\x92\xa9removed/1\xa1\xff",
        msgpack.encode(["event/1", "known", "", event, "a field from a later release"]),
    ):
        cluster.redis.client.publish(f"kw:{{1}}:0:{name}", message)
    await client.expect("known")
    after = node.worker_stats()["counters"]
    assert after["unknown_cluster_messages"] - before["unknown_cluster_messages"] == 3
    assert after["redis_outages"] == before["redis_outages"]


async def test_a_later_releases_node_can_be_buried_though_it_holds_unknown_things(cluster, name):
    redis, later = cluster.redis.client, "later/worker-0/0"
    redis.hset(f"kw:{{1}}:node:{later}", mapping={"": 0, f"x{name}": 1})
    redis.zadd("kw:{1}:due", {f"x{name}": 0})
    redis.sadd(f"kw:{{:nodes}}:apps:{later}", APP.id)
    names = cluster.names()
    redis.zadd(DEAD, {later: 0})
    await eventually(lambda: not redis.exists(DEAD))
    assert await cluster.webhooks(name) == []
    assert cluster.names() == names


async def test_an_app_that_moves_to_another_account_takes_its_connections_along(cluster, connect):
    (one, two), apps = cluster.nodes, cluster.nodes[0].config["apps"]
    for _ in range(10):
        await connect(one, SHOP)
    one.configure(apps=[SHOP.config() if app["id"] == SHOP.id else app for app in apps])
    await asyncio.to_thread(one.upgrade)

    async def has_room():
        async with await RawSocket.connect(two.address, BLOG):
            return True

    try:
        await eventually(has_room)
    finally:
        one.configure(apps=apps)
        await asyncio.to_thread(one.upgrade)


async def test_all_that_a_script_touches_is_in_the_slot_of_the_key_that_it_declares(cluster, join, name):
    node, redis = cluster.nodes[0], cluster.redis.client
    api, room = node.api(BRACED), f"presence-cache-short-{name}"
    with redis.monitor() as monitor:
        client = await join(node, room, "ann", app=BRACED)
        await client.until("pusher:cache_miss")
        await client.signin("ann", watchlist=["bob"])
        await join(node, name, app=BRACED)
        for number in range(25):
            await api.publish([room, name], headers={"Idempotency-Key": str(number)})
        for path in ("channels", "stats", f"channels/{room}/users", f"channels/{room}/history"):
            await api.get(path)
        names = cluster.names()
        for link in cluster.links:
            link.cut()
        await cluster.until_all_renamed(names)
        redis.echo("the end")
        slots, touched = set(), set()
        while (seen := monitor.next_command())["command"] != "ECHO the end":
            command, *words = seen["command"].split(" ")
            if command == "EVALSHA":
                slots = {key_slot(key.encode()) for key in words[2 : 2 + int(words[1])]}
            elif seen["client_type"] == "lua" and words:
                assert {key_slot(words[0].encode())} == slots, seen
                touched.add(words[0].partition("}:")[2].partition(":")[0])
    assert touched >= {
        "leases",
        "seats",
        "dead",
        "node",
        "members",
        "users",
        "events",
        "head",
        "cache",
        "key",
    }


async def test_a_node_that_stops_leaves_its_last_webhooks_to_another(cluster, join, name):
    (one, two), room = cluster.nodes, f"presence-{name}"
    two.kill()
    await cluster.heal()  # So it has never heard of the app.
    await join(one, room, "ann")
    assert await asyncio.to_thread(one.stop) == 0
    await eventually(lambda: {"name": "channel_vacated", "channel": room} in cluster.backend.events)
    assert await users(two, room) == []
    assert (await cluster.webhooks(room, [two])).count("member_removed ann") == 1
    assert two.worker_stats()["counters"]["buried_nodes"] == 0


async def test_nodes_that_start_together_on_postgresql_share_apps_and_a_plans_messages(
    database_url, join, tmp_path
):
    with ExitStack() as stack:
        config = {"redis": stack.enter_context(Redis()).url, "database": database_url}
        one, two = start_together(stack, [config, config])
        store = stack.enter_context(closing(Registry(Settings(data_dir=tmp_path, database=database_url))))
        store.create_plan({"name": "small", "messages_per_day": 12}, actor="test")
        store.create_account({"name": "acme", "plan": "small"}, actor="test")
        made = store.create_app({"account": "acme"}, actor="test")
        app = App(made.id, made.key, made.secret)

        async def all_answer(cause):
            # An event that is too large is never counted, so asking uses up nothing.
            answers = [await node.api(app).try_publish("a", data="x" * 110_000) for node in (one, two)]
            return all((answer.cause or "").endswith(cause) for answer in answers)

        await eventually(lambda: all_answer("too_large"))
        clients = [await join(node, "news", app=app) for node in (one, two)]
        for node in (one, two) * 2:
            await node.api(app).publish("news")
        for client in clients:
            await client.take(4)
        await eventually(lambda: all_answer("message_quota"))
        await eventually(lambda: sum(row.amounts["messages"] for row in store.usage(account="acme")) == 12)
        assert (await one.api(APP).try_publish("news")).status == 200
