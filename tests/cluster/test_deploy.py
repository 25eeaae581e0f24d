"""The deployment files, as far as they can be tried without Docker or Kubernetes."""

import json
import subprocess

import pytest
import yaml

from keepwire.settings.sources import load
from tests.support.api import fetch
from tests.support.redis import Redis
from tests.support.server import Server
from tests.support.services import ROOT, from_conda_forge

pytestmark = pytest.mark.slow


def test_compose_accepts_the_file_and_keepwire_its_settings(tmp_path):
    secrets = dict.fromkeys(("POSTGRES_PASSWORD", "REDIS_PASSWORD", "KEEPWIRE_ADMIN_TOKEN"), "0f" * 24)
    command = [
        from_conda_forge("docker-compose"),
        "-f",
        ROOT / "deploy/compose.yaml",
        "config",
        "--format=json",
    ]
    node = json.loads(subprocess.check_output(command, env=secrets))["services"]["node-2"]
    assert "is valid" in Server(folder=tmp_path, env=node["environment"]).cli("check").stdout
    assert load(environ=node["environment"]).stop_grace < int(node["stop_grace_period"].removesuffix("s"))


async def test_a_pod_without_redis_is_alive_but_not_ready_and_has_time_to_drain(serve):
    text = (ROOT / "deploy/kubernetes/keepwire.yaml").read_text()
    manifests = {each["kind"]: each for each in yaml.safe_load_all(text)}
    variables, pod = manifests["ConfigMap"]["data"], manifests["StatefulSet"]["spec"]["template"]["spec"]
    assert load(environ=variables).stop_grace < pod["terminationGracePeriodSeconds"]
    with Redis() as redis:
        redis.kill()
        node = serve(env=variables | {"KEEPWIRE_REDIS": redis.url})
        assert "is valid" in node.cli("check").stdout
        for probe, status in {"startupProbe": 200, "livenessProbe": 200, "readinessProbe": 503}.items():
            assert (
                await fetch(node.address, pod["containers"][0][probe]["httpGet"]["path"])
            ).status == status
