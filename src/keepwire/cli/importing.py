"""`keepwire import`"""

import json
import os
import re
import tempfile
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keepwire.cli import records
from keepwire.cli.common import ConfigOption, DataDirOption, JsonOption, fail, load_settings

if TYPE_CHECKING:
    from keepwire.tools.importer.options import Note

_SOURCES = "Settings files, .env files, SQL dumps, SQLite files or database URLs of one set-up."


def import_setup(
    given: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=_SOURCES)],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Update apps that exist and differ.")
    ] = False,
    account: Annotated[str | None, typer.Option(help="The account that will own the apps.")] = None,
    table: Annotated[str | None, typer.Option(help="The SQL table, if not apps or applications.")] = None,
    write_config: Annotated[
        Path | None, typer.Option(help="Save the server's settings in this new file.")
    ] = None,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Bring over apps from Soketi, Sockudo, Reverb or Laravel, with the same ids, keys and secrets."""
    from keepwire.tenants.errors import StoreError
    from keepwire.tenants.registry import Registry
    from keepwire.tools.importer import outcome, setups, sources
    from keepwire.tools.importer.options import Unreadable

    settings = load_settings(config, data_dir=data_dir)
    try:
        findings = setups.translate(sources.read(given, table, os.environ))
        outcome.drop_invalid_server_settings(findings)
        if not findings.apps and not findings.unreadable:
            hint = findings.apps_elsewhere and findings.apps_elsewhere.reason
            fail(f"found no apps: {hint or 'expected the settings or app table of one of those servers'}")
        if write_config and not dry_run:
            _save(write_config, _as_toml(findings.server))
        with tempfile.TemporaryDirectory() as scratch:
            if dry_run and not (settings.data_dir / "tenants.db").exists():
                settings = settings.model_copy(update={"data_dir": Path(scratch)})
            with closing(Registry(settings)) as registry:
                how: dict[str, Any] = {"account": account, "overwrite": overwrite, "dry_run": dry_run}
                outcomes = outcome.store(registry, findings, actor=records.actor(), **how)
    except (Unreadable, StoreError) as error:
        fail(records.printable(error))

    server = findings.server
    if "redis" in server:
        server = server | {"redis": re.sub(r"(://[^:@/]*):.*@", r"\1:PASSWORD@", server["redis"])}
    if as_json:
        apps, notes = ([row._asdict() for row in rows] for rows in (outcomes, findings.notes))
        records.print_json({"dry_run": dry_run, "apps": apps, "server": server, "not_carried_over": notes})
    else:
        records.print_table(("app", "result", "detail"), outcomes)
        if server:
            saved = (
                f"saved in {write_config}"
                if write_config and not dry_run
                else "which --write-config FILE saves"
            )
            print(f"\nThe server's settings, {saved}:\n\n{_as_toml(server)}", end="")
        _print_notes(findings.notes)
        if dry_run:
            print("\nThis was a dry run; nothing was changed.")
    if any(row.result == "refused" for row in outcomes):
        raise typer.Exit(1)


def _as_toml(server: dict[str, Any]) -> str:
    return "".join(f"{name} = {json.dumps(value)}\n" for name, value in server.items())


def _save(path: Path, text: str) -> None:
    try:
        if path.exists() and path.read_bytes() != text.encode():
            fail(f"{path} already exists with other settings; name a new file")
        path.touch(0o600)
        path.write_text(text)
    except OSError as error:
        fail(f"{path}: {error.strerror}")


def _print_notes(notes: list["Note"]) -> None:
    grouped: dict[tuple[str | None, str], list[str]] = {}
    for note in notes:
        grouped.setdefault((note.app, note.reason), []).append(note.setting)
    if grouped:
        print("\nNot carried over, or not exactly:")
    for (app, reason), names in grouped.items():
        print(f"\n  {records.printable(f'app {app}' if app else 'server')}: {records.printable(reason)}")
        print(*(f"    {records.printable(name)}" for name in names), sep="\n")
