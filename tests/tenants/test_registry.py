from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

import pytest

from keepwire.tenants import actions
from keepwire.tenants.errors import Conflict, Invalid, NotFound, ReadOnly

BY = {"actor": "test"}
FILE = {
    "plans": [{"name": "gold", "max_apps": 2}],
    "accounts": [{"name": "house", "plan": "gold"}],
    "apps": [{"id": "1", "key": "filekey", "secret": "s", "account": "house"}],
}


def test_an_app_gets_credentials_that_every_sdk_accepts(registry):
    app, other = (registry.create_app({"name": "Shop"}, **BY) for _ in range(2))
    assert app.id.isdigit() and int(app.id) < 2**31
    assert app.key.isalnum() and app.secret.isalnum()
    assert not {app.id, app.key, app.secret} & {other.id, other.key, other.secret}
    assert registry.app(app.id) == app


def test_settings_are_written_as_in_the_file_and_none_restores_the_default(registry):
    app = registry.create_app({"max_batch": 3}, **BY)
    changes = {"max_event_size": "1KB", "publish_rate": "5/min", "channels": [{"match": "a*", "history": 9}]}
    registry.update_app(app.id, changes, **BY)
    stored = registry.app(app.id)
    assert (stored.max_batch, stored.max_event_size, stored.publish_rate) == (3, 1024, (5, 60))
    assert stored.channels[0].history == 9
    assert registry.update_app(app.id, {"max_event_size": None}, **BY).max_event_size == 100 * 1024


def test_a_bad_change_names_its_setting_and_changes_nothing(registry):
    app = registry.create_app({"channels": [{"match": "*", "history": 5}]}, **BY)
    revision = registry.revision()
    for changes, message in [
        (
            {"max_conections": 5},
            'max_conections: unknown setting; the nearest valid name is "max_connections"',
        ),
        ({"max_conections": None}, "unknown setting"),
        ({"name": "ok", "max_batch": "many"}, "max_batch: expected .* got 'many'"),
        ({"webhooks": [{"url": "ftp://x"}]}, r"webhooks\[0\].url: expected a URL"),
        ({"webhooks": [{"url": "http://x", "evnts": []}]}, r"webhooks\[0\].evnts: unknown"),
        ({"when_slow": "drop"}, "have history"),
        ({"secret": None}, "secret: is required"),
        ({"id": "2"}, "id: cannot be changed"),
        ({"account": "nobody"}, 'account: there is no account "nobody"'),
        ({"account": "a\0b"}, "control characters"),
        ({"name": "\ud800"}, "name: "),
        ({"webhooks": [{"url": "http://x/" + "x" * 70_000}]}, "64 KB"),
    ]:
        with pytest.raises(Invalid, match=message):
            registry.update_app(app.id, changes, **BY)
    assert (registry.app(app.id), registry.revision()) == (app, revision)


def test_what_does_not_exist_is_not_found(registry):
    for name in ("missing", "nul\0", "' OR ''='"):
        for look in (registry.app, registry.account, registry.plan):
            with pytest.raises(NotFound):
                look(name)
        for act in (
            registry.delete_app,
            registry.delete_account,
            registry.delete_plan,
            registry.rotate_secret,
        ):
            with pytest.raises(NotFound):
                act(name, **BY)


def test_entries_of_the_file_are_listed_but_cannot_be_changed_or_shadowed(open_registry, database):
    registry = open_registry(database=database, **FILE)
    stored = registry.create_app({"account": "house"}, **BY)
    assert [(app.id, registry.is_read_only(app)) for app in registry.apps("house")] == [
        ("1", True),
        (stored.id, False),
    ]
    for change in (
        lambda: registry.update_app("1", {"enabled": False}, **BY),
        lambda: registry.rotate_secret("1", **BY),
        lambda: registry.delete_app("1", **BY),
        lambda: registry.renew_account("house", days=1, **BY),
        lambda: registry.delete_account("house", with_apps=True, **BY),
        lambda: registry.update_plan("gold", {"max_apps": 9}, **BY),
    ):
        with pytest.raises(ReadOnly, match="settings file"):
            change()
    for clash in (
        lambda: registry.create_app({"id": "1"}, **BY),
        lambda: registry.create_app({"key": stored.key}, **BY),
        lambda: registry.update_app(stored.id, {"key": "filekey"}, **BY),
        lambda: registry.create_account({"name": "house"}, **BY),
        lambda: registry.create_plan({"name": "gold"}, **BY),
    ):
        with pytest.raises(Conflict, match=r"already exists|has the key"):
            clash()


def test_max_apps_counts_the_files_apps_and_holds_in_a_race(open_registry, database):
    registry = open_registry(database=database, **FILE)

    def create(_):
        with suppress(Conflict):
            registry.create_app({"account": "house"}, **BY)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(create, range(4)))
    assert len(registry.apps("house")) == 2
    outsider = registry.create_app({}, **BY)
    with pytest.raises(Conflict, match="max_apps = 2"):
        registry.update_app(outsider.id, {"account": "house"}, **BY)


def test_an_account_over_a_lowered_limit_can_still_change_its_apps(registry):
    registry.create_plan({"name": "p"}, **BY)
    registry.create_account({"name": "a", "plan": "p"}, **BY)
    app = registry.create_app({"account": "a"}, **BY)
    registry.update_plan("p", {"max_apps": 0}, **BY)
    assert registry.update_app(app.id, {"account": "a", "name": "x"}, **BY).name == "x"


def test_rotation_keeps_only_the_secret_that_was_in_use(registry):
    first = registry.create_app({}, **BY)
    second = registry.rotate_secret(first.id, 600, **BY)
    assert second.previous_secret == first.secret != second.secret
    assert 500 < (second.previous_secret_until - datetime.now(UTC)).total_seconds() <= 600
    assert registry.rotate_secret(first.id, **BY).previous_secret == second.secret
    assert registry.rotate_secret(first.id, 0, **BY).previous_secret is None


def test_renewal_adds_to_time_that_is_left_but_not_to_time_that_has_passed(registry):
    registry.create_account({"name": "early", "expires": "2999-01-01"}, **BY)
    registry.create_account({"name": "late", "expires": "2001-01-01"}, **BY)
    assert registry.renew_account("early", days=30, **BY).expires == date(2999, 1, 31)
    before = datetime.now(UTC).date()
    start = registry.renew_account("late", days=30, **BY).expires - timedelta(30)
    assert before <= start <= datetime.now(UTC).date()
    for bad in ({}, {"days": 0}, {"days": 10**9}, {"until": date(2001, 1, 1)}):
        with pytest.raises(Invalid):
            registry.renew_account("late", **bad, **BY)


def test_nothing_is_deleted_from_under_what_depends_on_it(registry):
    registry.create_plan({"name": "p"}, **BY)
    with pytest.raises(Invalid, match='no plan "q"'):
        registry.create_account({"name": "a", "plan": "q"}, **BY)
    registry.create_account({"name": "a", "plan": "p"}, **BY)
    registry.create_app({"account": "a"}, **BY)
    other = registry.create_app({}, **BY)
    with pytest.raises(Conflict, match="still has accounts"):
        registry.delete_plan("p", **BY)
    with pytest.raises(Conflict, match="still has apps"):
        registry.delete_account("a", **BY)
    registry.delete_account("a", with_apps=True, **BY)
    registry.delete_plan("p", **BY)
    assert (registry.plans(), registry.accounts(), registry.apps()) == ([], [], [other])


def test_a_password_is_hashed_and_goes_with_its_account(registry):
    registry.create_account({"name": "a"}, **BY)
    assert not registry.check_password("a", "")
    with pytest.raises(Invalid, match="8 to 1024"):
        registry.set_password("a", "short", **BY)
    registry.set_password("a", "pässword one", **BY)
    assert registry.check_password("a", "pässword one")
    assert not registry.check_password("a", "pässword two")
    with registry.store.read() as db:
        assert db.exec_driver_sql("SELECT hash FROM passwords").scalar().startswith("$argon2id$")
    stamp = registry.password_stamp("a")
    registry.set_password("a", "pässword two", **BY)
    assert registry.password_stamp("a") not in (stamp, None)
    registry.delete_account("a", **BY)
    registry.create_account({"name": "a"}, **BY)
    assert not registry.check_password("a", "pässword two")


def test_a_files_account_can_log_in_only_while_it_is_in_the_file(open_registry):
    registry = open_registry(**FILE)
    registry.set_password("house", "long enough", **BY)
    assert registry.check_password("house", "long enough")
    later = open_registry()
    assert not later.check_password("house", "long enough")
    later.create_account({"name": "house"}, **BY)
    assert not later.check_password("house", "long enough")


def test_the_log_says_who_did_what_and_holds_no_secret(registry):
    registry.create_account({"name": "a"}, actor="ann")
    hook = {"url": "https://example.com/?hush"}
    app = registry.create_app({"account": "a", "secret": "hush", "webhooks": [hook]}, actor="bob")
    rotated = registry.rotate_secret(app.id, actor="cy")
    registry.record_action("token.create", "line\nbreak", actor="dee")
    log = registry.actions()
    assert [(entry.actor, entry.action) for entry in log] == [
        ("dee", "token.create"),
        ("cy", "app.rotate"),
        ("bob", "app.create"),
        ("ann", "account.create"),
    ]
    assert "hush" not in str(log) and rotated.secret not in str(log) and "\n" not in log[0].target
    assert registry.actions(account="a") == log[1:]
    assert registry.actions(before=log[1].id, limit=1) == [log[2]]


def test_the_log_keeps_only_its_latest_entries(registry, monkeypatch):
    monkeypatch.setattr(actions, "KEPT", 3)
    for number in range(6):
        registry.record_action("test", str(number), **BY)
    monkeypatch.undo()
    assert [entry.target for entry in registry.actions()] == ["5", "4", "3"]


def test_entries_that_the_first_release_wrote_are_trimmed_with_their_actors_others(registry, monkeypatch):
    for actor in ("bob", "ann", "ann (token 1a)", "ann (token 2b)"):
        registry.record_action("test", "old", actor=actor)
    with registry.store.write() as db:
        db.exec_driver_sql("UPDATE actions SET trimmed_with = NULL")
    monkeypatch.setattr(actions, "KEPT", 2)
    registry.record_action("test", "new", actor="ann")
    monkeypatch.undo()
    assert [entry.actor for entry in registry.actions()] == ["ann", "ann (token 2b)", "bob"]


def test_trimming_the_log_does_not_read_other_actors_entries(open_registry, monkeypatch):
    def instructions_with(others):
        counted = []
        with registry.store.write() as db:
            for _ in range(others):
                actions.record(db, "bob", "test", "", None, "")
            sqlite = db.connection.driver_connection
            sqlite.set_progress_handler(lambda: counted.append(1), 1)
            with monkeypatch.context() as patch:
                patch.setattr(actions, "KEPT", 3)
                actions.record(db, "ann", "test", "", None, "")
            sqlite.set_progress_handler(None, 1)
        return len(counted)

    registry = open_registry()
    few, many = instructions_with(5), instructions_with(300)
    assert 0 < many < few + 300


@pytest.mark.parametrize(("undo", "left"), [(False, ["1", "3"]), (True, [])])
def test_changes_made_together_fail_alone_and_can_all_be_undone(registry, undo, left):
    with registry.together(undo=undo):
        registry.create_app({"id": "1"}, **BY)
        with pytest.raises(Invalid):
            registry.create_app({"id": "2", "account": "nobody"}, **BY)
        registry.create_app({"id": "3"}, **BY)
    assert [app.id for app in registry.apps()] == left
