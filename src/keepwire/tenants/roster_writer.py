"""Replaces the roster in two steps, so that all that can fail for lack of room comes before a commit."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from keepwire.system import files
from keepwire.system.control import ask
from keepwire.tenants.locks import locked
from keepwire.tenants.roster import RosterFile
from keepwire.tenants.tables import Tables

_ROOM_TO_GROW = 64 * 1024
_WORKER_PATIENCE = 2.0
# One statement, so that all of it is of one moment.
QUERY = """
SELECT 'state', '', revision FROM state UNION ALL SELECT 'plans', name, settings FROM plans
UNION ALL SELECT 'accounts', name, settings FROM accounts UNION ALL SELECT 'apps', id, settings FROM apps
ORDER BY 1, 2
"""


def roster_of(rows: Iterable[Sequence[Any]]) -> RosterFile:
    """From the answer to QUERY."""
    found: dict[str, dict[str, str]] = {"state": {}, "plans": {}, "accounts": {}, "apps": {}}
    for table, name, text in rows:
        found[table][name] = text
    return RosterFile(1, found["state"].get("", ""), found["plans"], found["accounts"], found["apps"])


def revision(tables: Tables) -> str:
    return next((str(found) for (found,) in tables.rows("SELECT revision FROM state")), "")


def write(path: Path, tables: Tables) -> None:
    """Raises StoreError or OSError."""
    with replacing(path, lambda: roster_of(tables.rows(QUERY))):
        pass


def wait_for_workers(path: Path) -> None:
    """Until this machine's have read the roster. One that does not answer reads it at its next tick."""
    for worker in path.parent.glob("worker-*.sock"):
        with suppress(OSError):
            ask(worker, {"command": "read_roster"}, _WORKER_PATIENCE)


@contextmanager
def replacing(path: Path, read: Callable[[], RosterFile]) -> Iterator[None]:
    """Writes a draft on entry, which becomes the roster unless the block raises. Raises OSError.

    `read` runs under the lock, so an older roster never replaces a newer.
    """
    draft = path.with_suffix(".next")
    with locked(path.with_suffix(".lock")):
        content = msgspec.json.encode(read())
        files.make_file(draft)
        with draft.open("r+b") as file:  # In place, to use the room that the last change reserved.
            file.write(content)
            file.truncate()
            os.fsync(file.fileno())
        yield
        draft.replace(path)
        with suppress(OSError, AttributeError):  # Then the next change needs free room.
            files.make_file(draft)
            with draft.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, len(content))  # What the old roster has just freed.
                os.posix_fallocate(file.fileno(), 0, len(content) + _ROOM_TO_GROW)
