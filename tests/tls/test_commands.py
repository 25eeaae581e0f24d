"""The commands that talk to a server, on one that has only a TLS port and a private authority."""

import json
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from keepwire.settings.server import Settings
from keepwire.tools.doctor.server import Server as Examined
from keepwire.tools.doctor.tls import check_tls
from tests.support.server import APP, KEEPWIRE, Server
from tests.support.tls import CA_FILE, certificate, together
from tests.support.waiting import PATIENCE, wait_until

CREDENTIALS = ["--app-id", APP.id, "--app-key", APP.key, "--app-secret", APP.secret]
TRUST = ["--ca-file", str(CA_FILE)]
NOW, DAY = datetime.now(UTC), timedelta(days=1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its first certificate, which the commands ask for by name, does not have its address."""
    folder = tmp_path_factory.mktemp("certificates")
    both = together(certificate(folder, "*.keepwire.test", stem="named"), certificate(folder))
    with Server(both | {"port": "off"}, console=False) as server:
        server.by_name = server.tls_address.replace("127.0.0.1", "localhost")
        yield server


@pytest.mark.slow
def test_listen_gets_what_publish_sends(server):
    command = [KEEPWIRE, "listen", "private-news", "--count=2", "--data-dir", server.data_dir]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=server.env | {"SSL_CERT_FILE": str(CA_FILE)}, **pipes) as listener:
        try:
            assert listener.stderr.readline() == "Listening on private-news.\n"
            server.cli("publish", "private-news", "e", "found", *TRUST)
            server.cli("publish", "private-news", "e", "given", "--url", f"https://{server.by_name}", *TRUST)
            output, _ = listener.communicate(timeout=PATIENCE)
        finally:
            listener.kill()
    assert [json.loads(line)["data"] for line in output.splitlines()] == ["found", "given"]


@pytest.mark.slow
def test_an_unknown_authority_or_a_wrong_name_is_refused_with_the_cause(server):
    unknown = server.cli("listen", "news", check=False)
    assert unknown.returncode == 1 and "is not trusted: unable to get local issuer" in unknown.stderr
    wrong = server.cli("publish", "news", "e", "--url", f"https://{server.tls_address}", *TRUST, check=False)
    assert wrong.returncode == 1 and "is not trusted: IP address mismatch" in wrong.stderr


@pytest.mark.slow
def test_bench_passes_in_several_processes(server, tmp_path):
    brief = ["--steps=4", "--step-dur=500ms", "--pub-interval=125ms", f"--timeout={PATIENCE}s"]
    command = ["bench", "--host", server.by_name, *CREDENTIALS, *TRUST, *brief, "--processes=2"]
    assert "--ca-file needs --tls" in server.cli(*command, check=False).stderr
    server.cli(*command, "--tls", "--json", tmp_path / "result.json")
    [step] = json.loads((tmp_path / "result.json").read_text())["steps"]
    assert step["figures"]["received"] == step["figures"]["expected"] > 0


@pytest.mark.slow
def test_a_drill_passes_on_a_given_server(server):
    brief = ["--load=5", "--duration=600ms", "--timeout=1m", "--command=true"]
    result = server.cli("drill", "upgrade", "--host", f"wss://{server.by_name}", *CREDENTIALS, *TRUST, *brief)
    assert "5 of 5 clients kept their connection" in result.stdout


@pytest.mark.slow
def test_a_drill_upgrades_a_tls_server_of_its_own():
    command = [KEEPWIRE, "drill", "upgrade", "--tls", "--load=20", "--duration=1s", "--timeout=1m"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ", with TLS" in result.stdout and "20 of 20 clients kept their connection" in result.stdout


def about_tls(server, *flags):
    findings = json.loads(server.cli("doctor", "--json", *flags, check=False).stdout)
    return [each for each in findings if each["subject"] in ("certificate", "names", "TLS port")]


@pytest.mark.slow
def test_the_doctor_checks_each_file_and_what_is_served_for_it(server):
    trusted = about_tls(server, *TRUST)
    expected = [("ok", "certificate")] * 2 + [("ok", "TLS port")] * 2
    assert [(each["level"], each["subject"]) for each in trusted] == expected
    assert "trusted for *.keepwire.test" in trusted[2]["found"]
    assert "trusted for localhost, 127.0.0.1" in trusted[3]["found"]
    assert [each["level"] for each in about_tls(server)] == ["problem"] * 4


@pytest.mark.slow
def test_the_doctor_tells_a_spoilt_file_from_the_old_certificate_that_is_still_served(serve, tmp_path):
    files = certificate(tmp_path, not_before=NOW - 80 * DAY, not_after=NOW + 5 * DAY)
    server = serve(files, console=False)
    Path(files["tls_cert"][0]).write_text("half a file")
    wait_until(lambda: server.worker_stats()["certificate_problem"])
    file, reload, served = about_tls(server, *TRUST)
    assert file["level"] == "problem" and "expected certificates in PEM" in file["found"]
    assert reload["level"] == "problem" and "a changed certificate is not used" in reload["found"]
    assert served["level"] == "warning" and f"expires on {NOW + 5 * DAY:%Y-%m-%d}" in served["found"]


def examine(folder, **settings):
    settings = Settings(data_dir=folder / "data", **settings)
    return [(each.level, each.found) for each in check_tls(settings, Examined(settings), CA_FILE)]


@pytest.mark.parametrize(
    ("first_day", "last_day", "level", "words"),
    [
        (-60, 30, "ok", "is trusted for localhost"),
        (-80, 10, "warning", "expires on"),
        (-3, 3, "ok", "is trusted for localhost"),
        (-90, -1, "problem", "expired on"),
        (1, 90, "problem", "not yet valid"),
    ],
)
def test_the_doctor_judges_the_dates(tmp_path, first_day, last_day, level, words):
    files = certificate(tmp_path, not_before=NOW + first_day * DAY, not_after=NOW + last_day * DAY)
    [found] = examine(tmp_path, **files)
    assert found[0] == level and words in found[1]


def test_the_doctor_misses_an_intermediate_certificate(tmp_path):
    files = certificate(tmp_path)
    chain = Path(files["tls_cert"][0])
    chain.write_text("".join(chain.read_text().partition("-----END CERTIFICATE-----\n")[:2]))
    assert examine(tmp_path, **files) == [
        ("problem", f"{chain} is not trusted: unable to get local issuer certificate")
    ]


def test_the_doctor_compares_the_names_with_the_settings(tmp_path):
    files = certificate(tmp_path, "*.keepwire.test")
    assert examine(tmp_path, **files, public_url="https://ws.keepwire.test")[1:] == []
    assert examine(tmp_path, **files, public_url="https://keepwire.test")[1:] == [
        ("warning", "no certificate is for keepwire.test, the host of public_url")
    ]
    assert examine(tmp_path, **files, domain=["ws.other.test"])[1:] == [
        ("problem", "none has been obtained for ws.other.test"),
        ("problem", "no certificate is for ws.other.test"),
    ]
