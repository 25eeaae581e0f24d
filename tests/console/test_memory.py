"""Copies of the kernel's files stand in for control groups, which a test may not create."""

import os
from pathlib import Path

import pytest

from keepwire.system.memory import Memory, read_memory

HOST = {"proc/meminfo": "MemTotal: 1000 kB\nMemFree: 10 kB\nMemAvailable: 600 kB\nHugePages_Total: 0\n"}
ON_THE_HOST = Memory(400 * 1024, 1000 * 1024, "host")


def v2(folder, limit, used):
    files = {"max": limit, "current": used, "stat": "anon 1\ninactive_file 100"}
    return {f"sys/fs/cgroup/{folder}/memory.{name}": f"{text}\n" for name, text in files.items()}


def v1(folder, limit, used):
    files = {
        "limit_in_bytes": limit,
        "usage_in_bytes": used,
        "stat": "inactive_file 1\ntotal_inactive_file 100",
    }
    return {f"sys/fs/cgroup/memory/{folder}/memory.{name}": f"{text}\n" for name, text in files.items()}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        pytest.param("0::/a/b", v2("a/b", 5000, 1100), Memory(1000, 5000, "cgroup2"), id="v2"),
        pytest.param("0::/a/b", v2("a/b", "max", 1100), ON_THE_HOST, id="v2 without a limit"),
        pytest.param(
            "0::/a/b",
            v2("a/b", 5000, 1100) | v2("a", 9000, 8100),
            Memory(8000, 9000, "cgroup2"),
            id="v2 parent",
        ),
        pytest.param("4:memory:/a\n0::/", v1("a", 5000, 1100), Memory(1000, 5000, "cgroup1"), id="v1"),
        pytest.param("4:memory:/a", v1("a", 2**63 - 4096, 1100), ON_THE_HOST, id="v1 without a limit"),
        pytest.param(
            "4:memory:/docker/1", v1(".", 5000, 1100), Memory(1000, 5000, "cgroup1"), id="container"
        ),
        pytest.param("0::/", v2(".", 1000_000, 1100), ON_THE_HOST, id="the host is tighter"),
    ],
)
def test_the_limit_with_the_least_room_is_reported(tmp_path, groups, files, expected):
    for name, text in (HOST | files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_memory(tmp_path) == expected


def test_without_proc_there_is_no_figure(tmp_path):
    assert read_memory(tmp_path) is None


def test_this_machines_memory_can_be_read():
    memory = read_memory()
    assert 0 < memory.used < memory.total


def test_control_groups_that_may_not_be_read_are_passed_over(tmp_path, monkeypatch):
    for name, text in (HOST | v2("a", 5000, 1100) | {"proc/self/cgroup": "0::/a"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o755)
    (folder := tmp_path / "sys/fs/cgroup").chmod(0)
    user = os.geteuid()
    os.seteuid(user or 65534)  # Root may read anything.
    try:
        assert read_memory(Path()) == ON_THE_HOST
    finally:
        os.seteuid(user)
        folder.chmod(0o755)
