"""Nothing of a deleted tenant reaches the next one with its id or name."""

from datetime import UTC, datetime

import pytest

from keepwire.tenants import usage
from keepwire.tenants.directory import Directory
from keepwire.tenants.errors import Invalid
from keepwire.tenants.meter import Meter, Sheet
from keepwire.tenants.policy import Action
from keepwire.tenants.roster import Roster
from keepwire.tenants.startup import prepare
from keepwire.tenants.sync import Sync

BY = {"actor": "test"}
SHOP = {"id": "7", "key": "k", "secret": "s"}


def create_both(registry, **account):
    made = registry.create_account({"name": "acme", **account}, **BY)
    return made, registry.create_app(SHOP | {"account": "acme"}, **BY)


def use(registry, account, app, messages):
    sheet = Sheet(str(datetime.now(UTC).date()), "run", [(("messages", account, app), messages)])
    usage.record(registry.store, sheet, sheet.lines)


def used(registry, **whose):
    return sorted((row.account, row.app, row.amounts["messages"]) for row in registry.usage(**whose))


def test_the_first_holder_has_the_name_as_its_identity_and_no_later_one_shares_any(registry):
    identities = []
    for _ in range(3):
        identities += (entry.identity for entry in create_both(registry))
        registry.delete_account("acme", with_apps=True, **BY)
    assert identities[:2] == ["acme", "7"] and len(set(identities)) == 6


def test_an_identity_outlasts_changes_and_cannot_be_taken_as_a_name(registry):
    registry.delete_app(registry.create_app(SHOP, **BY).id, **BY)
    identity = registry.create_app(SHOP, **BY).identity
    registry.rotate_secret("7", **BY)
    assert registry.update_app("7", {"key": "new", "incarnation": None}, **BY).identity == identity
    with pytest.raises(Invalid, match="id: cannot end in ~"):
        registry.create_app({"id": identity}, **BY)


def test_usage_and_the_log_stay_with_their_owner(registry):
    create_both(registry)
    use(registry, "acme", "7", 5)
    registry.record_action("login", "x", account="acme", detail="from 192.0.2.1", actor="account acme")
    registry.delete_account("acme", with_apps=True, **BY)

    account, app = create_both(registry)
    assert used(registry, account="acme") == used(registry, app="7") == []
    log = [(action.action, action.account) for action in registry.actions(account="acme")]
    assert log == [("app.create", "acme"), ("account.create", "acme")]
    use(registry, account.identity, app.identity, 2)
    assert used(registry, account="acme") == used(registry, app="7") == [("acme", "7", 2)]

    registry.delete_account("acme", with_apps=True, **BY)
    assert used(registry, account="acme") == used(registry) == [("acme", "7", 2), ("acme", "7", 5)]


def test_a_successor_within_one_tick_starts_with_its_quotas_whole(registry):
    registry.create_plan({"name": "small", "messages_per_day": 5, "max_connections": 1}, **BY)
    create_both(registry, plan="small")
    directory = Directory(registry.settings)
    roster = Roster(registry.settings, directory)
    roster.refresh()
    meter, old = Meter(registry.settings, directory), directory.by_id["7"]
    old.count_messages(5)
    old.count_connections(1)
    meter.flush()
    Sync(registry.settings, registry.store).move_usage()

    registry.delete_account("acme", with_apps=True, **BY)
    create_both(registry, plan="small")
    assert roster.refresh() == [old] and old.refusal(Action.STAY, 0).cause == "app_disabled"
    meter.tick()
    meter.flush()
    new = directory.by_id["7"]
    assert new.refusal(Action.PUBLISH, 0) is new.refusal(Action.CONNECT, 0) is None
    assert new.owner != old.owner


def test_a_name_that_was_in_the_settings_counts_as_used(open_registry, database):
    fixed = open_registry(database=database, apps=[SHOP], accounts=[{"name": "acme"}])
    prepare(fixed.settings)
    registry = open_registry(database=database)
    assert registry.create_account({"name": "acme"}, **BY).identity != "acme"
    assert registry.create_app(SHOP | {"incarnation": "0"}, **BY).identity == "7"


def test_a_new_incarnation_in_the_settings_has_no_password(open_registry):
    open_registry(accounts=[{"name": "acme"}]).set_password("acme", "the first holder's", **BY)
    successor = open_registry(accounts=[{"name": "acme", "incarnation": 1}])
    assert not successor.check_password("acme", "the first holder's")


def test_the_settings_are_warned_of_a_deleted_apps_id(open_registry, monkeypatch):
    warned = []
    monkeypatch.setattr("keepwire.tenants.registry.log.warning", lambda _, **facts: warned.append(facts))
    registry = open_registry()
    registry.delete_app(registry.create_app(SHOP, **BY).id, **BY)
    for _ in range(2):
        prepare(open_registry(apps=[SHOP]).settings)
    assert warned == [{"kind": "app", "name": "7"}]


def test_names_that_were_deleted_before_the_migration_count_as_used(registry, open_registry, database):
    create_both(registry)
    registry.delete_account("acme", with_apps=True, **BY)
    use(registry, "gone", "8", 1)
    with registry.store.write() as db:
        for undone in ("TABLE used_names", "INDEX ix_usage_account", "INDEX ix_actions_account"):
            db.exec_driver_sql(f"DROP {undone}")
        db.exec_driver_sql("DROP INDEX ix_actions_trimmed_with")
        db.exec_driver_sql("ALTER TABLE actions DROP COLUMN trimmed_with")
        for table in ("invitations", "operator_webhooks", "idempotency_keys"):
            db.exec_driver_sql(f"DROP TABLE {table}")
        db.exec_driver_sql("ALTER TABLE state DROP COLUMN store_id")
        db.exec_driver_sql("UPDATE alembic_version SET version_num = '0002'")
    migrated = open_registry(database=database)
    assert all(entry.incarnation for entry in create_both(migrated))
    assert migrated.create_account({"name": "gone"}, **BY).incarnation
    assert [bool(migrated.create_app({"id": each}, **BY).incarnation) for each in "89"] == [True, False]
