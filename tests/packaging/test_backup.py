"""Backups as the shipped timer makes them."""

import re
import shlex
import stat

import pytest

from keepwire.settings.sources import load
from keepwire.tenants.locks import locked
from tests.support.nginx import adapted
from tests.support.server import APP, Server
from tests.tenants.conftest import keepwire  # noqa: F401

pytestmark = pytest.mark.slow


def metric(server, name):
    found = re.search(rf"^keepwire_{name} (.*)", server.console_get("/metrics"), re.M)
    return found and float(found[1])


async def test_the_units_command_makes_a_copy_that_serves_with_the_same_settings(serve, connect, tmp_path):
    app = APP.config(publish_rate="5/min", channels=[{"match": "kept-*", "history": 5}])
    server = serve({"apps": [app]}, env={"KEEPWIRE_PATH_PREFIX": "/sockets"}, args=["--verbose"])
    stored = server.cli("apps", "create", "Shop", "--json").stdout
    paths = {"/var/lib/keepwire-backups": tmp_path / "backups", "/var/lib/keepwire": server.data_dir}
    command = shlex.split(re.search("ExecStart=(.*)", adapted("keepwire-backup.service", paths))[1])[1:]
    assert (metric(server, "backup_timestamp_seconds"), metric(server, "backup_failing")) == (None, 0)

    (server.data_dir / "damaged.db").write_text("not a database" * 100)
    assert server.cli(*command, check=False).returncode == 1
    assert (metric(server, "backup_timestamp_seconds"), metric(server, "backup_failing")) == (None, 1)
    (server.data_dir / "damaged.db").unlink()
    server.cli(*command)
    assert metric(server, "backup_timestamp_seconds") and metric(server, "backup_failing") == 0

    (config,) = tmp_path.glob("backups/*/keepwire.toml")
    expected = load(server.config_path, {"verbose": True}, server.env)
    assert load(config, environ={}) == expected.model_copy(update={"data_dir": config.parent})
    assert stat.S_IMODE(config.stat().st_mode) == 0o600
    restored = Server(folder=tmp_path / "restored", console=False)
    restored.config_path, restored.data_dir = config, config.parent
    with restored:
        await (await connect(restored)).subscribe("kept-news")
        assert re.search(r'"key": "\w+"', stored)[0] in restored.cli("apps", "list", "--json").stdout


def test_rotation_removes_only_its_own_old_copies_and_none_after_a_failure(keepwire, tmp_path):  # noqa: F811
    keepwire("apps", "create", "Shop")
    folder = tmp_path / "backups"
    others = [folder / "mine", folder / "2001-01-01T000000.000"]
    (others[1] / "run").mkdir(parents=True)
    (others[1] / "run/settings.json").write_text("{}")  # It has been served.
    others[0].mkdir()
    made = [keepwire.json("backup", folder, "--keep", 2) for _ in range(3)]
    assert [each["removed"] for each in made] == [[], [], [made[0]["destination"]]]

    with locked(folder / ".lock"):
        assert "another process" in keepwire.fails("backup", folder, "--keep", 1)
    (keepwire.data_dir / "damaged.db").write_text("not a database" * 100)
    assert "damaged.db" in keepwire.fails("backup", folder, "--keep", 1)
    kept = {*map(str, others), *(each["destination"] for each in made[1:])}
    assert set(map(str, folder.glob("[!.]*"))) == kept


def test_a_closed_port_stays_closed(keepwire, tmp_path):  # noqa: F811
    keepwire.data_dir.mkdir()
    (config := tmp_path / "keepwire.toml").write_text('port = "off"\nlisten = ["unix:/run/keepwire.sock"]')
    keepwire("backup", tmp_path / "copy", "--config", config)
    assert load(tmp_path / "copy/keepwire.toml", environ={}).port is None
