"""The holder in the files for Compose, Kubernetes and supervisord. Only the last has an engine here."""

import getpass
import json
import subprocess
from asyncio import to_thread

import pytest
import yaml

from tests.packaging.builds import run
from tests.support.nginx import adapted
from tests.support.server import KEEPWIRE, Server
from tests.support.services import ROOT, from_conda_forge, require
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("file", "count"), [("compose.single.yaml", 1), ("compose.yaml", 2)])
def test_in_compose_each_server_has_a_holder_that_a_new_build_leaves_alone(file, count):
    secrets = dict.fromkeys(("POSTGRES_PASSWORD", "REDIS_PASSWORD", "KEEPWIRE_ADMIN_TOKEN"), "0f" * 24)
    command = [from_conda_forge("docker-compose"), "-f", ROOT / "deploy" / file, "config", "--format=json"]
    services = json.loads(run(*command, env=secrets))["services"]
    servers = [each for each in services.values() if "build" in each]
    assert len({each["network_mode"] for each in servers}) == count
    for server in servers:
        holder = services[name := server["network_mode"].removeprefix("service:")]
        assert holder["command"] == ["hold"] and holder["healthcheck"] == {"disable": True}
        assert (holder["volumes"], holder["ulimits"]) == (server["volumes"], server["ulimits"])
        assert name in server["depends_on"] and not {"build", "depends_on"} & holder.keys()
        assert holder["image"] != server.get("image") and holder["pull_policy"] == "never"
        assert not {"ports", "networks", "hostname"} & server.keys()  # Docker refuses them there.


def test_in_a_pod_the_holder_shares_the_data_folder_and_ends_before_the_server():
    manifests = yaml.safe_load_all((ROOT / "deploy/kubernetes/keepwire.yaml").read_text())
    (pod,) = [each["spec"]["template"]["spec"] for each in manifests if each["kind"] == "StatefulSet"]
    server, holder = pod["containers"]
    assert (holder["args"], holder["volumeMounts"]) == (["hold"], server["volumeMounts"])
    assert holder["env"] == [each for each in server["env"] if each["name"] == "KEEPWIRE_DATA_DIR"]
    assert "preStop" in server["lifecycle"] and "lifecycle" not in holder


async def test_under_supervisord_a_restart_keeps_everyone_and_a_shutdown_drains(tmp_path, connect):
    server, config = Server(folder=tmp_path, console=False), tmp_path / "supervisord.conf"
    changes = {"/opt/keepwire/current/bin/keepwire": KEEPWIRE, "/var/lib/keepwire": server.data_dir}
    changes["user=keepwire"] = f"user={getpass.getuser()}"
    config.write_text(f"""{adapted("supervisord-holder.conf", changes)}
{adapted("supervisord.conf", changes | {"/etc/keepwire/keepwire.toml": server.config_path})}
[supervisord]
nodaemon=true
childlogdir={tmp_path}
[unix_http_server]
file=supervisor.sock
[rpcinterface:supervisor]
supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface
[supervisorctl]
serverurl=unix://supervisor.sock
""")
    command = [require("supervisord"), "-c", config]
    server.process = subprocess.Popen(command, env=server.env, cwd=tmp_path, start_new_session=True)
    try:
        first = await eventually(lambda: server.wait_ready()["holder"] and server.status())
        server.address = first["addresses"]["public"][0]
        client = await connect(server)
        await to_thread(run, require("supervisorctl"), "-c", config, "restart", "keepwire", cwd=tmp_path)
        await client.subscribe("still-here")
        assert server.wait_ready()["pid"] != first["pid"]
        server.process.terminate()
        assert await client.closed() == 4200
        await to_thread(server.process.wait, PATIENCE)
    finally:
        server.close()
