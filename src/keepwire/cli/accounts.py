"""`keepwire accounts`"""

import sys
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keepwire.cli import records
from keepwire.cli.common import ConfigOption, DataDirOption, JsonOption
from keepwire.cli.records import Changes, CsvOption, DayOption, Extras, YesOption, actor, opened

if TYPE_CHECKING:
    from keepwire.settings.tenancy import Account
    from keepwire.tenants.registry import Registry

accounts = typer.Typer(help="Accounts own apps, and have a plan and perhaps an expiry.", no_args_is_help=True)

AnyName = Annotated[str | None, typer.Argument(metavar="[NAME]")]


def _described(registry: "Registry", account: "Account") -> dict[str, Any]:
    from keepwire.tenants.policy import AccountQuota

    quota, now = AccountQuota(account), time.time()
    state = "active" if now < quota.expires_at else "grace" if now < quota.cut_off_at else "expired"
    return records.described(registry, account) | {"state": "suspended" if account.suspended else state}


@accounts.command("list")
def list_accounts(
    config: ConfigOption = None, data_dir: DataDirOption = None, as_json: JsonOption = False
) -> None:
    """List accounts."""
    with opened(config, data_dir) as registry:
        found = [_described(registry, account) for account in registry.accounts()]
    records.print_records(found, ("name", "plan", "expires", "state", "read_only"), as_json)


@accounts.command()
def show(
    name: str, config: ConfigOption = None, data_dir: DataDirOption = None, as_json: JsonOption = False
) -> None:
    """Show an account, its apps, and the messages that it has used today."""
    with opened(config, data_dir) as registry:
        account = _described(registry, registry.account(name))
        today = registry.usage(account=name, since=datetime.now(UTC).date())
        account["apps"] = [app.id for app in registry.apps(name)]
        account["messages_today"] = sum(row.amounts["messages"] for row in today)
        account["has_password"] = registry.password_stamp(name) is not None
    records.print_record(account, as_json)


@accounts.command()
def create(
    name: str,
    settings: Extras = None,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create an account: keepwire accounts create acme plan=small expires=2027-01-31"""
    with opened(config, data_dir) as registry:
        account = registry.create_account({"name": name} | records.parse_settings(settings), actor=actor())
        records.print_record(_described(registry, account), as_json)


@accounts.command("set")
def change(
    name: str,
    settings: Changes,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change an account's plan, expires or grace."""
    with opened(config, data_dir) as registry:
        account = registry.update_account(name, records.parse_settings(settings), actor=actor())
        records.print_record(_described(registry, account), as_json)


@accounts.command()
def renew(
    name: str,
    days: Annotated[
        int | None, typer.Option(help="Added to the expiry, or to today if that is later.")
    ] = None,
    until: DayOption = None,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Extend an account. Its clients come back by themselves."""
    with opened(config, data_dir) as registry:
        account = registry.renew_account(
            name, days=days, until=until.date() if until else None, actor=actor()
        )
        records.print_record(_described(registry, account), as_json)


@accounts.command()
def suspend(
    name: str, config: ConfigOption = None, data_dir: DataDirOption = None, as_json: JsonOption = False
) -> None:
    """Close an account's sockets and refuse its requests."""
    change(name, ["suspended=true"], config, data_dir, as_json)


@accounts.command()
def resume(
    name: str, config: ConfigOption = None, data_dir: DataDirOption = None, as_json: JsonOption = False
) -> None:
    """End a suspension."""
    change(name, ["suspended=false"], config, data_dir, as_json)


@accounts.command()
def password(
    name: str,
    remove: Annotated[bool, typer.Option("--remove", help="Let nobody log in as this account.")] = False,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Set the password for the console, from a prompt or from standard input."""
    with opened(config, data_dir) as registry:
        registry.account(name)
        if remove:
            chosen = None
        elif sys.stdin.isatty():
            chosen = typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
        else:
            chosen = sys.stdin.readline().rstrip("\r\n")
        registry.set_password(name, chosen, actor=actor())
    records.print_record({"name": name, "has_password": not remove}, as_json)


@accounts.command()
def delete(
    name: str,
    with_apps: Annotated[bool, typer.Option("--with-apps", help="Delete its apps too.")] = False,
    yes: YesOption = False,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete an account. Its usage is kept."""
    with opened(config, data_dir) as registry:
        records.confirm(f"Delete the account {name}{' and its apps' if with_apps else ''}?", yes)
        registry.delete_account(name, with_apps=with_apps, actor=actor())
    records.print_deleted(name, as_json)


@accounts.command()
def usage(
    name: AnyName = None,
    since: DayOption = None,
    until: DayOption = None,
    as_csv: CsvOption = False,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show messages and peak connections by the day and app, for one account or all."""
    with opened(config, data_dir) as registry:
        if name is not None and not registry.usage(account=name).days:
            registry.account(name)  # A mistyped name is an error, not an empty report.
        records.print_usage(registry, since, until, as_json, as_csv, account=name)


@accounts.command()
def log(
    name: AnyName = None,
    limit: Annotated[int, typer.Option(min=1, help="How many actions.")] = 50,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the latest admin actions, on one account or on anything."""
    with opened(config, data_dir) as registry:
        found = [
            action._asdict()
            | {"time": datetime.fromtimestamp(action.time, UTC).isoformat(timespec="seconds")}
            for action in registry.actions(account=name, limit=limit)
        ]
    records.print_records(found, ("time", "actor", "action", "target", "detail"), as_json)
