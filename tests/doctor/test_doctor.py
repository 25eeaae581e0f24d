import json
import os
import signal
import time
from email.utils import formatdate

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer
from typer.testing import CliRunner

from keepwire.cli import app
from keepwire.settings.server import Settings
from keepwire.tools.doctor.server import Server
from keepwire.tools.doctor.services import check_services
from tests.intake.stores import VictoriaMetrics
from tests.support.postgres import Postgres
from tests.support.redis import Redis
from tests.support.services import free_port, require
from tests.support.waiting import wait_until


def by_subject(result):
    return {each["subject"]: each for each in json.loads(result.stdout)}


@pytest.mark.slow
def test_it_reports_the_running_servers_own_limit_send_path_and_restarts(serve):
    server = serve(
        {"send_path": "python", "memory_budget": "200MB"}, wrapper=[require("prlimit"), "--nofile=900:900"]
    )
    found = by_subject(server.cli("doctor", "--json", check=False))
    assert [found[each]["level"] for each in ("server", "restarts", "database")] == ["ok"] * 3
    assert found["descriptors"]["found"].startswith("a worker may open 900, and the busiest has")
    assert found["send path"]["found"] == "python, the slowest"
    assert {"backlog", "memory", "OOM kills", "outboxes", "tables", "clock"} < found.keys()
    assert found["memory budget"]["found"].startswith("200 MB a worker")

    os.kill(server.worker_pid, signal.SIGKILL)
    wait_until(lambda: server.status()["restarts"])
    result = server.cli("doctor", check=False)
    assert result.returncode == 1
    assert "PROBLEM  restarts: worker-0 1\n         The log says why" in result.stdout


@pytest.mark.slow
def test_a_worker_that_hangs_is_a_problem(serve, monkeypatch):
    server = serve({"hang_timeout": 600})
    monkeypatch.setattr("keepwire.tools.doctor.server._TIMEOUT", 3)
    os.kill(worker := server.worker_pid, signal.SIGSTOP)
    try:
        finding = next(Server(Settings(data_dir=server.data_dir)).check_health())
    finally:
        os.kill(worker, signal.SIGCONT)
    assert finding.level == "problem"
    assert finding.found.endswith("worker-0 does not answer")


def test_without_a_server_it_checks_the_host_and_makes_nothing(tmp_path):
    found = by_subject(CliRunner().invoke(app, ["doctor", "--json", "--data-dir", str(tmp_path / "data")]))
    assert found["server"]["found"].startswith("none is running")
    assert all(each["advice"] for each in found.values() if each["level"] != "ok")
    assert not list(tmp_path.iterdir())


async def test_a_damaged_store_is_a_problem(tmp_path):
    (tmp_path / "tenants.db").write_bytes(b"not a database" * 100)
    (finding,) = await check_services(Settings(data_dir=tmp_path))
    assert finding.level == "problem"
    assert "keepwire backup" in finding.advice


@pytest.mark.slow
async def test_redis_postgresql_and_a_back_end_that_answer_are_ok(tmp_path):
    with Redis() as redis, Postgres() as postgres, VictoriaMetrics() as store:
        services = {"redis": redis.url, "database": postgres.url(), "intake": {"metrics_url": store.url}}
        findings = await check_services(Settings(data_dir=tmp_path, **services))
    assert [each[:2] for each in findings] == [("ok", "Redis"), ("ok", "database"), ("ok", "metrics")]


@pytest.mark.slow
async def test_those_that_do_not_answer_are_problems_and_no_password_is_shown(tmp_path):
    where = f"user:hunter2@127.0.0.1:{free_port()}"
    services = {"redis": f"redis://{where}", "database": f"postgresql://{where}/keepwire"}
    settings = Settings(data_dir=tmp_path, intake={"logs_url": f"http://{where}"}, **services)
    findings = await check_services(settings)
    assert [each[:2] for each in findings] == [("problem", name) for name in ("Redis", "database", "logs")]
    assert "intake.logs_url" in findings[2].advice
    assert "hunter2" not in str(findings)


@pytest.mark.parametrize(("seconds", "level"), [(100, "warning"), (-3600, "problem")])
async def test_a_clock_that_differs_from_a_back_ends_is_reported(tmp_path, seconds, level):
    async def health(request):
        return web.Response(headers={"Date": formatdate(time.time() + seconds, usegmt=True)})

    backend = web.Application()
    backend.router.add_get("/health", health)
    async with HttpServer(backend) as server:
        intake = {"traces_url": str(server.make_url("/"))}
        findings = await check_services(Settings(data_dir=tmp_path, intake=intake))
    assert [each[:2] for each in findings[:2]] == [("ok", "traces"), (level, "clock")]
