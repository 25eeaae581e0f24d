"""`keepwire serve --ephemeral`, and the examples of its page in the manual."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from keepwire.tools.ephemeral import recorder
from tests.support.api import Api, App
from tests.support.server import KEEPWIRE
from tests.support.services import ROOT, free_port, require
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.slow
COMMAND = [KEEPWIRE, "serve", "--ephemeral"]


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.S)


def passes(command, folder):
    env = os.environ | {"PATH": f"{Path(KEEPWIRE).parent}:{os.environ['PATH']}"}
    result = subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=3 * PATIENCE
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_it_touches_nothing_that_a_production_file_names_and_leaves_nothing(tmp_path, ending):
    (config := tmp_path / "production.toml").write_text(f"""
        port = {(unused := free_port())}
        data_dir = "data"
        redis = "redis://127.0.0.1:{unused}"
        workers = 2
        apps = [{{id = "3", key = "k", secret = "s", channels = [{{match = "*", history = 5}}]}}]""")
    env = os.environ | {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
    with subprocess.Popen([*COMMAND, "-c", config], env=env, cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            facts = json.loads(server.stdout.readline())
            api = Api(f"{facts['host']}:{facts['port']}", App(facts["app_id"], facts["key"], facts["secret"]))
            event = {"channel": "a", "name": "n", "data": "1", "info": "position"}
            assert asyncio.run(api.request("POST", "events", event)).json()["channels"]["a"]["seq"] == 1
            assert facts["port"] != unused and len(list(tmp_path.iterdir())) == 2
        finally:
            server.send_signal(ending)
        assert (server.stdout.read(), server.wait()) == (b"", 0)
    assert list(tmp_path.iterdir()) == [config]


def test_a_flag_that_it_would_ignore_is_refused(tmp_path):
    result = subprocess.run(
        [*COMMAND, "--data-dir", tmp_path], capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == 2 and "leave out --data-dir" in result.stderr


def test_the_record_is_bounded_and_counts_what_did_not_fit(monkeypatch):
    monkeypatch.setattr(recorder, "CAPACITY", 10_000)
    record = recorder.Recorder("1", False, trace=None)
    for _ in range(5):
        record.note("event", channel="a", event="n", detail="x" * 4000)
    assert (len(record.events), record.lost) == (2, 3)


def test_the_manuals_pytest_example_passes(tmp_path):
    for file, text in zip(("conftest.py", "test_app.py"), examples("python"), strict=True):
        (tmp_path / file).write_text(text)
    assert "2 passed" in passes([sys.executable, "-m", "pytest", "-q"], tmp_path)


def test_the_manuals_node_example_passes(tmp_path):
    (tmp_path / "node_modules").symlink_to(ROOT / "tests/sdks/node_modules")
    (tmp_path / "app.test.mjs").write_text(*examples("js"))
    assert "pass 1" in passes([require("node"), "--test", "app.test.mjs"], tmp_path)
