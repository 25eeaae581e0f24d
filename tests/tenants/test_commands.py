import json
import shutil
import sqlite3
import stat
import subprocess
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from keepwire.tenants import usage
from keepwire.tenants.meter import Sheet
from tests.node.namespaces import unshare
from tests.support.server import KEEPWIRE

pytestmark = pytest.mark.slow


def test_an_apps_life_from_the_command_line(keepwire):
    app = keepwire.json("apps", "create", "Shop", "max_connections=5")
    assert (app["name"], app["max_connections"]) == ("Shop", 5)
    for listing in (keepwire("apps", "list"), keepwire("apps", "list", "--json")):
        assert app["key"] in listing and app["secret"] not in listing
    assert app["secret"] in keepwire("apps", "show", app["id"])

    changed = keepwire.json(
        *(
            "apps",
            "set",
            app["id"],
            "max_connections=",
            "client-events=false",
            "allowed_origins=a.test, b.test",
        ),
        'channels=[{match = "chat-*", history = 10}]',
        'webhooks=[{"url": "https://example.com/?a=b"}]',
    )
    assert (changed["max_connections"], changed["client_events"]) == (None, False)
    assert changed["allowed_origins"] == ["a.test", "b.test"]
    assert changed["channels"][0]["history"] == 10
    assert changed["webhooks"][0]["url"] == "https://example.com/?a=b"

    assert not keepwire.json("apps", "disable", app["id"])["enabled"]
    assert keepwire.json("apps", "enable", app["id"])["enabled"]
    assert keepwire.json("apps", "rotate", app["id"], "--overlap", "2h")["previous_secret"] == app["secret"]
    assert "--yes" in keepwire.fails("apps", "delete", app["id"])
    keepwire("apps", "delete", app["id"], "--yes")
    assert keepwire.json("apps", "list") == []
    assert keepwire.json("accounts", "log")[0]["action"] == "app.delete"


def test_an_accounts_life_from_the_command_line(keepwire, open_registry):
    keepwire("plans", "create", "small", "max_apps=1")
    assert keepwire.json("plans", "set", "small", "publish_rate=5/s")["publish_rate"] == "5/s"
    assert "5/s" in keepwire("plans", "list") and "max_series" in keepwire("plans", "show", "small")
    assert (
        keepwire.json("accounts", "create", "acme", "plan=small", "expires=2001-01-01")["state"] == "expired"
    )
    recently = datetime.now(UTC).date() - timedelta(1)
    assert keepwire.json("accounts", "set", "acme", f"expires={recently}", "grace=7d")["state"] == "grace"
    assert keepwire.json("accounts", "renew", "acme", "--days", 30)["state"] == "active"
    assert keepwire.json("accounts", "renew", "acme", "--until", "9999-12-31")["expires"] == "9999-12-31"
    keepwire("accounts", "suspend", "acme")
    assert "suspended" in keepwire("accounts", "list")
    assert keepwire.json("accounts", "resume", "acme")["state"] == "active"

    keepwire("accounts", "password", "acme", input=" spaces count \r\n")
    assert open_registry().check_password("acme", " spaces count ")
    keepwire("accounts", "password", "acme", "--remove")
    app = keepwire.json("apps", "create", "one", "--account", "acme")
    assert "max_apps = 1" in keepwire.fails("apps", "create", "two", "--account", "acme")
    shown = keepwire.json("accounts", "show", "acme")
    assert (shown["apps"], shown["has_password"]) == ([app["id"]], False)
    keepwire("accounts", "delete", "acme", "--with-apps", "--yes")
    keepwire("plans", "delete", "small", "--yes")
    assert keepwire.json("accounts", "list") == keepwire.json("plans", "list") == []


def test_mistakes_are_explained(keepwire):
    app = keepwire.json("apps", "create", "Shop")["id"]
    assert 'no app "7"' in keepwire.fails("apps", "show", "7")
    assert 'no app "7"' in keepwire.fails("apps", "usage", "7")
    assert 'no account "x"' in keepwire.fails("accounts", "usage", "x")
    assert "SETTING=VALUE" in keepwire.fails("apps", "set", app, "max_batch", "5")
    assert '"max_batch"' in keepwire.fails("apps", "set", app, "max_bach=5")
    assert "JSON or TOML" in keepwire.fails("apps", "set", app, "channels=[{match: a}]")
    assert "--overlap: expected a time" in keepwire.fails("apps", "rotate", app, "--overlap", "soon")


def test_apps_from_variables_are_listed_and_read_only(keepwire, monkeypatch):
    for name in ("ID", "KEY", "SECRET"):
        monkeypatch.setenv(f"KEEPWIRE_APP_{name}", name.lower())
    assert [(app["id"], app["read_only"]) for app in keepwire.json("apps", "list")] == [("id", True)]
    assert "settings file or variables" in keepwire.fails("apps", "disable", "id")


def test_names_stay_text_on_a_terminal(keepwire):
    keepwire("apps", "create", "[bold]x[/red] :smile: \x1b[2J\x08Zoë")
    for shown in (keepwire("apps", "list"), keepwire("accounts", "log")):
        assert r"[bold]x[/red] :smile: \x1b[2J\x08" in shown
        assert len(shown.splitlines()) == 2
    assert "[/red]" in keepwire.fails("apps", "show", "[/red]")


def test_usage_prints_as_a_table_json_or_csv(keepwire, open_registry):
    for day in ("2030-01-01", "2030-01-02"):
        usage.record(
            open_registry().store, Sheet(day, "run", []), [(("messages", "acme", "1"), 3_000_000_000)]
        )
    assert keepwire("apps", "usage").splitlines()[1].split() == ["2030-01-01", "acme", "1", "3000000000", "0"]
    assert [row["day"] for row in keepwire.json("apps", "usage", "1", "--until", "2030-01-01")] == [
        "2030-01-01"
    ]
    exported = keepwire("accounts", "usage", "acme", "--since", "2030-01-02", "--csv")
    assert exported.splitlines()[1:] == ['"2030-01-02","acme","1",3000000000,0']


def test_a_backup_has_what_is_committed_and_nothing_that_is_not(keepwire, open_registry, tmp_path):
    registry = open_registry()
    app = registry.create_app({}, actor="test")
    with registry.together():
        registry.create_app({}, actor="test")
        copied = keepwire.json("backup", tmp_path / "copy")
    assert list(copied["files"]) == [path.name for path in (tmp_path / "copy").iterdir()] == ["tenants.db"]
    assert stat.S_IMODE((tmp_path / "copy/tenants.db").stat().st_mode) == 0o600
    assert open_registry("copy").apps() == [app]


@pytest.mark.parametrize("state", ["stopped", "serving", "copied with its log"])
def test_a_backup_works_from_a_folder_that_is_read_only(open_registry, tmp_path, state):
    registry, source = open_registry(), tmp_path / "data"
    app = registry.create_app({}, actor="test")
    if state == "stopped":
        registry.close()
    elif state == "copied with its log":
        source = shutil.copytree(source, tmp_path / "snapshot", ignore=shutil.ignore_patterns("*-shm"))
    read_only = unshare("--mount", first=f"mount --bind -o ro {source} {source}")
    subprocess.run([*read_only, KEEPWIRE, "backup", tmp_path / "copy", "--data-dir", source], check=True)
    assert [path.name for path in (tmp_path / "copy").iterdir()] == ["tenants.db"]
    assert open_registry("copy").apps() == [app]


def test_a_backup_overwrites_nothing_and_a_failed_one_leaves_nothing(keepwire, tmp_path):
    assert "no data folder" in keepwire.fails("backup", tmp_path / "copy")
    keepwire("apps", "create", "Shop")
    assert "inside the data folder" in keepwire.fails("backup", keepwire.data_dir / "copy")
    assert "already exists" in keepwire.fails("backup", tmp_path)
    (keepwire.data_dir / "zz.db").write_bytes(b"not a database" * 100)
    assert "zz.db" in keepwire.fails("backup", tmp_path / "copy")
    assert list((tmp_path / "copy").iterdir()) == []


def test_a_backup_says_that_it_leaves_postgresql_out(keepwire, tmp_path, monkeypatch):
    keepwire.data_dir.mkdir()
    with closing(sqlite3.connect(keepwire.data_dir / "other.db")) as db:
        db.execute("CREATE TABLE t (x)")
    monkeypatch.setenv("KEEPWIRE_DATABASE", "postgresql://127.0.0.1/never-opened")
    printed = keepwire("backup", tmp_path / "copy")
    assert "other.db" in printed and "pg_dump" in printed


def test_commands_pass_over_served_settings_that_only_a_later_release_knows(keepwire):
    app = {"id": "7", "key": "k", "secret": "s", "from_later": 1}
    (keepwire.data_dir / "run").mkdir(parents=True)
    (keepwire.data_dir / "run/settings.json").write_text(json.dumps({"apps": [app], "from_later": 1}))
    assert [each["id"] for each in keepwire.json("apps", "list")] == ["7"]
