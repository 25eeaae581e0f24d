"""The upgrade command, and the places where a server runs."""

import asyncio
import os
import re
import shutil
import signal
import sysconfig
import venv
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.node.crowd import CONFIG, crowd
from tests.node.namespaces import unshare
from tests.support.server import Server, is_alive
from tests.support.services import require
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def descriptors(server):
    """The least of many counts, since a question on a control socket holds one for a moment."""
    processes = [psutil.Process(pid) for pid in (server.process.pid, server.worker_pid)]
    return [min(process.num_fds() for _ in range(2000)) for process in processes]


async def test_upgrades_by_command_and_by_sighup_replace_every_child_and_leak_nothing(serve, connect):
    server = serve(CONFIG)
    before, open_before = server.status(), descriptors(server)
    async with crowd(server, idle=600):
        report = await asyncio.to_thread(server.upgrade)
        server.process.send_signal(signal.SIGHUP)
        await eventually(lambda: server.status()["upgrades"] == 2, 60)

    assert report["from_version"] == report["to_version"] == before["version"]
    assert 606 <= report["connections"] <= 608 and report["pause_ms"] > 0
    after = server.status()
    assert (after["pid"], after["addresses"], after["restarts"]) == (before["pid"], before["addresses"], 0)
    children = {child.pid for child in psutil.Process(after["pid"]).children()}
    assert children == {child["pid"] for child in after["children"]}
    assert not any(is_alive(child["pid"]) for child in before["children"])
    await eventually(lambda: descriptors(server) == open_before)

    client = await connect(server)
    os.kill(server.worker_pid, signal.SIGKILL)
    await client.closed()
    assert await (await connect(server)).sync() == [], "the new keeper must restart children too"
    assert await asyncio.to_thread(server.stop) == 0


def install(release, version):
    """An environment with its own copy of keepwire, which borrows the libraries of ours."""
    venv.create(release, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": release}))
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    source = Path(find_spec("keepwire").origin).parent
    shutil.rmtree(packages / "keepwire", ignore_errors=True)
    with (shutil.copytree(source, packages / "keepwire") / "__init__.py").open("a") as init:
        init.write(f"\n__version__ = {version!r}\n")
    script = release / "bin" / "keepwire"
    script.write_text(f"#!{release}/bin/python\nfrom keepwire.cli import main\nmain()\n")
    script.chmod(0o755)


async def test_new_code_is_found_in_place_or_through_a_link_and_the_old_can_be_deleted(serve, tmp_path):
    old, new, current = tmp_path / "old", tmp_path / "new", tmp_path / "current"
    install(old, "1.0")
    current.symlink_to(old)
    server = serve(CONFIG, command=[current / "bin" / "keepwire"])
    async with crowd(server):
        await asyncio.to_thread(install, new, "2.0")
        current.unlink()
        current.symlink_to(new)
        words = (await asyncio.to_thread(server.cli, "upgrade")).stdout
        assert re.search(r"from 1\.0 to 2\.0 .*\nConnections moved: \d+, with a pause of \d+ ms", words)

        shutil.rmtree(old)
        for process in (keeper := psutil.Process(server.process.pid), *keeper.children()):
            assert process.cmdline()[0].startswith(str(new))
        await asyncio.to_thread(install, new, "3.0")
        report = await asyncio.to_thread(server.upgrade)
    assert (report["from_version"], report["to_version"]) == ("2.0", "3.0")
    assert server.status()["version"] == server.worker_stats()["version"] == "3.0"


async def test_an_ordinary_user_with_few_descriptors_can_upgrade_a_nearly_full_server():
    """Descriptors in flight count against the limit too, but not for root."""
    wrapper = [require("prlimit"), "--nofile=700:700"]
    if os.geteuid() == 0:  # It keeps the right to read, since this interpreter may lie in root's home.
        wrapper += [require("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"]
        wrapper += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        wrapper.append("--securebits=+no_setuid_fixup")  # Or access(2) would overlook that right.
    server = Server(CONFIG, wrapper=wrapper)
    server.folder.chmod(0o777)
    with server:
        assert psutil.Process(server.worker_pid).uids().effective != 0
        async with crowd(server, idle=570):
            assert (await asyncio.to_thread(server.upgrade))["connections"] > 570


def test_as_pid_1_serve_obeys_term_before_there_is_a_keeper():
    with closing(Server(wrapper=unshare("--pid", "--fork", "--mount-proc"))) as server:
        server.config_path.unlink()
        os.mkfifo(server.config_path)
        server.spawn()
        with server.config_path.open("w"):  # It opens once `serve` has begun to read it.
            psutil.Process(server.process.pid).children()[0].terminate()
            assert server.process.wait(20) == 128 + signal.SIGTERM


async def test_as_pid_1_the_keeper_upgrades_reaps_orphans_and_obeys_term(serve):
    server = serve(CONFIG, wrapper=unshare("--pid", "--fork", "--mount-proc", first="(sleep 0.1 &)"))
    [keeper] = psutil.Process(server.process.pid).children()
    async with crowd(server):
        keeper.send_signal(signal.SIGHUP)
        await eventually(lambda: server.status()["upgrades"] == 1, 60)
    status = server.status()
    assert (status["pid"], status["restarts"]) == (1, 0)
    assert len(keeper.children()) == len(status["children"])
    keeper.terminate()
    assert await asyncio.to_thread(server.process.wait, 20) == 0
