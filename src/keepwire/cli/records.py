"""What the commands that work on the tenant store share: opening it, reading settings, printing tables."""

import json
import os
import pwd
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from keepwire.cli.common import fail, load_settings

if TYPE_CHECKING:
    from keepwire.settings.tenancy import Account, App, Plan
    from keepwire.tenants.consequences import Care
    from keepwire.tenants.registry import Registry

T = TypeVar("T")
_SETTINGS_HELP = "Written as in the settings file. Nothing after the = puts a setting back to its default."
Changes = Annotated[list[str], typer.Argument(metavar="SETTING=VALUE...", help=_SETTINGS_HELP)]
Extras = Annotated[list[str] | None, typer.Argument(metavar="[SETTING=VALUE]...", help="As for `set`.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
CsvOption = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
DayOption = Annotated[
    datetime | None, typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="In UTC.")
]


@contextmanager
def opened(config: Path | None, data_dir: Path | None) -> Iterator["Registry"]:
    from keepwire.tenants.errors import StoreError
    from keepwire.tenants.registry import Registry

    try:
        with closing(Registry(load_settings(config, data_dir=data_dir))) as registry:
            yield registry
    except StoreError as error:
        fail("\n".join(map(printable, str(error).split("\n"))))


def actor() -> str:
    try:
        user = os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # Containers often run as a number that has no name.
        user = str(os.getuid())
    return f"cli:{user}"


def confirm(question: str, yes: bool) -> None:
    if not yes and not sys.stdin.isatty():
        fail("this cannot be undone; add --yes to go ahead")
    if not yes:
        typer.confirm(printable(question), abort=True, err=True)


def telling(change: Callable[["Care"], T]) -> T:
    """Says what the change cuts off or deletes. It does not ask, since a script may have a terminal too."""
    from keepwire.tenants.consequences import Care

    return change(Care(tell=lambda text: print(f"keepwire: {printable(text)}", file=sys.stderr)))


def parse_settings(pairs: Iterable[str] | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not equals:
            fail(f"expected SETTING=VALUE, such as max_connections=500, got {pair!r}")
        name, text = name.strip().replace("-", "_"), text.strip()
        is_list = text.startswith(("[", "{")) and name not in ("name", "secret", "account", "plan", "contact")
        values[name] = _parse_list(name, text) if is_list else text or None
    return values


def _parse_list(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        try:
            return tomllib.loads(f"value = {text}")["value"]
        except ValueError:
            fail(f"{printable(name)}: expected a list in JSON or TOML, with its strings in quotes")


def described(registry: "Registry", entry: "App | Account | Plan") -> dict[str, Any]:
    return entry.model_dump(mode="json") | {"read_only": registry.is_read_only(entry)}


def printable(value: object) -> str:
    """Users' text must not steer the terminal."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or value in ([], {}):
        return "-"
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_table(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for heading in headings:
        table.add_column(Text(heading.replace("_", " ").upper()), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 100_000)  # For a pipe, a row is one line.
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_record(record: Mapping[str, Any], as_json: bool, only: Iterable[str] | None = None) -> None:
    """JSON always has every field; people get `only` those that matter just now."""
    if as_json:
        print_json(record)
    else:
        print_table(("", ""), ((name, record[name]) for name in dict.fromkeys(only or record)))


def print_records(records: Sequence[Mapping[str, Any]], columns: Sequence[str], as_json: bool) -> None:
    if as_json:
        print_json(records)
    else:
        print_table(columns, ([record.get(name) for name in columns] for record in records))


def print_deleted(name: str, as_json: bool) -> None:
    print_record({"deleted": name}, as_json)


def print_usage(
    registry: "Registry",
    since: datetime | None,
    until: datetime | None,
    as_json: bool,
    as_csv: bool,
    **whose: Any,
) -> None:
    from keepwire.tenants import usage

    report = registry.usage(
        since=since.date() if since else None, until=until.date() if until else None, **whose
    )
    columns = ["day", "account", "app", *report.metrics]

    def records() -> Iterator[dict[str, Any]]:
        return ({"day": row.day, "account": row.account, "app": row.app, **row.amounts} for row in report)

    if as_csv:
        sys.stdout.writelines(usage.as_csv(report, report.metrics))
    elif as_json:
        _print_long_json(records())
    else:
        _print_long_table(columns, records)


def _print_long_json(records: Iterable[Mapping[str, Any]]) -> None:
    """As `print_json`, one record at a time."""
    before = "["
    for record in records:
        print(before, json.dumps([record], indent=2, default=str)[1:-2], sep="", end="")
        before = ","
    print("[]" if before == "[" else "\n]")


def _print_long_table(columns: Sequence[str], records: Callable[[], Iterable[Mapping[str, Any]]]) -> None:
    """As `print_records`, one record at a time. It reads them twice, first for the columns' widths."""
    from rich.cells import cell_len

    def lines() -> Iterator[list[str]]:
        yield [name.replace("_", " ").upper() for name in columns]
        yield from ([printable(record.get(name)) for name in columns] for record in records())

    widths = [0] * len(columns)
    for cells in lines():
        widths = [max(width, cell_len(cell)) for width, cell in zip(widths, cells, strict=True)]
    for cells in lines():
        padded = (cell + " " * (width - cell_len(cell)) for width, cell in zip(widths, cells, strict=True))
        print("  ".join(padded).rstrip())
