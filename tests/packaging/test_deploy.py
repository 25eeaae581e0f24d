"""The files in deploy/, under the real programs. tests.support.nginx runs nginx.conf."""

import getpass
import subprocess
import sys

import psutil
import pytest

from tests.packaging.builds import run
from tests.support.nginx import adapted
from tests.support.server import KEEPWIRE, Server
from tests.support.services import ROOT, free_port, require, wait_for_port
from tests.support.waiting import PATIENCE, eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="deploy/ is for Linux")]

INSTALLED = {"/opt/keepwire/current/bin/keepwire": KEEPWIRE}


def test_systemd_finds_nothing_wrong_with_the_units(tmp_path):
    names = [path.name for kind in ("service", "socket", "timer") for path in ROOT.glob(f"deploy/*.{kind}")]
    units = [tmp_path / name for name in names]
    for unit in units:
        unit.write_text(adapted(unit.name, INSTALLED if unit.suffix == ".service" else {}))
    result = subprocess.run([require("systemd-analyze"), "verify", *units], capture_output=True, text=True)
    # A misspelt setting is only a warning.
    assert (result.returncode, [line for line in result.stderr.splitlines() if "keepwire" in line]) == (0, [])


async def test_it_serves_and_upgrades_on_the_socket_that_systemd_passes(connect):
    unit = dict(line.split("=", 1) for line in adapted("keepwire.socket", {}).splitlines() if "=" in line)
    address = f"127.0.0.1:{(port := free_port())}"
    wrapper = [
        require("systemd-socket-activate"),
        f"--listen={address}",
        f"--fdname={unit['FileDescriptorName']}",
    ]
    server = Server({"port": port}, wrapper=wrapper)
    try:
        server.spawn()
        wait_for_port(port, server.process)  # The first connection starts the service.
        server.address = address
        assert server.wait_ready()["addresses"]["public"] == [address]
        client = await connect(server)
        server.upgrade()
        await client.subscribe("before")
        await (await connect(server)).subscribe("after")
    finally:
        server.close()


async def test_supervisord_runs_upgrades_and_stops_it(tmp_path, connect):
    server = Server(folder=tmp_path)
    paths = {"/etc/keepwire/keepwire.toml": server.config_path, "/var/lib/keepwire": server.data_dir}
    stanza = adapted("supervisord.conf", INSTALLED | paths | {"user=keepwire": f"user={getpass.getuser()}"})
    config = tmp_path / "supervisord.conf"
    config.write_text(f"""{stanza}stdout_logfile={server.log_path}
[supervisord]
nodaemon=true
[unix_http_server]
file=supervisor.sock
[rpcinterface:supervisor]
supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface
[supervisorctl]
serverurl=unix://supervisor.sock
""")

    def supervisorctl(*words):
        return run(require("supervisorctl"), "-c", config, *words, cwd=tmp_path)

    server.process = subprocess.Popen(
        [require("supervisord"), "-c", config], cwd=tmp_path, start_new_session=True
    )
    try:
        server.address = server.wait_ready()["addresses"]["public"][0]
        client, keeper = await connect(server), supervisorctl("pid", "keepwire")
        assert psutil.Process(int(keeper)).environ()["HOME"] == str(server.data_dir)
        supervisorctl("signal", "HUP", "keepwire")
        await eventually(lambda: server.wait_ready()["last_upgrade"], 3 * PATIENCE)
        await client.subscribe("still-here")
        assert supervisorctl("pid", "keepwire") == keeper
        supervisorctl("stop", "keepwire")
        assert await client.closed() == 4200
    finally:
        server.close()
