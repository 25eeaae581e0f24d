"""Two builds in containers that share only a network and a volume, under pusher-js in Chromium over wss."""

import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.holder.containers import ENVIRONMENT, KEEPWIRE, container, first_process
from tests.packaging.builds import build_wheel, run
from tests.sdks.backend import Backend, python_sdk
from tests.sdks.tab import Tab
from tests.support import tls
from tests.support.browser import browser, page  # noqa: F401
from tests.support.holder import Holder
from tests.support.proxy import Proxy
from tests.support.redis import Redis
from tests.support.server import APP, Server
from tests.support.waiting import PATIENCE, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
OLD, NEW = "1.0.0", "1.1.0"
ROOM = "presence-kept-room"


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    wheel = build_wheel(folder / "source", OLD)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", folder / OLD, wheel)
    shutil.copytree(folder / OLD, folder / NEW, ignore=shutil.ignore_patterns("__pycache__"))
    version = folder / NEW / "keepwire/__init__.py"
    version.write_text(version.read_text().replace(OLD, NEW))
    return folder


class Contained(Server):
    """Each start is in a new container, with a host name of its own."""

    def __init__(self, builds, config, **options):
        super().__init__(config | {"data_dir": "/data"}, command=[KEEPWIRE], env=ENVIRONMENT, **options)
        self.data_dir.mkdir(0o700)
        self._builds = builds

    def container(self, hostname, version):
        mounts = ["--bind", self.data_dir, "/data"]
        for path in (self.config_path, *self.config["tls_cert"], *self.config["tls_key"]):
            mounts += ["--ro-bind", path, path]
        return [*container(hostname, self._builds / version, self.folder), *mounts]

    def start_build(self, hostname, version, *args):
        self.wrapper, self.args = self.container(hostname, version), args
        self.start()
        assert (self.status()["pid"], self.status()["version"]) == (1, version)
        assert self.worker_stats()["version"] == version

    def stop(self):
        first_process(self.process).terminate()
        return self.process.wait(PATIENCE)


@contextmanager
def publishing(sdk):
    """Yields the numbers published so far. A publish that fails, fails the test."""
    done, numbers = threading.Event(), []

    def publish():
        while not done.wait(0.02):
            sdk.trigger(ROOM, "n", str(len(numbers)))
            numbers.append(len(numbers))

    with ThreadPoolExecutor() as pool:
        publisher = pool.submit(publish)
        try:
            yield numbers
        finally:
            done.set()
            publisher.result()


@pytest.mark.parametrize("broker", ["memory", "redis"])
def test_a_container_is_replaced_and_put_back_and_nobody_notices(builds, page, tmp_path, broker):  # noqa: F811
    with ExitStack() as stack:
        backend = stack.enter_context(Backend())
        hooks = [{"url": f"{backend.url}/webhook", "channels": [ROOM]}]
        app = APP.config(channels=[{"match": "*kept*", "history": 5000}], webhooks=hooks)
        config = {"apps": [app], "webhook_leave_delay": 0, "webhook_return_window": 0.1}
        config |= {"redis": stack.enter_context(Redis()).url} if broker == "redis" else {}
        server = Contained(builds, config | tls.certificate(tmp_path))
        stack.callback(server.close)
        stack.callback(lambda: print(server.logs[-20_000:]))
        as_outside = ["--bind", server.data_dir, server.data_dir]
        stack.enter_context(Holder(server, wrapper=[*server.container("holder", OLD), *as_outside]))
        server.start_build("first", OLD)

        def announced():
            events = [event for each in backend.webhooks for event in json.loads(each["body"])["events"]]
            return [event.get("user_id", event["name"]) for event in events]

        port, sdk, tab = (
            int(server.tls_address.rpartition(":")[2]),
            python_sdk(server.port),
            Tab(page, backend),
        )
        proxy = stack.enter_context(Proxy(port))
        page.add_script_tag(url=f"https://127.0.0.1:{port}/keepwire.js")
        clients = [tab.connect(name, port, forceTLS=True) for name in ("ann", "bob")]
        away = tab.connect("cat", proxy.port, forceTLS=True)
        for client in (*clients, away):
            client.run("Keepwire.recover(pusher, {onLoss: loss => note('losses', loss)})")
            client.join(ROOM)
        socket_ids = [client.socket_id for client in clients]
        proxy.stall()
        proxy.cut()
        wait_until(lambda: len(announced()) == 5)

        with publishing(sdk) as numbers:
            for arguments in [("second", NEW, "--verbose"), ("third", OLD)]:
                clients[0].wait(f"{ROOM} n", len(numbers) + 5)
                assert server.stop() == 0
                server.start_build(*arguments)
            clients[0].wait(f"{ROOM} n", len(numbers) + 5)
        assert sorted(each["id"] for each in sdk.users_info(ROOM)["users"]) == ["ann", "bob"]

        proxy.resume()  # This one gets all from history, across both replacements.
        for client in (*clients, away):
            assert client.through(f"{ROOM} n", numbers[-1]) == numbers
            assert client.seen("losses") == []
        for client, later in zip(clients, (["bob"], []), strict=True):
            added = client.wait(f"{ROOM} pusher:member_added", len(later) + 2)
            assert [each["id"] for each in added] == [*later, "cat", "cat"]
            assert [each["id"] for each in client.seen(f"{ROOM} pusher:member_removed")] == ["cat"]
            assert client.seen("states") == ["connected"]
        assert [client.socket_id for client in clients] == socket_ids
        wait_until(lambda: len(announced()) >= 6)
        assert announced() == ["channel_occupied", "ann", "bob", *["cat"] * 3]
        assert "Traceback" not in server.logs
