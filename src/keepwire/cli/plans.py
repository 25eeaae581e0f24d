"""`keepwire plans`"""

import typer

from keepwire.cli import records
from keepwire.cli.common import ConfigOption, DataDirOption, JsonOption
from keepwire.cli.records import Changes, Extras, YesOption, actor, described, opened

plans = typer.Typer(help="A plan limits what an account's apps may use together.", no_args_is_help=True)


@plans.command("list")
def list_plans(
    config: ConfigOption = None, data_dir: DataDirOption = None, as_json: JsonOption = False
) -> None:
    """List plans."""
    with opened(config, data_dir) as registry:
        found = [described(registry, plan) for plan in registry.plans()]
    columns = "name", "max_apps", "max_connections", "messages_per_day", "publish_rate", "read_only"
    records.print_records(found, columns, as_json)


@plans.command()
def show(
    name: str, config: ConfigOption = None, data_dir: DataDirOption = None, as_json: JsonOption = False
) -> None:
    """Show all of a plan's limits."""
    with opened(config, data_dir) as registry:
        records.print_record(described(registry, registry.plan(name)), as_json)


@plans.command()
def create(
    name: str,
    settings: Extras = None,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create a plan: keepwire plans create small max_connections=500 messages_per_day=1000000"""
    with opened(config, data_dir) as registry:
        plan = registry.create_plan({"name": name} | records.parse_settings(settings), actor=actor())
        records.print_record(described(registry, plan), as_json)


@plans.command("set")
def change(
    name: str,
    settings: Changes,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change a plan's limits, for every account that has it."""
    with opened(config, data_dir) as registry:
        plan = registry.update_plan(name, records.parse_settings(settings), actor=actor())
        records.print_record(described(registry, plan), as_json)


@plans.command()
def delete(
    name: str,
    yes: YesOption = False,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete a plan that no account has."""
    with opened(config, data_dir) as registry:
        records.confirm(f"Delete the plan {name}?", yes)
        registry.delete_plan(name, actor=actor())
    records.print_deleted(name, as_json)
