"""`keepwire backup`"""

import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keepwire.cli import records
from keepwire.cli.common import ConfigOption, DataDirOption, JsonOption, fail, read_settings
from keepwire.system import backups, files

if TYPE_CHECKING:
    from keepwire.settings.server import Settings

_POSTGRES = "Accounts, apps and usage are in PostgreSQL and not in this copy; back them up with pg_dump."
_REDIS = "History is in Redis and not in this copy."
_CERTIFICATES = "The files of tls_cert and tls_key are not in this copy."
_SETTINGS = "keepwire.toml"
_DATED = re.compile(r"\d{4}-\d\d-\d\dT\d{6}\.\d{3}")


def backup(
    destination: Annotated[Path, typer.Argument(help="A folder that is new or empty; with --keep, any.")],
    keep: Annotated[
        int | None,
        typer.Option(min=1, help="Make a dated copy inside that folder, and keep this many of the newest."),
    ] = None,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy the data folder and the settings, even while serving. To restore, serve the copy."""
    from keepwire.settings.sources import last_served

    settings = last_served(read_settings(config, data_dir=data_dir))  # With the server's flags and variables.
    source, destination, removed = settings.data_dir.resolve(), destination.resolve(), list[Path]()
    if not source.is_dir():
        fail(f"there is no data folder at {source}")
    try:
        if destination.is_relative_to(source):
            raise OSError(f"{destination} is inside the data folder; choose a place outside it")
        if keep:
            destination, sizes, removed = _rotate(settings, destination, keep)
        elif destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
            raise OSError(f"{destination} already exists; name a new or empty folder, or use --keep")
        else:
            sizes = _copy_folder(settings, destination)
    except (OSError, sqlite3.Error) as error:
        backups.record(source, succeeded=False)
        fail(f"the backup failed: {error}")
    backups.record(source, succeeded=True)
    elsewhere = (_POSTGRES, settings.database), (_REDIS, settings.redis), (_CERTIFICATES, settings.tls_cert)
    notes = [note for note, applies in elsewhere if applies]
    if as_json:
        records.print_json({"destination": destination, "files": sizes, "notes": notes, "removed": removed})
    else:
        records.print_table(("file", "bytes"), sizes.items())
        notes += [f"Removed {path}." for path in removed]
        print(f"Copied to {destination}. It holds secrets.", *notes, sep="\n")


def _rotate(settings: "Settings", folder: Path, keep: int) -> tuple[Path, dict[str, int], list[Path]]:
    """A dated name is only ever a whole copy's, and old copies go only once the new one is on the disk."""
    from keepwire.tenants.locks import locked

    with locked(folder / ".lock", timeout=0):
        draft, newest = folder / ".partial", folder / f"{datetime.now(UTC):%Y-%m-%dT%H%M%S.%f}"[:-3]
        shutil.rmtree(draft, ignore_errors=True)
        sizes = _copy_folder(settings, draft)
        draft.rename(newest)
        _flush(folder)
        others = (path for path in folder.iterdir() if _DATED.fullmatch(path.name) and path != newest)
        # A copy that was restored in place is a data folder now.
        removed = sorted((path for path in others if not (path / "run/settings.json").exists()), reverse=True)
        for path in removed[keep - 1 :]:
            shutil.rmtree(path.rename(draft))
    return newest, sizes, removed[keep - 1 :]


def _copy_folder(settings: "Settings", destination: Path) -> dict[str, int]:
    """Files move into place once all are copied, so a failure leaves nothing like a backup."""
    source = settings.data_dir.resolve()
    destination.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination) as name:
        draft = Path(name)
        for path in _worth_keeping(source):
            copy = draft / path.relative_to(source)
            for folder in reversed(copy.parents[: len(path.relative_to(source).parents)]):
                folder.mkdir(0o700, exist_ok=True)
            with suppress(FileNotFoundError):  # The server has just cleared it away.
                (_copy_database if path.suffix == ".db" else shutil.copyfile)(path, copy)
                copy.chmod(0o600)
        _save_settings(settings, draft / _SETTINGS)
        everything = sorted(draft.rglob("*"))
        sizes = {str(path.relative_to(draft)): path.stat().st_size for path in everything if path.is_file()}
        for path in everything:
            _flush(path)
        for entry in draft.iterdir():
            entry.rename(destination / entry.name)
    _flush(destination)
    return sizes


def _save_settings(settings: "Settings", path: Path) -> None:
    """Those that differ from the defaults, whether a file, a variable or a flag gave them."""
    import tomli_w

    values = settings.model_dump(exclude_defaults=True, exclude={"data_dir"})
    if settings.port is None:
        values["port"] = "off"
    if values:
        files.replace(path, tomli_w.dumps({"data_dir": "."} | values).encode())


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _worth_keeping(source: Path) -> Iterator[Path]:
    """Of run/, which describes the running server, only the usage that may not be in the store yet."""
    list(source.iterdir())  # Unlike rglob, this fails on a folder that we may not read.
    for path in sorted(source.rglob("*")):
        transient = path.is_relative_to(source / "run") and not path.match("run/usage/*.json")
        if path.is_file() and not transient and not path.name.endswith(("-wal", "-shm", "-journal", "lock")):
            yield path


@contextmanager
def _readable(path: Path, scratch: Path) -> Iterator[Path]:
    """The database, or a copy with its log. To read one that nobody has open, SQLite must create files."""
    wal, shm = (path.with_name(path.name + suffix) for suffix in ("-wal", "-shm"))
    if os.access(path.parent, os.W_OK) or (wal.exists() and shm.exists()):
        yield path
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        stamps = {part: files.stamp(part) for part in (path, wal)}
        for part in filter(stamps.get, stamps):
            shutil.copyfile(part, Path(folder, part.name))
        if any(files.stamp(part) != stamp for part, stamp in stamps.items()):
            raise sqlite3.Error("it was changed while it was being copied; try again")
        yield Path(folder, path.name)


def _copy_database(path: Path, copy: Path) -> None:
    try:
        with (
            _readable(path, copy.parent) as readable,
            closing(sqlite3.connect(f"{readable.as_uri()}?mode=rw", uri=True)) as original,
            closing(sqlite3.connect(copy, isolation_level=None)) as duplicate,
        ):
            original.backup(duplicate)
            if path.match("history-*.db"):
                # The original goes on numbering events, so a server restored from here needs a new epoch.
                duplicate.execute("UPDATE meta SET value = 'copied' WHERE name = 'open_during_boot'")
    except sqlite3.Error as error:
        raise sqlite3.Error(f"{path}: {error}") from None
