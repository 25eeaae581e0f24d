"""`keepwire apps`"""

from typing import Annotated, Any, Literal

import typer

from keepwire.cli import records
from keepwire.cli.common import fail, listening_address
from keepwire.cli.records import Changes, CsvOption, DayOption, Extras, YesOption, actor, described
from keepwire.cli.snippets import snippets
from keepwire.cli.store_command import Call, store_command

apps = typer.Typer(
    help="Create and change apps. A running server follows within a second.", no_args_is_help=True
)

Id = Annotated[str, typer.Argument(metavar="ID", help="The app's id.")]
AccountOption = Annotated[str | None, typer.Option(help="The account's name.")]


@apps.command("list")
@store_command
def list_apps(call: Call, account: AccountOption = None) -> None:
    """List apps, without their secrets."""
    columns = "id", "name", "key", "account", "enabled", "read_only"
    if account is not None:
        call.registry.account(account)
    found = [described(call.registry, app) for app in call.registry.apps(account)]
    records.print_records([{name: app[name] for name in columns} for app in found], columns, call.as_json)


@apps.command()
@store_command
def show(call: Call, app_id: Id) -> None:
    """Show an app's credentials and settings."""
    call.show(app := call.registry.app(app_id))
    settings = call.registry.settings
    if (tls := settings.tls_address) and not call.as_json:
        address = listening_address(settings.data_dir, "tls") or f"{tls[0]}:{tls[1]}"
        print(f"\n{snippets(settings, app, address)}")


@apps.command()
@store_command
def create(call: Call, name: str, settings: Extras = None, account: AccountOption = None) -> None:
    """Create an app, and print its id, key and secret."""
    values = {"name": name, "account": account} | records.parse_settings(settings)
    app = call.registry.create_app(values, actor=actor())
    call.show(app, ["id", "key", "secret", *values])


@apps.command("set")
@store_command
def change(call: Call, app_id: Id, settings: Changes) -> None:
    """Change settings: keepwire apps set ID max_connections=500 publish_rate=100/min"""
    changes, update = records.parse_settings(settings), call.registry.update_app
    app = records.telling(lambda care: update(app_id, changes, actor=actor(), care=care))
    call.show(app, ["id", *changes])


def _change(call: Call, app_id: str, changes: dict[str, Any]) -> None:
    app = call.registry.update_app(app_id, changes, actor=actor())
    call.show(app, ["id", *changes])


@apps.command()
@store_command
def enable(call: Call, app_id: Id) -> None:
    """Let a disabled app work again."""
    _change(call, app_id, {"enabled": "true"})


@apps.command()
@store_command
def disable(call: Call, app_id: Id) -> None:
    """Close an app's sockets and refuse its requests."""
    _change(call, app_id, {"enabled": "false"})


@apps.command()
@store_command
def rotate(
    call: Call,
    app_id: Id,
    overlap: Annotated[str, typer.Option(help="How long the old secret stays valid: 0, 30min, 7d.")] = "1d",
) -> None:
    """Give an app a new secret. Webhooks are signed with it at once."""
    from keepwire.settings.values import parse_seconds
    from keepwire.tenants.mending import quantity

    try:
        seconds = parse_seconds(quantity(overlap))
    except ValueError as error:
        fail(f"--overlap: {error}")
    renew = call.registry.rotate_secret
    app = records.telling(lambda care: renew(app_id, seconds, actor=actor(), care=care))
    call.show(app, ["id", "secret", "previous_secret_until"])


@apps.command()
@store_command
def token(
    call: Call,
    app_id: Id,
    read: Annotated[bool, typer.Option("--read", help="For queries, instead of for agents.")] = False,
    label: Annotated[
        str | None, typer.Option("--name", help="Whose it is, such as the agent's host.")
    ] = None,
) -> None:
    """Create a token for the telemetry intake, and print it this once."""
    kind: Literal["read", "write"] = "read" if read else "write"
    name, secret = call.registry.create_token(app_id, kind, actor=actor(), label=label)
    records.print_record({"id": name, "kind": kind, "token": secret}, call.as_json)


@apps.command()
@store_command
def tokens(call: Call, app_id: Id) -> None:
    """List the ids and names of an app's tokens for the intake."""
    from keepwire.settings.intake import TOKEN_SETTINGS, token_id

    app = call.registry.app(app_id)
    found = [
        {"id": token_id(digest), "kind": kind, "name": app.token_names.get(token_id(digest))}
        for kind, setting in TOKEN_SETTINGS.items()
        for digest in getattr(app, setting)
    ]
    records.print_records(found, ("id", "kind", "name"), call.as_json)


@apps.command()
@store_command
def revoke(
    call: Call, app_id: Id, token_id: Annotated[str, typer.Argument(help="As `tokens` lists it.")]
) -> None:
    """Make a token for the intake stop working."""
    call.registry.revoke_token(app_id, token_id, actor=actor())
    records.print_record({"revoked": token_id}, call.as_json)


@apps.command()
@store_command
def delete(call: Call, app_id: Id, yes: YesOption = False) -> None:
    """Delete an app and close its sockets. Its usage is kept."""
    records.confirm(f"Delete the app {app_id}?", yes)
    call.registry.delete_app(app_id, actor=actor())
    records.print_deleted(app_id, call.as_json)


@apps.command()
@store_command
def usage(
    call: Call,
    app_id: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    since: DayOption = None,
    until: DayOption = None,
    as_csv: CsvOption = False,
) -> None:
    """Show messages and peak connections by the day, for one app or all."""
    if app_id is not None and not call.registry.usage(app=app_id).days:
        call.registry.app(app_id)  # A mistyped id is an error, not an empty report.
    records.print_usage(call.registry, since, until, call.as_json, as_csv, app=app_id)
