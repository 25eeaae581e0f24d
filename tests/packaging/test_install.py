"""Installed outside the checkout with nothing but what it declares, on each supported Python, it serves."""

import os
import subprocess
import sys

import pytest

from tests.packaging.builds import Environment, copy_source, find_python, run
from tests.support.api import fetch
from tests.support.services import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PINNED = ["--no-compile", "--constraint", ROOT / "constraints.txt"]
NO_COMPILER = {"CC": "/nonexistent/cc"}


@pytest.fixture
def check_serves(serve, connect):
    async def check(environment):
        server = serve(command=[environment.keepwire])
        client = await connect(server)
        await client.subscribe("news")
        await server.api().publish("news", "hello")
        await client.expect("hello")
        assert "recover" in (await fetch(server.address, "/keepwire.js")).text
        assert (await fetch(server.console_address, "/")).status == 200
        assert server.console_get("/metrics")
        assert list(environment.folder.glob("lib/*/site-packages/keepwire/static/console/main.js"))
        return server

    return check


async def test_the_wheels_of_make_dist_serve_without_node_or_a_compiler_on_python_3_11(
    tmp_path, check_serves
):
    python = sys.executable if sys.version_info[:2] == (3, 11) else find_python("3.11")
    source = copy_source(tmp_path / "source")
    run(sys.executable, source / "scripts/dist.py", python)
    (compiled,), (anywhere,) = (
        source.glob(f"dist/*-{tag}*.whl") for tag in ("cp311-manylinux", "py3-none-any")
    )
    environment = Environment(tmp_path / "venv", python)
    environment.pip_install(*PINNED, "--only-binary=:all:", compiled, PATH="", **NO_COMPILER)
    server = await check_serves(environment)
    assert server.worker_stats()["send_path"] != "python"
    # Commands import what they need only as they run.
    server.cli("import", ROOT / "tests/importer/samples/compose.yaml")
    server.cli("backup", tmp_path / "copy")
    server.stop()
    environment.pip_install("--no-index", "--no-deps", "--no-compile", "--force-reinstall", anywhere, PATH="")
    assert (await check_serves(environment)).worker_stats()["send_path"] == "python"


async def test_a_git_url_installs_and_serves_on_python_3_12(tmp_path, check_serves):
    environment = Environment(tmp_path / "venv", find_python("3.12"))
    source = copy_source(tmp_path / "source")
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run("git", *identity, *step, cwd=source)
    server = await check_serves(environment.pip_install(*PINNED, f"git+file://{source}"))
    assert server.worker_stats()["send_path"] != "python"


async def test_without_a_compiler_it_names_the_python_send_loop_on_python_3_13(tmp_path, check_serves):
    environment = Environment(tmp_path / "venv", find_python("3.13"))
    environment.pip_install(*PINNED, copy_source(tmp_path / "source"), REQUIRE_C_EXTENSION="", **NO_COMPILER)
    server = await check_serves(environment)
    assert server.worker_stats()["send_path"] == "python"
    assert "python" in [record.get("send_path") for record in server.log_records()]


def test_the_switch_makes_a_failed_compile_fatal(tmp_path):
    command = [sys.executable, "setup.py", "build_ext"]
    env = os.environ | NO_COMPILER | {"REQUIRE_C_EXTENSION": "1"}
    result = subprocess.run(command, cwd=copy_source(tmp_path), env=env, capture_output=True, text=True)
    assert result.returncode != 0
    assert NO_COMPILER["CC"] in result.stderr
