import json
import re
import subprocess

import pytest

from tests.importer.reports import SAMPLES, has, results, urgent
from tests.support.services import from_conda_forge

pytestmark = pytest.mark.slow

APP = "SOKETI_DEFAULT_APP_ID=1\nSOKETI_DEFAULT_APP_KEY=k\nSOKETI_DEFAULT_APP_SECRET=s\n"


def compose(**services):
    return json.dumps({"services": services}, indent=2)


def test_the_servers_service_is_found_among_others(keepwire):
    report = keepwire.json("import", SAMPLES / "compose.yaml")
    has(keepwire, "007", key="shopkey", secret="pa$word #1", max_connections=500, client_events=True)
    assert report["server"] == {"host": "127.0.0.1", "port": 7001, "redis": "redis://cache:6379/0"}
    assert urgent(report) == {"redis": "the host cache is known only inside that Compose project"}


@pytest.mark.parametrize(
    "secret",
    [
        "$SET.x",
        "a$$b${EMPTY:-c}${EMPTY-d}",
        "${UNSET:-${SET}}",
        "${SET:+a}${UNSET:+b}c",
        "${SET:?}",
        "$HASH",
        None,
    ],
)
def test_variables_mean_what_they_do_to_compose_itself(keepwire, write, secret):
    write(".env", "SET=set\nEMPTY=\nHASH=abc#def\nSOKETI_DEFAULT_APP_SECRET=passed-on")
    write("soketi.env", APP)
    entry = "SOKETI_DEFAULT_APP_SECRET" + (f"={secret}" if secret else "")
    path = write(
        "compose.yaml", compose(ws={"image": "soketi", "env_file": "soketi.env", "environment": [entry]})
    )
    command = [from_conda_forge("docker-compose"), "-p", "shop", "-f", path, "config"]
    resolved = json.loads(subprocess.check_output([*command, "--format=json"], env={}))["services"]["ws"]
    keepwire("import", path)
    has(keepwire, "1", secret=resolved["environment"]["SOKETI_DEFAULT_APP_SECRET"].replace("$$", "$"))
    printed = write("elsewhere/printed", subprocess.check_output(command, env={}))
    assert results(keepwire.json("import", printed)) == {"1": "unchanged"}


def test_a_value_that_compose_may_have_changed_is_flagged(keepwire, write):
    lines = "ID: 007", "KEY: k", "SECRET: abc$NOT_SET"
    text = "services:\n  ws:\n    environment:\n" + "".join(
        f"      SOKETI_DEFAULT_APP_{each}\n" for each in lines
    )
    report = keepwire.json("import", write("compose.yml", text))
    assert list(urgent(report)) == ["SOKETI_DEFAULT_APP_ID", "SOKETI_DEFAULT_APP_SECRET"]
    has(keepwire, "007", secret="abc")


def test_a_mounted_settings_file_is_read_and_a_missing_one_asked_for(keepwire, write):
    service = {"image": "soketi", "command": "--config=conf/a.json", "volumes": ["./etc:/app/conf:ro"]}
    path = write("compose.yaml", compose(ws=service))
    assert "--config conf/a.json: this settings file" in keepwire.fails("import", path)
    write("etc/a.json", (SAMPLES / "soketi.json").read_text())
    assert results(keepwire.json("import", path)).keys() == {"1001", "007"}


def test_sockudos_usual_file_and_reverbs_flags(keepwire, write):
    write("config/config.toml", (SAMPLES / "sockudo.toml").read_text())
    write(".env", (SAMPLES / "laravel.env").read_bytes())
    sockudo = {"image": "sockudo/sockudo:5", "volumes": [{"source": "./config", "target": "/app/config"}]}
    reverb = {"command": ["php", "artisan", "reverb:start", "--port", "9000"], "environment": {"A": "1"}}
    path = write("compose.yaml", compose(old=sockudo, new=reverb))
    report = keepwire.json("import", path)
    assert results(report).keys() == {"shop", "old"} and "--service" in urgent(report)["services.new"]
    report = keepwire.json("import", path, "--service", "new")
    assert (results(report), report["server"]["port"]) == ({"012345": "created"}, 9000)


def test_an_override_file_that_compose_would_read_is_flagged(keepwire, write):
    path = write("compose.yaml", compose(ws={"image": "soketi", "environment": APP.split()}))
    write("compose.override.yml", compose(db={"image": "mysql"}))
    assert urgent(keepwire.json("import", path)) == {}
    write("compose.override.yml", compose(ws={"environment": ["SOKETI_DEFAULT_APP_SECRET=real"]}))
    assert "docker compose config" in urgent(keepwire.json("import", path))["compose.override.yml"]


def test_the_back_ends_credentials_replace_the_demo_app(keepwire, write):
    web = {"environment": APP.replace("SOKETI_DEFAULT", "PUSHER").split()}
    path = write("compose.yaml", compose(web=web, soketi_node1={"build": "."}))
    assert results(keepwire.json("import", path)) == {"1": "created"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('services:\n  ws:\n    environment: {A: "hunter2}', "not valid YAML at line 3"),
        ("services: {ws: {ports: !override []}}", "give the output of `docker compose config`"),
        ("kind: Deployment", "expected a Compose file"),
        ("services: {db: {image: mysql}}", r"--service \(it has: db\)"),
        ("services: {soketi: {environment: [{A: 1}]}}", "not as Compose defines it"),
        ("services: {soketi: {env_file: absent.env}}", "absent.env: No such file"),
    ],
)
def test_a_file_that_cannot_be_read_is_explained(keepwire, write, content, message):
    error = keepwire.fails("import", write("compose.yaml", content))
    assert re.search(message, error) and "hunter2" not in error
