import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import keepwire
from keepwire.system.launch import describe_exit, name_descriptors, spawn, take_descriptors
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.slow

SERVER = """\
import sys
from keepwire.upgrade import Upgrader

assert sys.argv[2:] == ["-m", "two words"]
with Upgrader(control_socket=sys.argv.pop(1), version="{version}") as upgrader:
    upgrader.ready()
    print("serves port 0", flush=True)
    upgrader.wait()
"""


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for version in "12":
        release, source = folder / version, SERVER.format(version=version)
        venv.create(release / "venv", symlinks=True)
        python = release / "venv" / "bin" / "python"
        (release / "app.py").write_text(source)
        for name, header in [
            ("app", f"#!{python}"),
            ("long", f"#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''"),
        ]:
            python.with_name(name).write_text(f"{header}\n{source}")
            python.with_name(name).chmod(0o755)
    return folder


@pytest.mark.parametrize(
    "start",
    [
        '"$PWD"/current/venv/bin/app',
        "current/venv/bin/long",
        'PATH="$PWD/current/venv/bin:$PATH" app',
        "cd current && venv/bin/python -um app",
        "cd current && venv/bin/python -X utf8 -Wignore app.py",
        'PATH="$PWD/current/venv/bin:$PATH" python current/app.py',
    ],
)
def test_an_upgrade_follows_a_switched_symlink(releases, launch, tmp_path, start):
    current = tmp_path / "current"
    current.symlink_to(releases / "1")
    service = launch(
        ["sh", "-c", f'cd {tmp_path} && {start} {tmp_path}/control -m "two words"'],
        env={"PYTHONPATH": str(Path(keepwire.__file__).parents[1])},
    )
    for version in "21":
        current.unlink()
        current.symlink_to(releases / version)
        report = service.upgrade()
        assert (report["version"], Path(report["prefix"]).resolve()) == (version, releases / version / "venv")


def test_a_child_gets_only_the_passed_descriptors_and_no_blocked_signal(capfd):
    passed, stray = os.pipe()
    os.set_inheritable(stray, True)
    report = (
        "import os, signal; print(signal.pthread_sigmask(0, []),"
        "[fd for fd in range(3, 1024) if os.path.exists(f'/dev/fd/{fd}')])"
    )
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        os.waitpid(spawn([sys.executable, "-Sc", report], [passed]), 0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert capfd.readouterr().out == f"set() [{passed}]\n"
    assert not os.get_inheritable(passed)
    os.close(passed)
    os.close(stray)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("exit 1", "exited with status 1"),
        ("kill -9 $$", "was killed by SIGKILL"),
        ("kill -40 $$", "was killed by signal 40"),
    ],
)
def test_an_exit_is_put_in_words(script, words):
    assert describe_exit(os.waitpid(spawn(["sh", "-c", script], []), 0)[1]) == words


def test_a_variable_that_names_other_files_by_now_is_ignored(monkeypatch, tmp_path):
    with (tmp_path / "a").open("w") as file, (tmp_path / "b").open("w") as other:
        named = name_descriptors([file.fileno()])
        monkeypatch.setenv("FDS", named)
        assert (take_descriptors("FDS"), take_descriptors("FDS")) == ([file.fileno()], [])
        os.dup2(other.fileno(), file.fileno())
        monkeypatch.setenv("FDS", named)
        assert take_descriptors("FDS") == []


def test_the_library_imports_and_serves_without_what_only_linux_has():
    """A stand-in for macOS, which also shows that only the standard library is needed."""
    script = """
import asyncio, ctypes, os, select, socket, sys
for module, names in [(os, "memfd_create O_PATH pipe2 waitid pidfd_open"), (select, "epoll"),
                      (socket, "SO_PEERCRED MSG_CMSG_CLOEXEC MSG_NOSIGNAL")]:
    for name in names.split():
        vars(module).pop(name, None)
sys.platform = "darwin"
import keepwire.upgrade.__main__
with keepwire.upgrade.Upgrader() as upgrader:
    upgrader.listen_tcp("127.0.0.1", 0)
    upgrader.ready()
    upgrader.upgrade()
"""
    source = Path(keepwire.__file__).parents[1]
    result = subprocess.run(
        [sys.executable, "-Sc", script], cwd=source, capture_output=True, timeout=PATIENCE
    )
    assert result.stderr.endswith(b"UpgradeError: upgrades need Linux\n")
