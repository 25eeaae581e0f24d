"""Two real builds, upgraded and rolled back under pusher-js clients, half of them on wss through nginx."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.packaging.builds import Environment, build_wheel
from tests.sdks.backend import Backend, python_sdk
from tests.sdks.tab import Tab
from tests.support.browser import browser, page  # noqa: F401
from tests.support.nginx import nginx

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

OLD, NEW = "1.0.0", "1.1.0"
ROOM = "presence-room"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    return {version: build_wheel(tmp_path_factory.mktemp("source"), version) for version in (OLD, NEW)}


@pytest.fixture
def undisturbed(page):  # noqa: F811
    """Within `with undisturbed(server)`, events flow to clients that must notice nothing."""

    @contextmanager
    def undisturbed(server):
        with Backend() as backend, nginx(server.port) as tls_port, ThreadPoolExecutor() as pool:
            tab, sdk, done = Tab(page, backend), python_sdk(server.port), threading.Event()
            clients = [tab.connect(f"plain{n}", server.port) for n in range(3)]
            clients += [tab.connect(f"tls{n}", tls_port, forceTLS=True) for n in range(3)]
            for client in clients:
                client.join(ROOM)
                client.sign_in()

            def publish():
                number = 0
                while not done.wait(0.02):
                    sdk.trigger(ROOM, "n", str(number))
                    number += 1
                return number

            publisher = pool.submit(publish)
            try:
                clients[0].wait(f"{ROOM} n")
                yield
            finally:
                done.set()
            last = publisher.result()
            sdk.trigger(ROOM, "n", str(last))
            for later, client in enumerate(reversed(clients)):
                assert client.through(f"{ROOM} n", last) == list(range(last + 1))
                assert client.seen("states") == ["connected"]
                assert len(client.seen(f"{ROOM} pusher:member_added")) == later
                assert client.seen(f"{ROOM} pusher:member_removed") == []
                sdk.send_to_user(client.name, "still", "1")
                client.wait("user still")

    return undisturbed


def upgrade(server, old, new):
    report = server.upgrade()
    assert (report["from_version"], report["to_version"]) == (old, new)
    assert report["connections"] >= 6
    assert server.status()["version"] == server.worker_stats()["version"] == new


def test_switching_a_symlink_upgrades_and_rolls_back(wheels, undisturbed, serve, tmp_path):
    for version, wheel in wheels.items():
        Environment(tmp_path / version).install_alone(wheel)
    current = tmp_path / "current"

    def switch(version):
        (tmp_path / "next").symlink_to(version)
        (tmp_path / "next").replace(current)

    switch(OLD)
    server = serve(command=[current / "bin/keepwire"])
    with undisturbed(server):
        for old, new in [(OLD, NEW), (NEW, OLD), (OLD, NEW)]:
            switch(new)
            upgrade(server, old, new)
        shutil.rmtree(tmp_path / OLD)
        upgrade(server, NEW, NEW)
        assert server.stats()

    keeper = psutil.Process(server.process.pid)
    for process in (keeper, psutil.Process(server.worker_pid), psutil.Process(server.child_pid("console"))):
        assert not [mapped.path for mapped in process.memory_maps() if str(tmp_path / OLD) in mapped.path]
    assert server.status()["restarts"] == 0


def test_pip_install_in_place_upgrades_and_rolls_back(wheels, undisturbed, serve, tmp_path):
    environment = Environment(tmp_path / "venv").install_alone(wheels[OLD])
    server = serve(command=[environment.keepwire])
    with undisturbed(server):
        for old, new in [(OLD, NEW), (NEW, OLD)]:
            environment.install_alone(wheels[new])
            upgrade(server, old, new)
    assert server.status()["restarts"] == 0
