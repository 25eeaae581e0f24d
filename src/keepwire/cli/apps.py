"""`keepwire apps`"""

from typing import Annotated, Literal

import typer

from keepwire.cli import records
from keepwire.cli.common import ConfigOption, DataDirOption, JsonOption, fail
from keepwire.cli.records import Changes, CsvOption, DayOption, Extras, YesOption, actor, described, opened

apps = typer.Typer(
    help="Create and change apps. A running server follows within a second.", no_args_is_help=True
)

Id = Annotated[str, typer.Argument(metavar="ID", help="The app's id.")]
AccountOption = Annotated[str | None, typer.Option(help="The account's name.")]


@apps.command("list")
def list_apps(
    account: AccountOption = None,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """List apps, without their secrets."""
    columns = "id", "name", "key", "account", "enabled", "read_only"
    with opened(config, data_dir) as registry:
        if account is not None:
            registry.account(account)
        found = [described(registry, app) for app in registry.apps(account)]
    records.print_records([{name: app[name] for name in columns} for app in found], columns, as_json)


@apps.command()
def show(
    app_id: Id, config: ConfigOption = None, data_dir: DataDirOption = None, as_json: JsonOption = False
) -> None:
    """Show an app's credentials and settings."""
    with opened(config, data_dir) as registry:
        records.print_record(described(registry, registry.app(app_id)), as_json)


@apps.command()
def create(
    name: str,
    settings: Extras = None,
    account: AccountOption = None,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create an app, and print its id, key and secret."""
    values = {"name": name, "account": account} | records.parse_settings(settings)
    with opened(config, data_dir) as registry:
        app = registry.create_app(values, actor=actor())
        records.print_record(described(registry, app), as_json, ["id", "key", "secret", *values])


@apps.command("set")
def change(
    app_id: Id,
    settings: Changes,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change settings: keepwire apps set ID max_connections=500 publish_rate=100/min"""
    changes = records.parse_settings(settings)
    with opened(config, data_dir) as registry:
        app = registry.update_app(app_id, changes, actor=actor())
        records.print_record(described(registry, app), as_json, ["id", *changes])


@apps.command()
def enable(
    app_id: Id, config: ConfigOption = None, data_dir: DataDirOption = None, as_json: JsonOption = False
) -> None:
    """Let a disabled app work again."""
    change(app_id, ["enabled=true"], config, data_dir, as_json)


@apps.command()
def disable(
    app_id: Id, config: ConfigOption = None, data_dir: DataDirOption = None, as_json: JsonOption = False
) -> None:
    """Close an app's sockets and refuse its requests."""
    change(app_id, ["enabled=false"], config, data_dir, as_json)


@apps.command()
def rotate(
    app_id: Id,
    overlap: Annotated[str, typer.Option(help="How long the old secret stays valid: 0, 30min, 7d.")] = "1d",
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give an app a new secret."""
    from keepwire.settings.values import parse_seconds

    try:
        seconds = parse_seconds(overlap)
    except ValueError as error:
        fail(f"--overlap: {error}")
    with opened(config, data_dir) as registry:
        app = registry.rotate_secret(app_id, seconds, actor=actor())
        records.print_record(described(registry, app), as_json, ["id", "secret", "previous_secret_until"])


@apps.command()
def token(
    app_id: Id,
    read: Annotated[bool, typer.Option("--read", help="For queries, instead of for agents.")] = False,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create a token for the telemetry intake, and print it this once."""
    kind: Literal["read", "write"] = "read" if read else "write"
    with opened(config, data_dir) as registry:
        name, secret = registry.create_token(app_id, kind, actor=actor())
    records.print_record({"id": name, "kind": kind, "token": secret}, as_json)


@apps.command()
def tokens(
    app_id: Id, config: ConfigOption = None, data_dir: DataDirOption = None, as_json: JsonOption = False
) -> None:
    """List the ids of an app's tokens for the intake."""
    from keepwire.settings.intake import TOKEN_SETTINGS, token_id

    with opened(config, data_dir) as registry:
        app = registry.app(app_id)
    found = [
        {"id": token_id(digest), "kind": kind}
        for kind, setting in TOKEN_SETTINGS.items()
        for digest in getattr(app, setting)
    ]
    records.print_records(found, ("id", "kind"), as_json)


@apps.command()
def revoke(
    app_id: Id,
    token_id: Annotated[str, typer.Argument(help="As `tokens` lists it.")],
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a token for the intake stop working."""
    with opened(config, data_dir) as registry:
        registry.revoke_token(app_id, token_id, actor=actor())
    records.print_record({"revoked": token_id}, as_json)


@apps.command()
def delete(
    app_id: Id,
    yes: YesOption = False,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete an app and close its sockets. Its usage is kept."""
    with opened(config, data_dir) as registry:
        records.confirm(f"Delete the app {app_id}?", yes)
        registry.delete_app(app_id, actor=actor())
    records.print_deleted(app_id, as_json)


@apps.command()
def usage(
    app_id: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    since: DayOption = None,
    until: DayOption = None,
    as_csv: CsvOption = False,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show messages and peak connections by the day, for one app or all."""
    with opened(config, data_dir) as registry:
        if app_id is not None and not registry.usage(app=app_id).days:
            registry.app(app_id)  # A mistyped id is an error, not an empty report.
        records.print_usage(registry, since, until, as_json, as_csv, app=app_id)
