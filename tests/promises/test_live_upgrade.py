"""A released server upgrades to the working tree and rolls back, and its clients notice neither."""

import asyncio
import json
import sys
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import psutil
import pytest

from tests.cluster.rig import changes, received, until_ready, users
from tests.console.support import PASSWORD, client_of, ok
from tests.node.crowd import crowd
from tests.packaging.builds import Environment
from tests.support import tls
from tests.support.client import CONTINUATION, RawSocket, frame
from tests.support.redis import Redis
from tests.support.server import ADMIN_TOKEN, APP
from tests.support.services import free_port
from tests.support.waiting import eventually
from tests.tls.peer import TlsSocket

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

RELEASES = {"0.1.0": "4bc78c5"}
WORKING_TREE = Path(sys.prefix)
CONFIG = {
    "apps": [APP.config(channels=[{"match": "kept-*", "history": 100_000}])],
    # Clients stall on purpose, for as long as both upgrades take.
    "write_timeout": 300,
    "request_timeout": 300,
    "ping_interval": 300,
}


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("release")).install_commit(RELEASES[request.param]).folder


class Scenes:
    """Each scene is a generator that yields twice: for the upgrade, and then for the rollback.

    `node` is the server that changes. `peer` is another in its cluster, or else the same one.
    """

    def __init__(self, node, peer, connect, open_socket):
        self.node, self.peer, self.connect, self.open_socket = node, peer, connect, open_socket

    def all(self):
        return [
            self.presence(),
            self.sign_ins_and_watchlists(),
            self.history_and_a_replay_under_way(),
            self.a_stalled_client(),
            self.half_read_frames(),
            self.a_half_sent_request(),
        ]

    async def publish_large(self, channel, numbers):
        requests = [self.peer.api().publish_wire(channel, data=str(n).ljust(10_000)) for n in numbers]
        answers = await (await self.open_socket(self.peer)).pipeline(requests)
        assert {answer.status for answer in answers} == {200}

    async def presence(self):
        room, watcher = "presence-room", await self.connect(self.peer)
        await watcher.subscribe(room, "watcher")
        first_tab, second_tab, bob = [await self.connect(self.node) for _ in range(3)]
        for tab in (first_tab, second_tab):
            await tab.subscribe(room, "ann", {"name": "Ann"})
        assert changes([await watcher.next()]) == ["+ann"]
        yield
        await first_tab.close()
        members = (await bob.subscribe(room, "bob", {"name": "Bob"})).payload["presence"]["hash"]
        assert members == {"watcher": None, "ann": {"name": "Ann"}, "bob": {"name": "Bob"}}
        assert changes([await watcher.next(), await second_tab.next()]) == ["+bob", "+bob"]
        yield
        await second_tab.close()
        assert changes([await watcher.next(), await bob.next()]) == ["-ann", "-ann"]
        members = (await (await self.connect(self.node)).subscribe(room, "bob")).payload["presence"]["hash"]
        assert members == {"watcher": None, "bob": {"name": "Bob"}}
        assert await users(self.peer, room) == ["bob", "watcher"]
        assert await received(self.peer, watcher, room) == await bob.until("marker") == []

    async def sign_ins_and_watchlists(self):
        async def all_hear(name, user):
            for watcher in watchers:
                assert (await watcher.next()).payload == {"events": [{"name": name, "user_ids": [user]}]}

        watchers = [await self.connect(server) for server in (self.node, self.peer)]
        for number, watcher in enumerate(watchers):
            await watcher.signin(f"watcher-{number}", watchlist=["cy", "di"])
            await watcher.expect("pusher_internal:watchlist_events")
        cy, di = await self.connect(self.node), await self.connect(self.node)
        await cy.signin("cy", user_info={"name": "Cy"})
        await all_hear("online", "cy")
        yield
        assert (await cy.subscribe("presence-cy")).payload["presence"]["hash"] == {"cy": {"name": "Cy"}}
        await di.signin("di", user_info={"name": "Di"})
        await all_hear("online", "di")
        yield
        assert (await di.subscribe("presence-di")).payload["presence"]["hash"] == {"di": {"name": "Di"}}
        for user, client in (("cy", cy), ("di", di)):
            await self.peer.api().post(f"users/{user}/terminate_connections", {})
            assert await client.closed() == 4009
            await all_hear("offline", user)
        assert [await watcher.sync() for watcher in watchers] == [[], []]

    async def history_and_a_replay_under_way(self):
        async def begin_replay():
            client = await self.connect(self.node, raw=True, receive_buffer=4096)
            assert (await client.subscribe(feed, resume={"epoch": epoch, "seq": 0}))["recovered"]
            return client

        feed = "kept-replay"
        epoch = (await (await self.connect(self.node)).subscribe(feed))["epoch"]
        await self.publish_large(feed, range(1, 301))
        early = await begin_replay()
        yield
        await self.publish_large(feed, [301])
        start, later = await early.take(60), await begin_replay()
        yield
        await self.publish_large(feed, [302])
        last = await begin_replay()
        await self.peer.api().publish(feed, "end")
        for replay in (start + await early.until("end"), await later.until("end"), await last.until("end")):
            assert [(m["epoch"], m["seq"], m.payload) for m in replay] == [
                (epoch, n, n) for n in range(1, 303)
            ]

    async def a_stalled_client(self):
        def has_a_queue():
            slowest = self.node.ask_worker("slowest", app=APP.id)["connections"]
            return any(each["socket_id"] == client.socket_id and each["queued_bytes"] for each in slowest)

        client = await self.connect(self.node, raw=True, receive_buffer=4096)
        await client.subscribe("stalled")
        await self.publish_large("stalled", range(40))
        await eventually(has_a_queue)
        yield
        assert has_a_queue()
        start = await client.take(20)
        await self.publish_large("stalled", range(40, 60))
        yield
        assert has_a_queue()
        await self.publish_large("stalled", range(60, 70))
        assert [m.payload for m in start + await received(self.peer, client, "stalled")] == list(range(70))

    async def half_read_frames(self):
        """A fragmented message, cut at every byte for the upgrade and further on for the rollback."""
        wire = frame('{"event":', fin=False) + frame('"pusher:ping"}', CONTINUATION)
        cuts = [(await self.connect(self.node, raw=True), n, (n + len(wire)) // 2) for n in range(len(wire))]
        for client, first, _ in cuts:
            await client.write(wire[:first])
        yield
        for client, first, second in cuts:
            await client.write(wire[first:second])
        yield
        for client, _, second in cuts:
            await client.write(wire[second:])
            await client.expect("pusher:pong")
            assert await client.sync() == []

    async def a_half_sent_request(self):
        """Cut in its head and in its body, in each order of the two that can occur."""
        listener, wire = await self.connect(self.peer), self.node.api().publish_wire("halves", data="whole")
        await listener.subscribe("halves")
        cuts = [(await self.open_socket(self.node), *each) for each in ((10, 60), (60, -20), (-20, -5))]
        for back_end, first, _ in cuts:
            await back_end.write(wire[:first])
        yield
        for back_end, first, second in cuts:
            await back_end.write(wire[first:second])
        yield
        for back_end, _, second in cuts:
            await back_end.write(wire[second:])
            assert (await back_end.response()).status == 200
        assert [m["data"] for m in await received(self.node, listener, "halves")] == ["whole"] * len(cuts)

    @asynccontextmanager
    async def stream(self, source, destination, channel):
        """Numbered events flow from one server to a client of the other throughout the block."""
        reader, back_end = await self.connect(destination), await self.open_socket(source)
        await reader.subscribe(channel)
        sent, done = 0, False

        async def publish():
            nonlocal sent
            while not done:
                (answer,) = await back_end.pipeline([source.api().publish_wire(channel, data=str(sent))])
                assert answer.status == 200
                sent += 1
                await asyncio.sleep(0.01)  # The pace.

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(publish())
            await eventually(lambda: sent)
            yield
            done = True
        assert [m.payload for m in await received(source, reader, channel)] == list(range(sent))


def runs_from(server, folder):
    """The version cannot tell them apart: the working tree has the last release's until the next."""
    processes = [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children()]
    return {Path(process.cmdline()[0]).parents[1] for process in processes} == {folder.resolve()}


@pytest.mark.parametrize("layout", ["one node", "beside a released peer"])
async def test_an_upgrade_from_a_release_and_a_rollback_to_it_disturb_nobody(
    release, layout, serve, connect, open_socket, tmp_path
):
    current = tmp_path / "current"
    current.symlink_to(release)

    async def move_to(folder):
        current.unlink()
        current.symlink_to(folder)
        await asyncio.to_thread(node.upgrade)
        assert runs_from(node, folder)
        libraries = [mapped.path for mapped in psutil.Process(node.worker_pid).memory_maps()]
        assert any(path.startswith(str(release)) for path in libraries) == (folder == release)

    with ExitStack() as stack:
        if layout == "one node":
            node = peer = serve(CONFIG, command=[current / "bin/keepwire"])
        else:
            config = CONFIG | {"redis": stack.enter_context(Redis()).url}
            node, peer = (
                serve(config, console=False, command=[at / "bin/keepwire"]) for at in (current, release)
            )
            await until_ready(node, peer)
        assert runs_from(node, release)

        scenes = Scenes(node, peer, connect, open_socket)
        playing = scenes.all()
        async with crowd(node), scenes.stream(peer, node, "kept-in"), scenes.stream(node, peer, "out"):
            for folder in (WORKING_TREE, release):
                for scene in playing:
                    await anext(scene)
                await move_to(folder)
            for scene in playing:
                await anext(scene, None)

        assert node.status()["upgrades"] == 2
        for server in (node, peer):
            assert server.status()["restarts"] == 0
            assert "Traceback" not in server.logs


async def test_going_back_to_a_release_without_tls_waits_until_no_tls_connection_is_open(
    release, serve, connect, closing, tmp_path
):
    current, certificate = tmp_path / "current", tls.certificate(tmp_path)
    current.symlink_to(WORKING_TREE)
    node = serve(CONFIG | certificate, console=False, command=[current / "bin/keepwire"])
    plain = await connect(node)
    secure = await closing(TlsSocket(await RawSocket.open(node.tls_address))).join()

    async def move_to(folder, **settings):
        current.unlink()
        current.symlink_to(folder)
        node.configure(**settings)
        result = await asyncio.to_thread(node.cli, "upgrade", check=False)
        assert await plain.sync() == []
        return result.stderr if result.returncode else None

    assert "TLS connections are open" in await move_to(release, **dict.fromkeys(certificate))
    assert await secure.sync() == []
    secure.abort()
    await eventually(lambda: node.worker_stats()["sockets"] == 1)
    assert await move_to(release) is None
    with pytest.raises(ConnectionRefusedError):
        await RawSocket.open(node.tls_address)
    assert "cannot add a port for tls; restart" in await move_to(WORKING_TREE, **certificate)


def test_a_releases_commands_read_the_settings_that_the_working_tree_served_with(release, serve):
    server = serve(CONFIG | {"accounts": [{"name": "acme"}]}, console=False)
    server.stop()
    server.command = [release / "bin/keepwire"]
    assert [app["id"] for app in json.loads(server.cli("apps", "list", "--json").stdout)] == [APP.id]


@pytest.mark.parametrize("by", ["upgrade", "restart"])
async def test_pending_webhooks_pass_from_a_release_and_back_to_it(
    release, by, serve, connect, receiver, tmp_path
):
    current, receiver.status = tmp_path / "current", 500
    current.symlink_to(release)
    config = {"apps": [APP.config(webhooks=[{"url": receiver.url, "events": ["channel_occupied"]}])]}
    node = serve(config, console=False, command=[current / "bin/keepwire"])
    for channel, folder in (("released", WORKING_TREE), ("working", release)):
        await (await connect(node)).subscribe(channel)
        await eventually(lambda name=channel: any(c.events[0]["channel"] == name for c in receiver.calls))
        current.unlink()
        current.symlink_to(folder)
        for step in [node.upgrade] if by == "upgrade" else [node.stop, node.start]:
            await asyncio.to_thread(step)
        assert runs_from(node, folder)
    receiver.status = 200
    assert sorted(event["channel"] for event in await receiver.wait_for(2)) == ["released", "working"]
    assert len({call.id for call in receiver.calls}) == 2


async def test_a_release_passes_over_what_is_kept_for_selling_and_for_retries(
    release, serve, connect, tmp_path
):
    current = tmp_path / "current"
    current.symlink_to(WORKING_TREE)
    node = serve({"apps": None, "console_port": free_port()}, command=[current / "bin/keepwire"])
    plan = {"name": "small", "max_event_size": "1KB", "app_defaults": {"max_batch": 5}}
    webhook = {"url": "http://127.0.0.1:9/", "events": ["channel_occupied"]}  # Refused, as it is not public.

    def restart_as(folder):
        node.stop()
        current.unlink()
        current.symlink_to(folder)
        node.start()

    def deliveries():
        return [each["status"] for each in node.ask_worker("deliveries", app=APP.id).get("deliveries", ())]

    with client_of(node.console_address, ADMIN_TOKEN) as operator:
        ok(operator.post("plans", json=plan))
        ok(operator.post("accounts", json={"name": "acme", "plan": "small", "metadata": {"customer": "7"}}))
        ok(operator.post("apps", json=APP.config(account="acme", webhooks=[webhook])))
        secret = ok(operator.post("accounts/acme/invitation"))["secret"]
        await eventually(lambda: "error" not in node.ask_worker("slowest", app=APP.id))
        await (await connect(node, APP)).subscribe("news")
        await eventually(lambda: deliveries() == ["refused"])

        await asyncio.to_thread(restart_as, release)
        assert operator.post("session/link", json={"secret": secret}).status_code == 401
        ok(operator.patch("accounts/acme", json={"grace": "1d"}))
        ok(operator.get("tokens"))
        assert deliveries() == []

        await asyncio.to_thread(restart_as, WORKING_TREE)
        assert ok(operator.get("accounts/acme"))["metadata"] == {"customer": "7"}
        assert deliveries() == ["refused"]
        ok(
            operator.post(
                "session/invitation", json={"account": "acme", "secret": secret, "password": PASSWORD}
            )
        )
    assert "Traceback" not in node.logs
