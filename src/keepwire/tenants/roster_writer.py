"""Replaces the roster in two steps, so that all that can fail for lack of room comes before a commit."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from keepwire.system import files
from keepwire.tenants.locks import locked
from keepwire.tenants.roster import RosterFile

_ROOM_TO_GROW = 64 * 1024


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
