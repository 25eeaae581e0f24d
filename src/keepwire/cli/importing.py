"""`keepwire import`"""

import os
import tempfile
import textwrap
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keepwire.cli import records
from keepwire.cli.common import ConfigOption, DataDirOption, JsonOption, fail, load_settings

if TYPE_CHECKING:
    from keepwire.tools.importer.options import Note

_SOURCES = "Settings, .env or Compose files, CSV, SQL dumps, SQLite files or database URLs of one set-up."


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
    service: Annotated[str | None, typer.Option(help="The service of a Compose file.")] = None,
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
    from keepwire.tools.importer import outcome, report, server, setups, sources
    from keepwire.tools.importer.options import Unreadable

    settings = load_settings(config, data_dir=data_dir)
    try:
        findings = setups.translate(sources.read(given, table, service, os.environ))
        urgent = [note for note in findings.notes if note.action]
        if not findings.apps and not findings.unreadable:
            lines = ["found no apps" if findings.apps_elsewhere else f"found no apps: {findings.no_apps}"]
            fail("\n".join(map(records.printable, lines + list(map(": ".join, report.paragraphs(urgent))))))
        if write_config and not dry_run:
            _save(write_config, server.as_toml(findings.server, findings.set_aside))
        with tempfile.TemporaryDirectory() as scratch:
            if dry_run and not (settings.data_dir / "tenants.db").exists():
                settings = settings.model_copy(update={"data_dir": Path(scratch)})
            with closing(Registry(settings)) as registry:
                how: dict[str, Any] = {"account": account, "overwrite": overwrite, "dry_run": dry_run}
                outcomes = outcome.store(registry, findings, actor=records.actor(), **how)
    except (Unreadable, StoreError) as error:
        fail(records.printable(error))

    shown = findings.server
    if "redis" in shown:
        shown = shown | {"redis": report.without_passwords(shown["redis"])}
    if as_json:
        apps, notes = ([row._asdict() for row in rows] for rows in (outcomes, findings.notes))
        records.print_json({"dry_run": dry_run, "apps": apps, "server": shown, "not_carried_over": notes})
    else:
        if urgent:
            _print_notes("See to these before you switch traffic:", urgent)
            print()
        records.print_table(
            ("app", "result", "detail"), sorted(outcomes, key=lambda row: row.result != "refused")
        )
        if shown:
            is_saved = write_config and not dry_run
            saved = f"saved in {write_config}" if is_saved else "which --write-config FILE saves"
            print(f"\nThe server's settings, {saved}:\n\n{server.as_toml(shown, {})}", end="")
        if rest := findings.notes[len(urgent) :]:
            _print_notes("\nNot carried over, or not exactly (--json names each):", rest)
        if dry_run:
            print("\nThis was a dry run; nothing was changed.")
    if any(row.result == "refused" for row in outcomes):
        raise typer.Exit(1)


def _save(path: Path, text: str) -> None:
    try:
        if path.exists() and path.read_bytes() != text.encode():
            fail(f"{path} already exists with other settings; name a new file")
        path.touch(0o600)
        path.write_text(text)
    except OSError as error:
        fail(f"{path}: {error.strerror}")


def _print_notes(title: str, notes: list["Note"]) -> None:
    from keepwire.tools.importer.report import paragraphs

    print(title)
    for subject, reason in paragraphs(notes):
        print()
        for text, indent in ((subject, "  "), (reason, "    ")):
            print(
                textwrap.indent(textwrap.fill(records.printable(text), 106, break_on_hyphens=False), indent)
            )
