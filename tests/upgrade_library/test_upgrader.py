"""The life of a server that hands over its listeners and drains."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from keepwire.system.sockets import connect_unix
from keepwire.upgrade import AsyncUpgrader, Outcome, UpgradeError, Upgrader
from tests.support.waiting import PATIENCE, wait_until
from tests.upgrade_library.harness import CLI, HERE, Load, descriptors, facts, gone, say, write_settings

pytestmark = pytest.mark.slow

slow = pytest.mark.slow


def cli(*words):
    return subprocess.run([*CLI, *map(str, words)], capture_output=True, text=True, timeout=PATIENCE)


def test_the_new_process_gets_the_same_sockets_files_and_state(threaded, tmp_path):
    service = threaded(options={"version": "1", "formats": [1, 2], "env": {"EXTRA": "yes"}})
    old = facts(service, "count")
    assert (old["successor"], old["early"], old["configured"]) == (False, None, [["0.0.0.0", 0]])
    (tmp_path / "journal").rename(tmp_path / "rotated")
    service.configure(options={"version": "2", "formats": [2, 3]})
    report = service.upgrade()
    assert (report["old"]["version"], report["version"], report["prefix"]) == ("1", "2", sys.prefix)
    assert facts(service, "count") == old | {
        "pid": report["pid"],
        "count": 2,
        "format": 2,
        "successor": True,
        "early": f"early\nfrom {old['pid']}",
        "configured": [],
        "extra": "yes",
    }
    assert (tmp_path / "rotated").read_text() == f"{old['pid']}\n{report['pid']}\n"
    assert service.process.wait(PATIENCE) == 0
    assert (tmp_path / "pid").read_text() == f"{report['pid']}\n"


@slow
def test_a_signal_a_call_and_the_command_each_upgrade_without_refusing_a_client(threaded):
    service = threaded()
    with Load([lambda: facts(service)] * 2):
        service.process.send_signal(signal.SIGHUP)
        assert service.process.wait(PATIENCE) == 0
        called = facts(service, "upgrade")
        assert service.first_pid != called["pid"] != called["report"]["pid"]
        commanded = json.loads(cli("upgrade", service.control).stdout)
        assert commanded["old"]["pid"] == called["report"]["pid"]
    assert json.loads(cli("status", service.control).stdout)["pid"] == commanded["pid"]


@slow
def test_each_failure_is_named_and_changes_nothing(threaded, tmp_path):
    service = threaded(unix=["kept"])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for settings, reason in [
            ({"raise": "no such table"}, "the new process failed: ValueError: no such table"),
            ({"exit": 3}, "the new process exited with status 3 before it took over"),
            ({"options": {"formats": [7]}}, "the old process writes [1], the new one reads [7]"),
            ({"no hooks": True}, "this one has no restore() hook"),
            ({"port": port}, f"cannot listen on 127.0.0.1:{port}: Address already in use"),
        ]:
            service.configure(**settings)
            result = cli("upgrade", service.control)
            assert (result.returncode, reason in result.stderr) == (1, True), result.stderr
            assert reason in service.log.rpartition("hook saw: ")[2]
            assert facts(service)["pid"] == service.first_pid == int((tmp_path / "pid").read_text())
            assert (tmp_path / "kept").is_socket()


def test_a_missing_program_is_a_plain_failure_that_leaks_nothing(threaded, tmp_path):
    service = threaded(options={"command": [str(tmp_path / "deleted")]})
    before = descriptors(service.first_pid)
    assert service.ask("upgrade") == {"error": f"cannot start {tmp_path}/deleted: No such file or directory"}
    wait_until(lambda: descriptors(service.first_pid) <= before)


def test_upgrades_never_overlap(threaded, tmp_path):
    service = threaded()
    service.configure(gate=True)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(service.upgrade)
        wait_until(lambda: "at the gate" in service.log)
        assert service.ask("upgrade") == {"error": "another upgrade is in progress"}
        assert service.ask("status")["state"] == "upgrading"
        assert facts(service)["pid"] == service.first_pid
        (tmp_path / "gate").touch()
        assert first.result()["pid"] == service.pid


def test_a_stop_aborts_the_upgrade_and_leaves_nothing_behind(threaded, tmp_path):
    service = threaded(unix=["extra"])
    service.configure(gate=True)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(service.ask, "upgrade")
        wait_until(lambda: "at the gate" in service.log)
        service.process.terminate()
        assert answer.result() == {"error": "the server was stopped during the upgrade"}
    assert service.process.wait(PATIENCE) == 0
    assert gone(int((tmp_path / "journal").read_text().split()[1]))
    assert {path.name for path in tmp_path.iterdir()} == {"journal", "log", "settings.json"}


def test_a_start_that_hangs_can_be_interrupted(tmp_path):
    write_settings(tmp_path, {"gate": True})
    command = [sys.executable, HERE / "servers" / "threaded.py", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        process.terminate()
        assert process.wait(PATIENCE) == -signal.SIGTERM


def test_a_socket_that_the_new_process_does_not_want_is_closed_and_removed(threaded, tmp_path):
    service = threaded(unix=["kept", "dropped"])
    service.configure(unix=["kept"])
    new = service.upgrade()["pid"]
    assert service.process.wait(PATIENCE) == 0
    with connect_unix(tmp_path / "kept", PATIENCE) as sock:
        assert say(sock)["pid"] == new
    assert not (tmp_path / "dropped").exists()


@slow
def test_a_draining_process_blocks_no_upgrade_up_to_a_limit(threaded):
    service = threaded(options={"max_draining": 2})
    with service.connect() as first, ThreadPoolExecutor(1) as pool:
        say(first)
        second_pid = service.upgrade()["pid"]
        with service.connect() as second:
            assert say(first, "send")["pid"] == service.first_pid
            assert say(second, "receive")["received"] == f"from {service.first_pid}"
            assert say(first, "upgrade")["error"] == "this process is upgraded"
            service.upgrade()
            alone = pool.submit(facts, service, "await predecessors")
            assert service.ask("upgrade") == {"error": "too many earlier processes are still draining (2)"}
        wait_until(lambda: gone(second_pid))
        assert not alone.done()
        first.close()
        alone.result()
    assert service.process.wait(PATIENCE) == 0
    service.upgrade()


def test_a_drain_ends_at_its_time_limit(threaded):
    service = threaded(drain=0.1)
    with service.connect() as sock:
        say(sock)
        service.ask("stop")
        assert service.process.wait(PATIENCE) == 0
    assert "drained: False" in service.log


def test_a_drain_ends_when_the_new_process_crashes_so_that_the_supervisor_learns_of_it(threaded):
    service = threaded(under=[*CLI, "keep"])
    with service.connect() as sock:
        say(sock)
        os.kill(service.upgrade()["pid"], signal.SIGKILL)
        assert service.process.wait(PATIENCE) == 128 + signal.SIGKILL


def test_a_listener_can_serve_through_a_stop_until_the_drain_ends(threaded, tmp_path):
    service = threaded(unix=["health"])
    with service.connect() as sock:
        say(sock)
        assert cli("stop", service.control).returncode == 0
        with connect_unix(tmp_path / "health", PATIENCE) as probe:
            assert say(probe)["pid"] == service.first_pid
        assert service.ask("upgrade") == {"error": "this process is stopped"}
    assert service.process.wait(PATIENCE) == 0
    assert "drained: True" in service.log
    assert "no server is listening" in cli("status", service.control).stderr


def test_a_second_server_is_refused_and_removes_nothing(threaded, tmp_path):
    service = threaded()
    command = [sys.executable, HERE / "servers" / "threaded.py", tmp_path]
    second = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert "another process is listening there" in second.stderr
    assert service.pid == int((tmp_path / "pid").read_text())
    assert "unknown command 'dance'" in service.ask("dance")["error"]


def test_a_stub_binds_sockets_and_touches_nothing_else(tmp_path):
    handler, before = signal.getsignal(signal.SIGHUP), descriptors()
    with Upgrader(stub=True, pid_file=tmp_path / "pid", control_socket=tmp_path / "control") as upgrader:
        listener = upgrader.listen_tcp("127.0.0.1", 0)
        with pytest.raises(RuntimeError, match=r"call ready\(\) before accept\(\)"):
            next(upgrader.accept(listener))
        upgrader.ready()
        assert (signal.getsignal(signal.SIGHUP), list(tmp_path.iterdir())) == (handler, [])
        with pytest.raises(UpgradeError, match="stub"):
            upgrader.upgrade()
        with pytest.raises(UpgradeError, match="once"):
            upgrader.ready()
        upgrader.stop()
        assert (upgrader.wait(), list(upgrader.accept(listener))) == (Outcome.STOPPED, [])
    assert descriptors() <= before


async def test_cancelling_an_upgrade_kills_the_new_process_and_leaving_restores_the_signals(tmp_path):
    handler, before = signal.getsignal(signal.SIGHUP), descriptors()
    pid_file = tmp_path / "new"
    async with AsyncUpgrader(command=["sh", "-c", f"echo $$ > {pid_file}; exec sleep 60"]) as upgrader:
        with pytest.raises(UpgradeError, match="not ready yet"):
            await upgrader.upgrade()
        upgrader.ready()
        upgrade = asyncio.create_task(upgrader.upgrade())
        pid = int(await asyncio.to_thread(wait_until, lambda: pid_file.exists() and pid_file.read_text()))
        upgrade.cancel()
        await asyncio.wait([upgrade])
        assert (upgrade.cancelled(), gone(pid), upgrader.outcome) == (True, True, None)
    assert signal.getsignal(signal.SIGHUP) == handler
    assert descriptors() <= before


@pytest.mark.parametrize(
    "options", [{"command": "./server --port 1"}, {"timeout": 0}, {"formats": []}], ids=str
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Upgrader(**options)
