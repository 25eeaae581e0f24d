"""`keepwire backup`"""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from keepwire.cli import records
from keepwire.cli.common import ConfigOption, DataDirOption, JsonOption, fail, load_settings
from keepwire.system import files

_POSTGRES = "Accounts, apps and usage are in PostgreSQL and not in this copy; back them up with pg_dump."
_REDIS = "History is in Redis and not in this copy."


def backup(
    destination: Annotated[Path, typer.Argument(help="A folder that is new or empty.")],
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy the data folder, even while serving. To restore, serve with the copy as --data-dir."""
    settings = load_settings(config, data_dir=data_dir)
    source, destination = settings.data_dir.resolve(), destination.resolve()
    if not source.is_dir():
        fail(f"there is no data folder at {source}")
    if destination.is_relative_to(source):
        fail(f"{destination} is inside the data folder; choose a place outside it")
    try:
        if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
            fail(f"{destination} already exists; name a new or empty folder")
        sizes = _copy_folder(source, destination)
    except (OSError, sqlite3.Error) as error:
        fail(f"no backup was made: {error}")
    notes = [note for note, applies in ((_POSTGRES, settings.database), (_REDIS, settings.redis)) if applies]
    if as_json:
        records.print_json({"destination": destination, "files": sizes, "notes": notes})
    else:
        records.print_table(("file", "bytes"), sizes.items())
        print(f"Copied to {destination}. It holds secrets.", *notes, sep="\n")


def _copy_folder(source: Path, destination: Path) -> dict[str, int]:
    """Files move into place once all are copied, so a failure leaves nothing like a backup."""
    destination.mkdir(0o700, parents=True, exist_ok=True)
    sizes = {}
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination) as draft:
        for path in _worth_keeping(source):
            copy = draft / path.relative_to(source)
            for folder in reversed(copy.parents[: len(path.relative_to(source).parents)]):
                folder.mkdir(0o700, exist_ok=True)
            with suppress(FileNotFoundError):  # The server has just cleared it away.
                (_copy_database if path.suffix == ".db" else shutil.copyfile)(path, copy)
                copy.chmod(0o600)
                sizes[str(path.relative_to(source))] = copy.stat().st_size
        for entry in Path(draft).iterdir():
            entry.rename(destination / entry.name)
    return sizes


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
