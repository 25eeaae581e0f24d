"""Every kind of Redis, and every way to reach one."""

import asyncio
import subprocess
from contextlib import ExitStack

import pytest

from keepwire.broker.redis.location import Location, connect
from keepwire.broker.redis.names import LIMIT_SCRIPT
from keepwire.broker.redis.wire import Dialer, Failed
from tests.cluster.rig import GAP, HISTORY, changes, is_ready, received, start_together, until_ready, users
from tests.support.api import fetch
from tests.support.proxy import Proxy
from tests.support.redis import Redis
from tests.support.server import ADMIN_TOKEN, APP
from tests.support.services import free_port, from_conda_forge, require
from tests.support.waiting import eventually

slow = pytest.mark.slow
APPS = [APP.config(channels=HISTORY)]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Signed by itself, for 127.0.0.1, with its key in the same file."""
    path = tmp_path_factory.mktemp("tls") / "redis.pem"
    command = [require("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=redis"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", path, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    return path


def tls(certificate, port):
    return f"tls-port {port}", *(f"tls-{kind}-file {certificate}" for kind in ("cert", "key", "ca-cert"))


async def works(url):
    """With the workers' own connection, and with the ordinary client that the intake uses."""
    wire = await Dialer(url, LIMIT_SCRIPT).dial()
    await wire.ask("SET", "greeting", url)
    wire.drop("the test is over")
    async with connect(url) as client:
        return await client.get("greeting") == url.encode()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://cache", {"hosts": [("cache", 6379)], "db": 0, "tls": False, "password": None}),
        ("valkeys://u:p%40%2F@[::1]:7/3", {"hosts": [("::1", 7)], "db": 3, "tls": True, "password": "p@/"}),
        ("unix://:p@/run/r.sock?db=2", {"path": "/run/r.sock", "db": 2, "password": "p"}),
        (
            "redis+sentinel://a,[::1]:7/main/1",
            {"hosts": [("a", 26379), ("::1", 7)], "master": "main", "db": 1},
        ),
    ],
)
def test_each_form_of_url_is_understood(url, expected):
    assert {name: getattr(Location.parse(url), name) for name in expected} == expected


@pytest.mark.parametrize(
    "url",
    [
        "cache:6379",
        "http://:hunter2@cache",
        "redis://:hunter2@",
        "redis://:hunter2@cache:port",
        "redis://:hunter2@cache/one",
        "redis://:hunter2@cache/-1",
        "redis://:hunter2@one,two",
        "redis://:hun/ter2@cache",
        "redis://:p?hunter2=@cache",
        "redis://:p?hunter2=x@cache",
        "redis://:hunter2@cache?timeout=1",
        "redis://:hunter2@cache?ssl_ca_certs=ca.pem",
        "redis+sentinel://:hunter2@cache",
        "unix://",
    ],
)
def test_a_bad_url_is_explained_without_its_password(url):
    with pytest.raises(ValueError, match="expected") as error:
        Location.parse(url)
    assert "ter2" not in str(error.value)


async def test_a_password_a_user_and_a_unix_socket(stack):
    user = "user keepwire on >p@ss ~* &* +@all"
    redis = stack.enter_context(Redis(user, "unixsocket redis.sock", password="secret"))
    assert await works(f"{redis.url}/3")
    assert await works(f"redis://keepwire:p%40ss@127.0.0.1:{redis.port}")
    assert await works(f"unix://:secret@{redis.folder}/redis.sock")
    assert redis.client.info("keyspace").keys() == {"db0", "db3"}


async def test_tls_checks_the_servers_certificate_and_can_show_its_own(stack, certificate):
    stack.enter_context(Redis(*tls(certificate, port := free_port())))
    own = f"ssl_certfile={certificate}"
    assert await works(f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}&{own}")
    for url in (f"rediss://127.0.0.1:{port}?{own}", f"rediss://localhost:{port}?ssl_ca_certs={certificate}"):
        with pytest.raises(Failed, match="certificate verify failed"):
            await Dialer(url).dial()


@pytest.mark.parametrize(
    ("line", "found"),
    [("replicaof 127.0.0.1 {port}", "standalone replica"), ("cluster-enabled yes", "cluster")],
)
async def test_a_replica_or_a_redis_cluster_is_refused_by_name(stack, line, found):
    master = stack.enter_context(Redis())
    if master.client.config_get("cluster-port"):  # Before Redis 7 it is always 10,000 above the other.
        line += f"\ncluster-port {free_port()}"
    redis = stack.enter_context(Redis(line.format(port=master.port)))
    with pytest.raises(Failed, match=f"expected a standalone master, and found a {found}"):
        await Dialer(redis.url).dial()


@slow
async def test_a_wrong_password_is_logged_without_itself_and_the_node_keeps_trying(stack, serve):
    redis = stack.enter_context(Redis(password="another"))
    node = serve({"redis": f"redis://:hunter2@127.0.0.1:{redis.port}"}, console=False)
    assert not await is_ready(node)
    await eventually(lambda: "WRONGPASS" in node.logs)
    redis.client.config_set("requirepass", "hunter2")
    await until_ready(node)
    assert "hunter2" not in node.logs


@slow
async def test_two_nodes_on_valkey_over_tls_as_a_user_with_few_rights(stack, certificate, join):
    user = "user keepwire on >secret ~kw:* &kw:* +@all -@dangerous +info"
    program, port = from_conda_forge("valkey-server"), free_port()
    valkey = stack.enter_context(Redis(user, *tls(certificate, port), "tls-auth-clients no", program=program))
    url = f"valkeys://keepwire:secret@127.0.0.1:{port}/1?ssl_ca_certs={certificate}"
    one, two = start_together(stack, [{"redis": url, "apps": APPS}] * 2)
    room = "presence-cache-kept-room"
    await one.api().publish(room, "first")
    ann = await join(one, room, "ann")
    await ann.expect("first")
    bob = await join(two, room, "bob", resume={"epoch": ann.ack["epoch"], "seq": 0})
    assert (await bob.expect("first"))["seq"] == 1
    await asyncio.to_thread(one.upgrade)
    await bob.close()
    assert changes(await ann.take(2)) == ["+bob", "-bob"]
    assert await received(one, ann, room) == []
    assert two.stats()["totals"]["connections"] == 1
    assert valkey.client.acl_log() == []


async def test_sentinels_and_their_master_over_tls(stack, certificate):
    stack.enter_context(Redis(*tls(certificate, master := free_port()), password="secret"))
    watch = f"sentinel monitor main 127.0.0.1 {master} 1", "sentinel auth-pass main secret"
    lines = *tls(certificate, port := free_port()), "tls-replication yes", *watch
    stack.enter_context(Redis(*lines, args=["--sentinel"], password="watcher"))
    url = f"rediss+sentinel://:secret@127.0.0.1:{port}/main?sentinel_password=watcher&ssl_certfile={certificate}"
    assert await works(f"{url}&ssl_ca_certs={certificate}")
    with pytest.raises(Failed, match="certificate verify failed"):
        await Dialer(url).dial()
    with pytest.raises(Failed, match="invalid username-password"):
        await Dialer(f"{url}&ssl_ca_certs={certificate}".replace("watcher", "wrong")).dial()


@slow
@pytest.mark.parametrize("fate", ["killed", "cut off from the sentinels"])
async def test_nodes_follow_a_sentinel_failover(stack, join, fate):
    login = ("masterauth secret", "repl-diskless-sync-delay 0")
    master = stack.enter_context(Redis(*login, password="secret"))
    replica = stack.enter_context(Redis(*login, f"replicaof 127.0.0.1 {master.port}", password="secret"))
    await eventually(lambda: replica.client.info()["master_link_status"] == "up")
    watch = (
        f"monitor main 127.0.0.1 {master.port} 1",
        "auth-pass main secret",
        "down-after-milliseconds main 1500",
    )
    sentinel = stack.enter_context(
        Redis(*(f"sentinel {line}" for line in watch), args=["--sentinel"], password="watcher")
    )
    gone = stack.enter_context(Proxy(free_port()))
    url = f"redis+sentinel://:secret@127.0.0.1:{gone.port},127.0.0.1:{sentinel.port}/main?sentinel_password=watcher"
    one, two = start_together(stack, [{"redis": url, "apps": APPS}] * 2)
    await until_ready(one, two)
    assert await works(url)
    await join(two, "presence-room", "bob")
    ann, reader = await join(one, "presence-room", "ann"), await join(one, "kept-feed")
    await two.api().publish("kept-feed")
    before = await reader.next()
    await eventually(lambda: [each["flags"] for each in sentinel.client.sentinel_slaves("main")] == ["slave"])

    if fate == "killed":
        master.kill()
    else:  # It goes on serving the connections that it has.
        master.client.config_set("requirepass", "changed")
        for each in master.client.client_list():
            if each["name"].startswith("sentinel"):
                master.client.client_kill_filter(_id=each["id"])

    assert (await reader.expect(GAP))["epoch"] != before["epoch"]
    await eventually(lambda: sum(node.logs.count("joined the cluster") for node in (one, two)) >= 4)
    await until_ready(one, two)
    await two.api().publish("kept-feed", "after")
    assert (await reader.expect("after"))["seq"] == int(replica.client.hget("kw:{1}:head:kept-feed", "seq"))
    assert await users(two, "presence-room") == ["ann", "bob"]
    assert await received(two, ann, "presence-room") == []

    async def console_follows():
        answer = await fetch(
            two.console_address, "/stats", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}
        )
        return answer.json()["totals"]["connections"] == 3

    await eventually(console_follows)
