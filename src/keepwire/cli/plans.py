"""`keepwire plans`"""

import typer

from keepwire.cli import records
from keepwire.cli.records import Changes, Extras, YesOption, actor, described
from keepwire.cli.store_command import Call, store_command

plans = typer.Typer(help="A plan limits what an account's apps may use together.", no_args_is_help=True)


@plans.command("list")
@store_command
def list_plans(call: Call) -> None:
    """List plans."""
    found = [described(call.registry, plan) for plan in call.registry.plans()]
    columns = "name", "max_apps", "max_connections", "messages_per_day", "publish_rate", "read_only"
    records.print_records(found, columns, call.as_json)


@plans.command()
@store_command
def show(call: Call, name: str) -> None:
    """Show all of a plan's limits."""
    call.show(call.registry.plan(name))


@plans.command()
@store_command
def create(call: Call, name: str, settings: Extras = None) -> None:
    """Create a plan: keepwire plans create small max_connections=500 messages_per_day=1000000"""
    plan = call.registry.create_plan({"name": name} | records.parse_settings(settings), actor=actor())
    call.show(plan)


@plans.command("set")
@store_command
def change(call: Call, name: str, settings: Changes) -> None:
    """Change a plan's limits, for every account that has it."""
    changes, update = records.parse_settings(settings), call.registry.update_plan
    call.show(records.telling(lambda care: update(name, changes, actor=actor(), care=care)))


@plans.command()
@store_command
def delete(call: Call, name: str, yes: YesOption = False) -> None:
    """Delete a plan that no account has."""
    records.confirm(f"Delete the plan {name}?", yes)
    call.registry.delete_plan(name, actor=actor())
    records.print_deleted(name, call.as_json)
