import json
import multiprocessing
import os
import pty
import signal
import ssl
import subprocess
from contextlib import suppress

import psutil
import pytest

from keepwire.tools.bench.pool import LoadPool, total
from keepwire.tools.bench.target import Target
from tests.bench import faulty
from tests.support.server import APP, KEEPWIRE, is_alive
from tests.support.services import free_port
from tests.support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.slow


def command(port, *flags):
    credentials = ["--app-id", APP.id, "--app-key", APP.key, "--app-secret", APP.secret]
    brief = ["--steps", "4", "--step-dur", "500ms", "--pub-interval", "125ms", "--timeout", f"{PATIENCE}s"]
    return [KEEPWIRE, "bench", "--host", f"127.0.0.1:{port}", *credentials, *brief, *map(str, flags)]


@pytest.fixture
def bench(tmp_path):
    def run(port, *flags, **env):
        files = ["--json", tmp_path / "out.json", "--html", tmp_path / "out.html"]
        result = subprocess.run(
            command(port, *files, *flags), capture_output=True, text=True, env=os.environ | env
        )
        with suppress(FileNotFoundError):
            result.report = json.loads((tmp_path / "out.json").read_text())
            result.page = (tmp_path / "out.html").read_text()
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


def test_keepwire_passes_with_several_processes_and_sources(serve, bench):
    server = serve(console=False)
    flags = ["--steps", "1,5", "--fanout", 3, "--processes", 2, "--report-every", "200ms"]
    sources = ["--source", "127.0.0.2", "--source", "127.0.0.3"]
    result = bench(server.port, *flags, *sources, "--pid", server.process.pid)
    assert result.returncode == 0, result.stdout
    assert (
        "target 15  active 15  dropped 0  published 20  publish errors 0  received 60 (100.0%)"
        in result.stdout
    )
    last = result.report["steps"][-1]
    assert last["failures"] == []
    assert 0 < last["figures"]["p50_ms"] <= last["figures"]["p99_ms"]
    assert last["figures"]["server_memory_mb"] > 20
    assert server.worker_stats()["apps"][0]["counters"]["deliveries"] == 12 + 60
    assert result.page.count("<svg") == 5
    assert APP.secret not in result.page + json.dumps(result.report) + result.stdout
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize(("flag", "cause"), [("--app-secret", "key or secret"), ("--app-key", "no app")])
def test_wrong_credentials_are_named(serve, bench, flag, cause):
    result = bench(serve(console=False).port, flag, "wrong one")
    assert result.returncode == 1
    assert cause in result.report["verdict"]


def test_it_stops_at_the_first_failing_step_and_names_the_limit(bench):
    with faulty.HasQuota().running() as port:
        result = bench(port, "--steps", "4,10,20")
    assert result.returncode == 1
    assert [step["error_percent"] for step in result.report["steps"]] == [0, 50]
    assert "5 x connect, code 4004: over quota" in result.stdout
    assert "Limit found at 10 connections, with 50% errors. The server held 4" in result.stdout
    assert "Likely cause: the app's connection quota" in result.stdout


def test_the_threshold_can_be_raised_and_answers_stay_text(bench):
    with faulty.RefusesPublishes().running() as port:
        result = bench(port, "--max-errors", 60)
    assert result.returncode == 0
    assert "8 x publish, HTTP 429: <b>slow down</b> [2J" in result.stdout
    assert "&lt;b&gt;slow down" in result.page


def test_a_server_that_accepts_everything_and_delivers_nothing_fails(bench):
    with faulty.Silent().running() as port:
        result = bench(port, "--timeout", "3s", "--max-errors", 100)
    assert result.returncode == 1
    assert "discards events" in result.report["verdict"]


def test_a_closed_port_fails_without_holding_the_step(bench):
    result = bench(free_port(), "--step-dur", "1h")
    assert result.returncode == 1
    assert "nothing listens" in result.report["verdict"]


def test_tls_works_and_checks_the_certificate(bench, tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with faulty.Faulty().running(context) as port:
        assert bench(port, "--tls", SSL_CERT_FILE=str(certificate)).returncode == 0
        assert "not trusted" in bench(port, "--tls").report["verdict"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_terminal_gets_a_bar_and_an_interrupt_keeps_the_result(tmp_path, number):
    ours, theirs = pty.openpty()
    with faulty.Faulty().running() as port:
        flags = ["--step-dur", "1h", "--json", tmp_path / "out.json"]
        process = subprocess.Popen(command(port, *flags), stdout=theirs, env=os.environ | {"TERM": "xterm"})
        os.close(theirs)
        shown = b""
        while b"holding 4" not in shown:
            shown += os.read(ours, 4096)
        tree = psutil.Process(process.pid).children()
        assert tree
        process.send_signal(number)
        assert process.wait(PATIENCE) == 130
    wait_until(lambda: not any(is_alive(each.pid) for each in tree))
    os.close(ours)
    assert "interrupted" in json.loads((tmp_path / "out.json").read_text())["verdict"]


def test_a_load_process_ignores_ctrl_c_from_its_first_moment():
    others = set(multiprocessing.active_children())
    with faulty.Faulty().running() as port, LoadPool(Target("127.0.0.1", port, "1", "k", "s")) as pool:
        (process,) = set(multiprocessing.active_children()) - others
        os.kill(process.pid, signal.SIGINT)
        assert total(pool.grow(1)).connected == 1


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--steps", "10,five"),
        ("--steps", "50,10"),
        ("--step-dur", "soon"),
        ("--host", "127.0.0.1:port"),
        ("--source", "127.0.0.0.1"),
        ("--source", "::1"),
        ("--html", "missing/folder/out.html"),
    ],
)
def test_bad_input_is_named_before_any_load(bench, flag, value):
    result = bench(free_port(), flag, value)
    assert (result.returncode, result.stdout) == (2, "")
    assert value in result.stderr
