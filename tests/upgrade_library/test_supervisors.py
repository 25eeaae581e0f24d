import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from keepwire.system.systemd import activated_sockets, watchdog_interval
from keepwire.upgrade import notify
from tests.support.waiting import PATIENCE, wait_until
from tests.upgrade_library.harness import CLI, HERE, children, echo_load, facts, process_state, write_settings

NAMESPACE = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]


@pytest.fixture
def pid_namespace():
    for command in (NAMESPACE, ["unshare", *NAMESPACE[3:]]):
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    pytest.skip("PID namespaces are not allowed here")


@pytest.mark.slow
def test_systemd_hears_of_a_start_a_failure_an_upgrade_and_a_stop_in_order(threaded, systemd):
    service = threaded(env=systemd.env)
    old = service.first_pid
    assert systemd.next() == (old, {"READY": "1"})

    def reload():
        signalled = time.monotonic_ns() // 1000
        os.kill(old, signal.SIGHUP)
        reloading = systemd.next_from(old)
        assert (reloading["RELOADING"], int(reloading["MONOTONIC_USEC"]) >= signalled) == ("1", True)
        assert int(systemd.next_from(old)["EXTEND_TIMEOUT_USEC"]) > 60e6
        return systemd.next_from(old)

    service.configure(**{"raise": "bad\nMAINPID=1"})
    status = "Upgrade failed: the new process failed: ValueError: bad MAINPID=1"
    assert reload() == {"READY": "1", "STATUS": status}
    service.configure()
    announcement, new = reload(), service.pid
    assert announcement == {"MAINPID": str(new), "READY": "1", "STATUS": ""}
    assert service.process.wait(PATIENCE) == 0
    os.kill(new, signal.SIGTERM)
    while "STOPPING" not in (message := systemd.next())[1]:
        pass
    assert message == (new, {"STOPPING": "1"})


def test_a_partial_stop_tells_systemd_nothing_and_leaves_the_files(threaded, systemd, tmp_path):
    service = threaded(env=systemd.env)
    service.process.send_signal(signal.SIGUSR2)
    assert service.process.wait(PATIENCE) == 0
    assert "was partly stopped" in service.log
    assert systemd.next()[1] == {"READY": "1"}
    systemd.sock.setblocking(False)
    with pytest.raises(BlockingIOError):
        systemd.next()
    assert (tmp_path / "packets").is_socket()


def test_the_new_process_feeds_the_watchdog(threaded, systemd):
    own_pid = ["sh", "-c", 'WATCHDOG_PID=$$ exec "$@"', "sh"]
    service = threaded(under=own_pid, env=systemd.env | {"WATCHDOG_USEC": "200000"})
    wait_until(lambda: "WATCHDOG" in systemd.next_from(service.first_pid))
    new = service.upgrade()["pid"]
    wait_until(lambda: "WATCHDOG" in systemd.next_from(new))


def test_activated_sockets_are_found_by_name_and_address_through_upgrades(launch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(str(tmp_path / "unit"))
        unix.listen()
        port, fds = tcp.getsockname()[1], [tcp.fileno(), unix.fileno()]
        write_settings(tmp_path, {"port": port, "unix": ["unit"]})
        activate = (
            f"import fcntl, os, sys; copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 9) for fd in {fds}];"
            "[os.dup2(fd, 3 + index) for index, fd in enumerate(copies)];"
            "os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS='2', LISTEN_FDNAMES='web:local');"
            "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
        )
        service = launch(
            [sys.executable, "-c", activate, HERE / "servers" / "threaded.py", tmp_path], pass_fds=fds
        )
        new = service.upgrade()["pid"]
        found = facts(service)
        assert (found["pid"], found["activated"], found["inodes"][0]) == (
            new,
            [port],
            os.fstat(fds[0]).st_ino,
        )
        service.ask("stop")
        wait_until(lambda: not (tmp_path / "pid").exists())
        assert (tmp_path / "unit").is_socket()


def test_variables_meant_for_another_process_are_ignored(monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "3000000")
    assert watchdog_interval() == 1.5
    for variable, value in {
        "WATCHDOG_PID": os.getppid(),
        "LISTEN_PID": os.getppid(),
        "LISTEN_FDS": 1,
    }.items():
        monkeypatch.setenv(variable, str(value))
    assert (watchdog_interval(), activated_sockets(), os.environ.get("LISTEN_FDS")) == (None, [], None)


def test_notifying_survives_a_missing_socket_and_a_full_one(monkeypatch, systemd, tmp_path):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "missing"))
    notify("STATUS=lost")
    monkeypatch.setenv("NOTIFY_SOCKET", systemd.env["NOTIFY_SOCKET"])
    for number in range(2000):
        notify(f"STATUS={number}")
    assert systemd.next()[1] == {"STATUS": "0"}


@pytest.mark.slow
def test_the_keeper_follows_upgrades_forwards_signals_and_reaps(threaded, tmp_path):
    service = threaded(under=[*CLI, "keep"])
    for _ in range(2):
        old = service.pid
        service.process.send_signal(signal.SIGHUP)
        wait_until(lambda: process_state(old) is None)  # noqa: B023
    service.configure(exit=3)
    assert "status 3" in service.ask("upgrade")["error"]
    assert service.process.poll() is None
    service.process.terminate()
    assert service.process.wait(PATIENCE) == 0
    assert not (tmp_path / "pid").exists()


@pytest.mark.slow
def test_connections_survive_upgrades_with_the_keeper_as_pid_1(faulty, pid_namespace):
    service = faulty(under=[*pid_namespace, *CLI, "keep"])
    assert service.first_pid == 2
    with echo_load(service):
        for _ in range(2):
            assert service.upgrade()["moved"] >= 5
    [keeper] = children(service.process.pid)
    os.kill(keeper, signal.SIGTERM)
    assert service.process.wait(PATIENCE) == 0


def test_a_server_that_is_pid_1_refuses_to_upgrade(faulty, pid_namespace):
    assert "under the keeper" in faulty(under=pid_namespace).ask("upgrade")["error"]


@pytest.mark.parametrize(
    ("command", "status", "error"),
    [(["sh", "-c", "exit 7"], 7, ""), (["no-such-program"], 1, "error: cannot start no-such-program")],
)
def test_the_keeper_exits_as_its_program_does(command, status, error):
    result = subprocess.run([*CLI, "keep", *command], capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr.startswith(error)) == (status, True)
