import json

import pytest

from keepwire.system import files
from keepwire.system.sockets import bind_unix
from keepwire.tenants import roster_writer
from keepwire.tenants.directory import Directory
from keepwire.tenants.roster import Roster, roster_path
from keepwire.tenants.sync import Sync

BY = {"actor": "test"}


def follow(settings):
    directory = Directory(settings)
    roster = Roster(settings, directory)
    roster.refresh()
    return directory, roster


def test_only_the_tenants_that_changed_are_touched(open_registry):
    registry = open_registry()
    registry.create_plan({"name": "p"}, **BY)
    registry.create_account({"name": "a", "plan": "p"}, **BY)
    owned, loose = registry.create_app({"account": "a"}, **BY), registry.create_app({}, **BY)
    directory, roster = follow(registry.settings)
    assert roster.refresh() == []

    registry.update_plan("p", {"max_connections": 7}, **BY)
    assert roster.refresh() == [directory.by_id[owned.id]]
    assert directory.quotas["a"].plan.max_connections == 7

    policy = directory.by_key[loose.key]
    registry.delete_app(loose.id, **BY)
    assert roster.refresh() == [policy]
    assert not policy.settings.enabled and loose.key not in directory.by_key


def test_a_change_is_taken_in_steps_between_which_every_app_is_found(open_registry):
    registry = open_registry()
    registry.create_plan({"name": "p"}, **BY)
    registry.create_account({"name": "a", "plan": "p"}, **BY)
    with registry.together():
        apps = [registry.create_app({"account": "a"}, **BY) for _ in range(20)]
    directory, roster = follow(registry.settings)
    registry.update_plan("p", {"max_history_size": 7}, **BY)
    updated = [0]
    for _ in roster.refresh_in_steps():
        policies = [directory.by_id[app.id] for app in apps]
        assert policies == [directory.by_key[app.key] for app in apps]
        assert policies == [directory.by_identity[app.identity] for app in apps]
        updated.append(sum(policy.history_size == 7 for policy in policies))
    assert sorted(set(updated)) == list(range(21))


def test_a_change_that_arrives_during_another_is_taken_after_it(open_registry):
    registry = open_registry()
    app = registry.create_app({}, **BY)
    directory, roster = follow(registry.settings)
    registry.update_app(app.id, {"max_batch": 1}, **BY)
    first = roster.refresh_in_steps()
    next(first)
    registry.update_app(app.id, {"max_batch": 2}, **BY)
    assert roster.refresh() == []
    list(first)
    roster.refresh()
    assert directory.by_id[app.id].settings.max_batch == 2


@pytest.mark.parametrize("content", [b"", b'{"version": 1, "apps"', b"\xff\xfe", b'{"version": 2}', None])
def test_a_damaged_or_lost_roster_leaves_apps_working_until_it_is_rewritten(open_registry, content):
    registry = open_registry()
    app = registry.create_app({}, **BY)
    directory, roster = follow(registry.settings)
    sync, path = Sync(registry.settings, registry.store), roster_path(registry.settings)
    sync.step()
    path.unlink() if content is None else path.write_bytes(content)
    assert roster.refresh() == []
    assert directory.by_id[app.id].settings == app
    sync.step()
    assert follow(registry.settings)[0].by_id[app.id].settings == app


def test_a_bad_entry_keeps_its_last_good_form_and_the_others_still_change(open_registry, capsys):
    registry = open_registry()
    for name in "ab":
        registry.create_app({"id": name, "secret": "hush"}, **BY)
    directory, roster = follow(registry.settings)
    path = roster_path(registry.settings)
    content = json.loads(path.read_text())
    content["apps"]["a"] = content["apps"]["a"][:-1]
    content["apps"]["b"] = json.dumps(json.loads(content["apps"]["b"]) | {"max_batch": 2, "from_later": 1})
    files.replace(path, json.dumps(content).encode())
    assert [policy.settings.max_batch for policy in roster.refresh()] == [2]
    assert directory.by_id["a"].settings.enabled
    logged = capsys.readouterr().err
    assert "stored entry is invalid" in logged and "hush" not in logged


@pytest.mark.slow
def test_a_change_on_one_node_reaches_another_and_an_outage_is_only_reported(
    open_registry, postgres, database_url
):
    here, there = (open_registry(folder, database=database_url) for folder in ("here", "there"))
    sync, (directory, roster) = Sync(there.settings, there.store), follow(there.settings)
    app = here.create_app({}, **BY)
    sync.step()
    written = files.stamp(roster_path(there.settings))
    sync.step()
    assert files.stamp(roster_path(there.settings)) == written

    postgres.stop()
    sync.step()
    roster.refresh()
    assert "PostgreSQL" in sync.problem and sync.failures == 1
    assert directory.by_id[app.id].settings == app

    postgres.start()
    here.update_app(app.id, {"enabled": False}, **BY)
    sync.step()
    assert sync.problem is None
    assert [policy.settings.enabled for policy in roster.refresh()] == [False]


def test_a_change_outlasts_a_silent_worker_and_the_first_start_waits_for_none(open_registry, monkeypatch):
    monkeypatch.setattr(roster_writer, "_WORKER_PATIENCE", 0.01)
    registry = open_registry()
    registry.write_roster()
    with bind_unix(roster_path(registry.settings).with_name("worker-0.sock"), 0o600) as worker:
        worker.setblocking(False)
        assert registry.create_first_app()
        with pytest.raises(BlockingIOError):
            worker.accept()
        app = registry.create_app({}, **BY)
        with worker.accept()[0] as asker:
            assert json.loads(asker.recv(100)) == {"command": "read_roster"}
    assert app.id in follow(registry.settings)[0].by_id
