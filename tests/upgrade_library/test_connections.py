"""Live connections through upgrades that succeed, and through every way in which one can fail."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import keepwire.upgrade
from tests.support.waiting import PATIENCE, wait_until
from tests.upgrade_library.harness import (
    CLI,
    EXAMPLES,
    children,
    descriptors,
    echo_load,
    gone,
    process_state,
    receive,
)

pytestmark = pytest.mark.slow

KEEPER = [*CLI, "keep"]
BEFORE_THE_COMMIT = ["start", "greeted", "inherited", "snapshot received", "restored"]


def victim(service):
    file = service.folder / "victim"
    return int(wait_until(lambda: file.exists() and file.read_text()))


@contextlib.contextmanager
def upgrade_in_background(service):
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(service.ask, "upgrade")


def test_the_echo_example_keeps_every_byte_and_leaks_no_descriptor(launch, tmp_path):
    service = launch([sys.executable, EXAMPLES / "echo.py", 0, tmp_path / "control"])
    service.upgrade()
    baseline = descriptors(service.pid)
    with echo_load(service, streams=20) as load:
        for _ in range(8):
            answer = service.upgrade()
            assert answer["moved"] >= 21
            wait_until(lambda: gone(answer["old"]["pid"]))  # noqa: B023
            load.await_progress()
    wait_until(lambda: descriptors(answer["pid"]) <= baseline)


def test_connections_move_between_asyncio_and_uvloop(faulty):
    service = faulty()
    with echo_load(service):
        for uvloop in (True, True, False):
            service.configure(uvloop=uvloop)
            assert service.upgrade()["moved"] >= 5


def test_no_client_notices_a_new_process_that_is_killed_at_any_step(faulty):
    service = faulty()
    baseline = descriptors(service.first_pid)
    with echo_load(service) as load:
        for step in BEFORE_THE_COMMIT:
            service.configure(step=step, signal="SIGKILL")
            assert service.ask("upgrade") == {
                "error": "the new process was killed by SIGKILL before it took over"
            }
            assert process_state(victim(service)) is None
            load.await_progress()
    wait_until(lambda: descriptors(service.first_pid) <= baseline)
    service.configure()
    assert service.upgrade()["old"]["pid"] == service.first_pid


@pytest.mark.parametrize("step", BEFORE_THE_COMMIT)
def test_no_client_notices_a_new_process_that_hangs(faulty, step):
    frozen = step in BEFORE_THE_COMMIT[3:]
    service = faulty(options={"freeze_timeout": 0.5} if frozen else {"timeout": 1})
    service.configure(step=step, signal="SIGSTOP")
    with echo_load(service):
        # On a slow machine the limit can pass before the step is reached.
        error = wait_until(
            lambda: (e := service.ask("upgrade")["error"]) and (service.folder / "victim").exists() and e
        )
        assert error.endswith("did not answer within 0.5 s" if frozen else "was not ready within 1 s")
        assert process_state(victim(service)) is None
    assert service.pid == service.first_pid


def test_an_exception_on_either_side_rolls_back_and_is_reported(faulty):
    service = faulty()
    with echo_load(service) as load:
        for step, side in [("prepare", "old"), ("inherited", "new"), ("save", "old"), ("restored", "new")]:
            service.configure(step=step)
            assert service.ask("upgrade") == {"error": f"the {side} process failed: ValueError: bad {step}"}
            load.await_progress()
    assert service.pid == service.first_pid


def test_a_new_process_that_rejects_the_snapshot_runs_no_further_even_if_nobody_kills_it(faulty):
    service = faulty()
    service.configure(step="restored", parent=True, signal="SIGSTOP", then_raise=True)
    with echo_load(service), upgrade_in_background(service) as answer:
        old = victim(service)
        [new] = children(old)
        wait_until(lambda: gone(new))
        os.kill(old, signal.SIGCONT)
        assert "bad restored" in answer.result()["error"]
    assert "cleaning up" not in service.log


def test_a_new_process_that_stalls_holding_the_token_is_the_owner(faulty):
    service = faulty(options={"freeze_timeout": 1})
    service.configure(step="token taken", signal="SIGSTOP")
    with echo_load(service):
        assert service.upgrade()["pid"] == victim(service)
        assert service.process.wait(PATIENCE) == 0
        os.kill(victim(service), signal.SIGCONT)
    assert service.pid == victim(service)


def test_a_crash_after_the_commit_is_a_crash(faulty):
    service = faulty(under=KEEPER)
    service.configure(step="token taken", signal="SIGKILL")
    service.ask("upgrade")
    assert service.process.wait(PATIENCE) == 128 + signal.SIGKILL


@pytest.mark.parametrize("step", ["spawn", "prepare", "save"])
def test_the_new_process_never_serves_if_the_old_one_dies_before_sending_everything(faulty, step):
    service = faulty(under=KEEPER)
    service.configure(step=step, signal="SIGKILL")
    with pytest.raises(ConnectionError):
        service.ask("upgrade")
    assert service.process.wait(PATIENCE) == 1
    assert "the old process went away" in service.log
    assert service.log.count("serves port") == 1


@pytest.mark.parametrize("step", ["spawn", "prepare", "save"])
def test_an_old_process_that_hangs_before_sending_everything_serves_on_when_it_wakes(faulty, step):
    service = faulty()
    service.configure(step=step, signal="SIGSTOP", options={"timeout": 0.5})
    with echo_load(service), upgrade_in_background(service) as answer:
        wait_until(lambda: "the old process did not answer" in service.log)
        wait_until(lambda: process_state(victim(service)) == "T")
        os.kill(service.first_pid, signal.SIGCONT)
        assert "the old process did not answer within 0.5 s" in answer.result()["error"]
    assert service.pid == service.first_pid


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("fault", [{"step": "restored", "parent": True}, {"step": "finish"}], ids=str)
def test_once_everything_is_sent_the_old_process_is_not_needed(faulty, fault, name):
    service = faulty(under=KEEPER)
    service.configure(**fault, signal=name, options={"freeze_timeout": 0.1})
    with echo_load(service), upgrade_in_background(service) as answer:
        assert isinstance(answer.exception(), ConnectionError)
        wait_until(lambda: gone(service.first_pid))
    assert service.pid != service.first_pid
    service.process.terminate()
    assert service.process.wait(PATIENCE) == 0


def test_a_stop_during_the_freeze_reaches_the_new_process(faulty):
    service = faulty(under=KEEPER)
    service.configure(step="save", signal="SIGTERM")
    service.upgrade()
    assert service.process.wait(PATIENCE) == 0


@pytest.fixture
def ordinary_user():
    """A folder with a copy of the package, and the means to run Python there as a user other than root."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o777)
        for package in ("upgrade", "system"):
            shutil.copytree(
                Path(keepwire.upgrade.__file__).parents[1] / package, folder / "keepwire" / package
            )
        shutil.copy(EXAMPLES / "echo.py", folder)
        options = {"cwd": folder} | ({"user": 65534, "group": 65534} if os.geteuid() == 0 else {})
        for python in (sys.executable, "/usr/bin/python3"):
            with contextlib.suppress(OSError):
                if subprocess.run([python, "-S", "-c", "import keepwire.upgrade"], **options).returncode == 0:
                    yield folder, python, options
                    return
    pytest.skip("no Python that an ordinary user can run")


def test_an_ordinary_user_moves_nearly_as_many_connections_as_the_limit_allows(ordinary_user, launch):
    folder, python, options = ordinary_user
    limited = ["sh", "-c", 'ulimit -n 400 && exec "$@"', "sh"]
    service = launch([*limited, python, "-S", "echo.py", 0, "control"], folder=folder, **options)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(service.connect()) for _ in range(360)]
        for client in clients:
            client.sendall(b"whole\nhalf")
            assert receive(client, 6) == b"whole\n"
        assert [service.upgrade()["moved"] for _ in range(2)] == [360, 360]
        for client in clients:
            client.sendall(b"!\n")
            assert receive(client, 6) == b"half!\n"
