"""`keepwire accounts`"""

import sys
import time
from collections import Counter
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keepwire.cli import records
from keepwire.cli.login import console_address
from keepwire.cli.records import Changes, CsvOption, DayOption, Extras, YesOption, actor
from keepwire.cli.store_command import Call, store_command

if TYPE_CHECKING:
    from keepwire.settings.tenancy import Account
    from keepwire.tenants.registry import Registry

accounts = typer.Typer(help="Accounts own apps, and have a plan and perhaps an expiry.", no_args_is_help=True)

AnyName = Annotated[str | None, typer.Argument(metavar="[NAME]")]


def _described(registry: "Registry", account: "Account") -> dict[str, Any]:
    from keepwire.tenants.standing import state_of

    return records.described(registry, account) | {"state": state_of(account, time.time())}


def _show(call: Call, account: "Account") -> None:
    records.print_record(_described(call.registry, account), call.as_json)


@accounts.command("list")
@store_command
def list_accounts(call: Call) -> None:
    """List accounts, with the messages that each has used today."""
    from keepwire.tenants.meter import MESSAGES, day_of
    from keepwire.tenants.usage import totals

    used = Counter[str]()
    for (metric, identity, _), amount in totals(call.registry.store, day_of(time.time())):
        used[identity] += amount * (metric == MESSAGES)
    found = [
        _described(call.registry, account) | {"messages_today": used[account.identity]}
        for account in call.registry.accounts()
    ]
    columns = "name", "plan", "expires", "state", "read_only", "messages_today", "contact"
    records.print_records(found, columns, call.as_json)


@accounts.command()
@store_command
def show(call: Call, name: str) -> None:
    """Show an account, its apps, and the messages that it has used today."""
    account = _described(call.registry, call.registry.account(name))
    today = call.registry.usage(account=name, since=datetime.now(UTC).date())
    account["apps"] = [app.id for app in call.registry.apps(name)]
    account["messages_today"] = sum(row.amounts["messages"] for row in today)
    account["has_password"] = call.registry.password_stamp(name) is not None
    records.print_record(account, call.as_json)


@accounts.command()
@store_command
def create(call: Call, name: str, settings: Extras = None) -> None:
    """Create an account: keepwire accounts create acme plan=small expires=2027-01-31"""
    account = call.registry.create_account({"name": name} | records.parse_settings(settings), actor=actor())
    _show(call, account)


@accounts.command("set")
@store_command
def change(call: Call, name: str, settings: Changes) -> None:
    """Change an account's plan, expires, grace, contact or metadata."""
    changes, update = records.parse_settings(settings), call.registry.update_account
    _show(call, records.telling(lambda care: update(name, changes, actor=actor(), care=care)))


@accounts.command()
@store_command
def renew(
    call: Call,
    name: str,
    days: Annotated[
        int | None, typer.Option(help="Added to the expiry, or to today if that is later.")
    ] = None,
    until: DayOption = None,
) -> None:
    """Extend an account. Its clients come back by themselves."""
    extend = partial(call.registry.renew_account, name, days=days, until=until.date() if until else None)
    _show(call, records.telling(lambda care: extend(actor=actor(), care=care)))


@accounts.command()
@store_command
def suspend(call: Call, name: str) -> None:
    """Close an account's sockets and refuse its requests."""
    _show(call, call.registry.update_account(name, {"suspended": "true"}, actor=actor()))


@accounts.command()
@store_command
def resume(call: Call, name: str) -> None:
    """End a suspension."""
    _show(call, call.registry.update_account(name, {"suspended": "false"}, actor=actor()))


@accounts.command()
@store_command
def password(
    call: Call,
    name: str,
    remove: Annotated[bool, typer.Option("--remove", help="Let nobody log in as this account.")] = False,
) -> None:
    """Set the password for the console, from a prompt or from standard input."""
    call.registry.account(name)
    if remove:
        chosen = None
    elif sys.stdin.isatty():
        chosen = typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        chosen = sys.stdin.readline().rstrip("\r\n")
    call.registry.set_password(name, chosen, actor=actor())
    records.print_record({"name": name, "has_password": not remove}, call.as_json)


@accounts.command()
@store_command
def invite(call: Call, name: str) -> None:
    """Print a link with which the tenant chooses a password, or a new one. It works once, within 7 days."""
    from keepwire.tools.console.credentials import console_url, invitation_link

    settings = call.registry.settings
    secret, expires = call.registry.invite(name, actor=actor())
    url = invitation_link(console_url(settings, console_address(settings)), name, secret)
    if call.as_json:
        records.print_json({"url": url, "expires": datetime.fromtimestamp(int(expires), UTC).isoformat()})
    else:
        print(url)


@accounts.command()
@store_command
def delete(
    call: Call,
    name: str,
    with_apps: Annotated[bool, typer.Option("--with-apps", help="Delete its apps too.")] = False,
    yes: YesOption = False,
) -> None:
    """Delete an account. Its usage is kept."""
    records.confirm(f"Delete the account {name}{' and its apps' if with_apps else ''}?", yes)
    call.registry.delete_account(name, with_apps=with_apps, actor=actor())
    records.print_deleted(name, call.as_json)


@accounts.command()
@store_command
def usage(
    call: Call,
    name: AnyName = None,
    since: DayOption = None,
    until: DayOption = None,
    as_csv: CsvOption = False,
) -> None:
    """Show messages and peak connections by the day and app, for one account or all."""
    if name is not None and not call.registry.usage(account=name).days:
        call.registry.account(name)  # A mistyped name is an error, not an empty report.
    records.print_usage(call.registry, since, until, call.as_json, as_csv, account=name)


@accounts.command()
@store_command
def log(
    call: Call,
    name: AnyName = None,
    limit: Annotated[int, typer.Option(min=1, help="How many actions.")] = 50,
) -> None:
    """Show the latest admin actions, on one account or on anything."""
    found = [
        action._asdict() | {"time": datetime.fromtimestamp(action.time, UTC).isoformat(timespec="seconds")}
        for action in call.registry.actions(account=name, limit=limit)
    ]
    records.print_records(found, ("time", "actor", "action", "target", "detail"), call.as_json)
