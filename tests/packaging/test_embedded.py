"""Configurations that stand inside other files, each under its own program."""

import json
import re
import subprocess
import tomllib

import pytest
import yaml
from pydantic import ValidationError

from keepwire.settings.server import Settings
from tests.packaging.builds import run
from tests.support.client import Client
from tests.support.nginx import MAIN
from tests.support.redis import Redis
from tests.support.services import ROOT, free_port, from_conda_forge, require, wait_for_port

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language, having=""):
    blocks = [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        )
        if re.search(having, text, re.M)
    ]
    assert blocks, f"the manual has no {language}"
    return pytest.mark.parametrize("text", blocks)


@pytest.fixture(scope="module")
def compose():
    secrets = dict.fromkeys(("POSTGRES_PASSWORD", "REDIS_PASSWORD", "KEEPWIRE_ADMIN_TOKEN"), "secret")
    command = (
        from_conda_forge("docker-compose"),
        "-f",
        ROOT / "deploy/compose.yaml",
        "config",
        "--format=json",
    )
    return json.loads(run(*command, env=secrets).replace("$$", "$"))


async def test_composes_nginx_carries_a_socket_and_a_full_batch(compose, serve, closing, tmp_path):
    assert compose["configs"].keys() == {"nginx"}, "another needs a test too"
    server, port, config = serve(console=False), free_port(), compose["configs"]["nginx"]["content"]
    for old, new in {
        "node-1:6001": server.address,
        "node-2:6001": server.address,
        "listen 6001": f"listen 127.0.0.1:{port}",
        "resolver 127.0.0.11": f"resolver 127.0.0.1:{free_port()}",
        "http {": "http { " + " ".join(re.findall(r"\w+_temp_path \w+;", MAIN)),
    }.items():
        assert old in config
        config = config.replace(old, new)
    (tmp_path / "nginx.conf").write_text(config)
    program = from_conda_forge("nginx", path_will_do=False)  # `resolve` is newer than Debian's.
    alone = "daemon off; master_process off; pid nginx.pid; user root;"
    with subprocess.Popen(
        [program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr", "-g", alone]
    ) as nginx:
        try:
            wait_for_port(port, nginx)
            server.address = f"127.0.0.1:{port}"
            client = closing(await Client.connect(server.address, server.app))
            await client.subscribe("news")
            batch = [{"channel": "other", "name": "e", "data": "\0" * 100 * 1024}] * 10
            await server.api().post("batch_events", {"batch": batch})
            await server.api().publish("news", "hello")
            await client.expect("hello")
        finally:
            nginx.kill()


def test_composes_valkey_starts_and_wants_its_password(compose):
    program, *args = compose["services"]["redis"]["command"]
    valkey = Redis(program=from_conda_forge(program), args=args)
    valkey.client.connection_pool.connection_kwargs["password"] = "secret"
    with valkey:
        assert valkey.client.config_get("save", "requirepass") == {"save": "", "requirepass": "secret"}


def test_the_image_has_every_extra_and_settings_that_exist():
    text = (ROOT / "deploy/Dockerfile").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"/source\[(.*?)\]", text)[1].split(",")) == extras.keys() - {"dev", "testing"}
    run(require("keepwire"), "check", env=dict(re.findall(r"^[^#\n]*(KEEPWIRE_\w+)=(\S+)", text, re.M)))


@examples("toml")
def test_the_manuals_settings_exist_and_take_those_values(text):
    values = tomllib.loads(text)
    if isinstance(values.get("apps"), dict):  # A fragment of one app.
        values["apps"] = [values["apps"]]
    try:
        Settings.model_validate(values)
    except ValidationError as error:  # A fragment may leave out what goes with it.
        wrong = [each for each in error.errors() if each["type"] != "missing"]
        assert [each for each in wrong if not re.search("needs|which no", each["msg"])] == []


@examples("nginx")
def test_nginx_accepts_the_manuals_locations(text, tmp_path):
    (tmp_path / "site.conf").write_text(f"server {{ listen 127.0.0.1:{free_port()};\n{text}}}")
    (tmp_path / "nginx.conf").write_text(MAIN)
    run(require("nginx"), "-t", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr")


@examples("yaml", having="^(remote_write|scrape_configs|metric_relabel_configs):")
def test_prometheus_accepts_the_manuals_examples(text, tmp_path):
    config = yaml.safe_load(text)
    if "metric_relabel_configs" in config:
        config = {"scrape_configs": [{"job_name": "any", **config}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    run(require("promtool"), "check", "config", "--syntax-only", tmp_path / "prometheus.yml")
