"""The small files through which the store and the workers hear of each other."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

Stamp = tuple[int, int, int]


def stamp(path: Path) -> Stamp | None:
    """Changes when the file is replaced. None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        _give_to_folders_owner(folder)


def make_file(path: Path) -> None:
    if not path.exists():
        make_folder(path.parent)
        path.touch(0o600)
        _give_to_folders_owner(path)


def replace(path: Path, content: bytes, *, durable: bool = False) -> None:
    """A reader sees the old content or the new, never a part."""
    make_folder(path.parent)
    descriptor, name = tempfile.mkstemp(".tmp", ".", path.parent)
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(descriptor)
        _give_to_folders_owner(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, timeout: float = 10) -> Iterator[None]:
    """Keeps out other threads and processes. The timeout is for a holder that is frozen."""
    make_file(path)
    deadline = time.monotonic() + timeout
    with path.open("rb") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process has held {path} for {timeout:g} s") from None
                time.sleep(0.005)
        yield


def _give_to_folders_owner(path: Path) -> None:
    """A command run with sudo must not leave files that the server's own user cannot read."""
    if os.geteuid() == 0 and (folder := path.parent.stat()).st_uid != 0:
        os.chown(path, folder.st_uid, folder.st_gid, follow_symlinks=False)
