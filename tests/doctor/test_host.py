"""Copies of the kernel's files stand in for limits and control groups, which a test may not set."""

import pytest

from keepwire.settings.server import Settings
from keepwire.tools.doctor import host
from keepwire.tools.doctor.memory import check_memory

MB = 1 << 20
PID = 42
SETTINGS = Settings(memory_budget="1000MB")
HOST = {"proc/meminfo": "MemTotal: 16777216 kB\nMemAvailable: 8388608 kB", "proc/vmstat": "oom_kill 0"}


def v2(limit=2000, used=500, peak=600, kills=0):
    files = {"max": limit * MB, "current": (used + 50) * MB, "stat": f"inactive_file {50 * MB}"}
    files |= {"events": f"low 0\noom 9\noom_kill {kills}"} | ({"peak": peak * MB} if peak else {})
    return {f"proc/{PID}/cgroup": "0::/kw"} | {f"sys/fs/cgroup/kw/memory.{k}": v for k, v in files.items()}


def v1(limit=2000, used=500, peak=600, kills=0):
    files = {
        "limit_in_bytes": limit * MB,
        "usage_in_bytes": (used + 50) * MB,
        "max_usage_in_bytes": peak * MB,
    }
    files |= {
        "stat": f"total_inactive_file {50 * MB}",
        "oom_control": f"oom_kill_disable 0\noom_kill {kills}",
    }
    group = {f"sys/fs/cgroup/memory/kw/memory.{k}": v for k, v in files.items()}
    return {f"proc/{PID}/cgroup": "4:memory:/kw\n0::/"} | group


@pytest.fixture
def machine(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return write


def complaints(findings):
    findings = list(findings)
    assert all(bool(each.advice) == (each.level != "ok") for each in findings)
    return [f"{each.level} {each.subject}: {each.found}" for each in findings if each.level != "ok"]


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize(
    ("group", "expected"),
    [
        ({}, []),
        ({"peak": 1950}, [("warning memory", "500 MB used of a limit of 2,000 MB", "50 MB were left")]),
        (
            {"limit": 9000, "used": 8500, "peak": 8600},
            [("problem memory", "8,500 MB used"), ("warning memory budget", "500 MB left")],
        ),
        ({"kills": 3}, [("problem OOM kills: 3 in this control group",)]),
        ({"limit": 1200}, [("warning memory budget", "1,000 MB a worker", "944 MB more", "700 MB left")]),
        ({"limit": 900}, [("problem memory budget", "400 MB left")]),
        ({"limit": 700}, [("problem memory budget",), ("problem outboxes", "208 MB", "200 MB left")]),
    ],
)
def test_the_servers_own_control_group_is_judged(machine, version, group, expected):
    found = complaints(check_memory(SETTINGS, PID, machine(HOST | version(**group))))
    assert len(found) == len(expected)
    for complaint, words in zip(found, expected, strict=True):
        assert all(word in complaint for word in words), complaint


def running(total, tables_used):
    return {"memory_budget": total * MB, "budgets": {"tables": {"limit": 300 * MB, "used": tables_used * MB}}}


def test_every_workers_budget_counts(machine):
    settings = Settings(memory_budget="1000MB", workers=8, redis="redis://127.0.0.1")
    budget, outboxes = complaints(check_memory(settings, PID, machine(HOST | v2())))
    assert budget.startswith("problem memory budget: 1,000 MB a worker; tenants can take 7,552 MB more")
    assert outboxes.startswith("problem outboxes: slow clients can take 1,661 MB")


def test_the_budget_that_is_advised_fits(machine):
    root = machine(HOST | v2(limit=1200))
    (advice,) = [each.advice for each in check_memory(SETTINGS, PID, root) if each.advice]
    assert advice.endswith("lower memory_budget to 756MB.")
    assert complaints(check_memory(Settings(memory_budget="756MB"), PID, root)) == []


def test_a_running_workers_budget_is_believed_and_what_it_holds_is_not_counted_twice(machine):
    root = machine(HOST | v2(limit=1300))
    (found,) = complaints(check_memory(Settings(), PID, root, [running(1000, 0)]))
    assert "1,000 MB a worker; tenants can take 944 MB more, of the 800 MB left" in found
    assert complaints(check_memory(Settings(), PID, root, [running(1000, 200)])) == []


def test_a_worker_that_reports_no_budget_is_judged_by_the_settings(machine):
    findings = list(check_memory(SETTINGS, PID, machine(HOST | v2()), [{"ready": True}, {"error": "silent"}]))
    assert complaints(findings) == []
    assert any(each.found.startswith("1,000 MB a worker") for each in findings)


def test_separate_budgets_that_outgrow_the_default_are_named(machine):
    settings = Settings(outbox_budget="400MB")
    (found,) = complaints(check_memory(settings, PID, machine(HOST | v2()), [running(500, 0)]))
    assert found.startswith("warning memory budget") and "outbox_budget" in found


def test_the_worker_with_the_fullest_tables_is_judged(machine):
    settings, workers = Settings(workers=2, redis="redis://127.0.0.1"), [running(500, 10), running(500, 250)]
    assert complaints(check_memory(settings, PID, machine(HOST | v2()), workers)) == [
        "warning tables: connections and channels hold 250 MB of 300 MB on the fullest worker"
    ]


def test_a_kernel_without_a_peak_is_said_to_have_none(machine):
    findings = check_memory(Settings(), PID, machine(HOST | v2(peak=None)))
    assert any("keeps no peak" in each.found for each in findings)


def test_kills_from_before_a_restart_show_on_the_host(machine):
    root = machine(HOST | v2() | {"proc/vmstat": "oom_kill 2"})
    assert complaints(check_memory(SETTINGS, PID, root)) == [
        "warning OOM kills: 2 on this host since it started"
    ]


@pytest.mark.parametrize(
    ("limit", "used", "promised", "level"),
    [
        (100_000, 9, None, "ok"),
        (1024, 9, None, "warning"),
        (10, 9, None, "problem"),
        (20_000, 9, 50_000, "problem"),
    ],
)
def test_descriptors_are_judged_by_use_and_by_what_apps_may_open(machine, limit, used, promised, level):
    limits = f"Max processes  5  5  processes\nMax open files   {limit}   524288   files"
    root = machine({f"proc/{PID}/limits": limits} | {f"proc/{PID}/fd/{n}": "" for n in range(used)})
    settings = Settings(apps=[{"id": "1", "key": "k", "secret": "s", "max_connections": promised}])
    (finding,) = host.check_descriptors(settings, [PID], root)
    assert finding.level == level
    assert f"may open {limit:,}, and the busiest has 9" in finding.found


@pytest.mark.parametrize(("backlog", "level"), [(4096, "ok"), (128, "warning"), ("", "warning")])
def test_a_short_backlog_is_a_warning(machine, backlog, level):
    (finding,) = host.check_backlog(machine({"proc/sys/net/core/somaxconn": backlog}))
    assert finding.level == level


def test_a_clock_that_nothing_keeps_is_a_warning():
    assert complaints(host.check_clock(0)) == []
    assert complaints(host.check_clock(5)) == ["warning clock: not synchronised"]
    assert host.clock_state() in (None, *range(6))
