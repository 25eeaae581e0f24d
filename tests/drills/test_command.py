import os
import subprocess

import psutil
import pytest
from typer.testing import CliRunner

from keepwire.cli import app
from tests.bench.faulty import Faulty
from tests.support.server import KEEPWIRE, is_alive
from tests.support.services import free_port
from tests.support.waiting import wait_until

APP = ["--app-id", "1", "--app-key", "key", "--app-secret", "secret"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status", "verdict"), [("true", 0, "passed: 0"), ("false", 1, "FAILED: 1")]
)
def test_the_exit_status_follows_the_verdict(command, status, verdict):
    with Faulty().running() as port:
        flags = ["--host", f"127.0.0.1:{port}", *APP, "--load=2", "--duration=300ms", "--timeout=1m"]
        result = subprocess.run(
            [KEEPWIRE, "drill", "upgrade", *flags, "--command", command], capture_output=True, text=True
        )
    assert (result.returncode, result.stderr) == (status, "")
    assert result.stdout.splitlines()[-1].startswith(f"upgrade {verdict} of ")


@pytest.mark.slow
def test_a_soak_that_is_stopped_gives_its_verdict_and_leaves_nothing_behind(tmp_path):
    theirs, temporary = tmp_path / "theirs", tmp_path / "temporary"
    temporary.mkdir()
    env = os.environ | {"TMPDIR": str(temporary), "KEEPWIRE_DATA_DIR": str(theirs)}
    command = [KEEPWIRE, "drill", "soak", "--load=1", "--timeout=1m"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as drill:
        try:
            assert "Started a server of its own on 127.0.0.1:" in drill.stdout.readline()
            process = psutil.Process(drill.pid)
            tree = process.children(recursive=True)
            assert tree
            wait_until(lambda: len(process.net_connections("tcp")) > 2)  # The subscriber, and visitors.
        finally:
            drill.terminate()
        assert "connections were closed" in drill.stdout.read()
    assert drill.returncode != 0
    wait_until(lambda: not any(is_alive(each.pid) for each in tree))
    assert not theirs.exists()
    assert not list(temporary.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["soak", "--duration", "soon"], "--duration: expected a time"),
        (["limiter", "--rate", "often"], "--rate: expected a rate"),
        (["refusals", "--token", "t"], "give its --host too"),
        (["soak", "HOST"], "soak needs --app-id, --app-key and --app-secret"),
        (["upgrade", "HOST", *APP], "upgrade needs --command"),
        (["upgrade", "--command", ""], "--command that is not empty"),
        (["limiter", "HOST", *APP, "--rate=1000/s", "--duration=24h"], "at most 500,000 requests"),
        (["limiter", "HOST", *APP], "limiter needs --rate"),
        (["limiter", "HOST", *APP, "--rate=5/min", "--duration=1m"], "needs a --duration of 210s"),
        (["heavy-read", "HOST"], "heavy-read needs --token and --read-token"),
        (["refusals", "HOST", "--token", "a b"], "--token: expected ASCII without spaces"),
        (["stats", "HOST", *APP, "--stats-url", "stats"], "--stats-url: expected a URL"),
        (["soak", "HOST", *APP, "--pid", "99999999"], "there is no process 99999999"),
        (["neighbours", "HOST", *APP], "neighbours needs --noisy-app-id"),
        (
            ["neighbours", "HOST", *APP, *(each.replace("--", "--noisy-") for each in APP)],
            "two different apps",
        ),
        (["neighbours", "--noisy-app-id", "2"], "give its --host too"),
        (["neighbours", "--only", "noise"], "--only: expected one of subscribe-flood, "),
        (["soak", "--only", "descriptors"], "are for the neighbours drill"),
        (["cardinality", "--tls"], "an intake of its own has no TLS"),
        (["soak", "HOST", *APP, "--ca-file", "absent.pem"], "--ca-file: cannot read absent.pem"),
        (["soak", "HOST", *APP, "--ca-file", __file__], "--ca-file: expected certificates in PEM"),
        (["cardinality"], "needs victoria-metrics on PATH"),
    ],
)
def test_what_is_missing_or_wrong_is_named(arguments, message, tmp_path):
    arguments = [f"--host=127.0.0.1:{free_port()}" if each == "HOST" else each for each in arguments]
    result = CliRunner().invoke(app, ["drill", *arguments], env={"PATH": str(tmp_path)})
    assert result.exit_code == 2
    assert message in result.stderr
