import json
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from keepwire.tenants import schema
from keepwire.tenants.errors import Invalid, StoreDown
from keepwire.tenants.roster import roster_path
from keepwire.tenants.startup import prepare


def python(code, *args):
    return subprocess.Popen([sys.executable, "-c", code, *map(str, args)], stdout=subprocess.PIPE, text=True)


def output(process):
    printed = process.communicate()[0]
    assert process.returncode == 0
    return printed.strip()


START = """
import sys
from keepwire.settings.server import Settings
from keepwire.tenants.startup import prepare
app = prepare(Settings(data_dir=sys.argv[1], database=sys.argv[2] or None))
print("created" if app else "found", "alembic" in sys.modules)
"""


def test_migrations_make_the_tables_that_the_code_describes(registry):
    with registry.store.read() as db:
        differences = compare_metadata(MigrationContext.configure(db), schema.metadata)
    # Other packages describe the tables that they add.
    assert [change for change in differences if change[0] not in ("remove_table", "remove_index")] == []


@pytest.mark.slow
def test_nodes_that_start_together_migrate_once_and_share_one_first_app(registry, database, tmp_path):
    folders = [tmp_path / f"node{n}" if database else registry.settings.data_dir for n in range(3)]
    nodes = [python(START, folder, database or "") for folder in folders]
    results, loaded_alembic = zip(*(output(node).split() for node in nodes), strict=True)
    assert sorted(results) == ["created", "found", "found"]
    assert sorted(loaded_alembic) == ["False", "False", "True"]
    assert len(registry.apps()) == 1


def test_workers_load_no_database_code():
    code = "import sys, keepwire.tenants.roster, keepwire.tenants.meter; print(*sys.modules)"
    loaded = set(output(python(code)).split())
    assert "msgspec" in loaded
    assert not loaded & {"sqlalchemy", "alembic", "argon2", "psycopg"}


def test_a_store_from_a_later_release_opens_and_keeps_what_that_release_wrote(
    registry, open_registry, database
):
    app = registry.create_app({}, actor="test")
    hook = {"url": "https://example.com/", "retries": 3}
    later = {"id": app.id, "key": app.key, "secret": app.secret, "colour": "red", "webhooks": [hook]}
    with registry.store.write() as db:
        db.execute(text("UPDATE alembic_version SET version_num = '9999'"))
        db.execute(text("ALTER TABLE apps ADD COLUMN region TEXT"))
        db.execute(schema.apps.update().values(settings=json.dumps(later)))

    earlier = open_registry(database=database)
    assert earlier.update_app(app.id, {"max_batch": 5}, actor="test").webhooks[0].url == hook["url"]
    with earlier.store.read() as db:
        assert json.loads(db.scalar(text("SELECT settings FROM apps"))) == later | {"max_batch": 5}


def test_only_the_owner_can_read_the_data_folder(open_registry):
    registry = open_registry()
    registry.create_app({}, actor="test")
    folder = registry.settings.data_dir
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}
    assert modes.pop("data") == modes.pop("run") == 0o700
    assert {"tenants.db", "tenants.db-wal", "roster.json"} <= modes.keys()
    assert set(modes.values()) == {0o600}


def test_files_belong_to_the_folders_owner_even_when_root_runs_the_command(open_registry, tmp_path):
    owner = os.geteuid() or 65534
    (tmp_path / "data").mkdir()
    os.chown(tmp_path / "data", owner, -1)
    open_registry().create_app({}, actor="test")
    assert {path.stat().st_uid for path in (tmp_path / "data").rglob("*")} == {owner}


def test_the_first_app_is_made_once_and_never_again(registry):
    app = prepare(registry.settings)
    assert registry.apps() == [app]
    assert prepare(registry.settings) is None
    registry.delete_app(app.id, actor="test")
    assert prepare(registry.settings) is None
    assert registry.apps() == []


def test_no_first_app_is_made_beside_one_from_the_file(open_registry):
    registry = open_registry(apps=[{"id": "1", "key": "k", "secret": "s"}])
    assert prepare(registry.settings) is None
    assert [app.id for app in registry.apps()] == ["1"]


def test_a_damaged_store_stops_a_start_only_if_there_is_no_roster(open_registry, capsys):
    settings = open_registry().settings
    app = prepare(settings)
    (settings.data_dir / "tenants.db").write_bytes(b"not a database" * 100)
    assert prepare(settings) is None
    assert "starting with the apps last seen" in capsys.readouterr().err
    assert app.key in roster_path(settings).read_text()
    roster_path(settings).unlink()
    with pytest.raises(StoreDown, match=r"tenants\.db.*not a database"):
        prepare(settings)


@pytest.mark.slow
def test_postgresql_going_away_is_a_named_error_that_ends_when_it_returns(
    open_registry, postgres, database_url
):
    registry = open_registry(database=database_url.replace("postgresql://", "postgres://"))
    app = registry.create_app({}, actor="test")
    postgres.stop()
    with pytest.raises(StoreDown, match="PostgreSQL") as error:
        registry.create_app({}, actor="test")
    assert "not-checked" not in str(error.value)
    postgres.start()
    assert registry.apps() == [app]


@pytest.mark.parametrize(
    "url", ["mysql://u:hunter2@127.0.0.1/x", "hunter2", "postgres://u:hunter2@127.0.0.1:port/x"]
)
def test_a_bad_database_url_is_explained_without_its_password(open_registry, url):
    with pytest.raises(Invalid, match="expected a URL such as postgresql://") as error:
        open_registry(database=url)
    assert "hunter2" not in str(error.value)


def test_a_missing_driver_names_the_extra(open_registry, monkeypatch):
    monkeypatch.setattr("keepwire.tenants.postgres.find_spec", lambda name: None)
    with pytest.raises(Invalid, match=r'pip install "\.\[postgres\]"'):
        open_registry(database="postgresql://127.0.0.1/x")


def test_writers_that_race_lose_no_change_and_leave_the_newest_roster(registry, open_registry, database):
    app = registry.create_app({}, actor="test")
    names = ["max_batch", "max_connections", "max_presence_members", "frame_burst"]

    def count_up(name, writer):
        for value in range(1, 11):
            writer.update_app(app.id, {name: value}, actor="test")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count_up, names, [open_registry(database=database) for _ in names]))
    roster = json.loads(roster_path(registry.settings).read_text())
    assert roster["revision"] == registry.revision()
    assert json.loads(roster["apps"][app.id]).items() >= dict.fromkeys(names, 10).items()
