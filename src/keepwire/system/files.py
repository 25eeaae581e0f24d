"""Creating and replacing the small files that processes share, and noticing when they change."""

import os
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
        give_to_folders_owner(folder)


def make_file(path: Path) -> None:
    if not path.exists():
        make_folder(path.parent)
        path.touch(0o600)
        give_to_folders_owner(path)


def replace(path: Path, content: bytes, *, durable: bool = False, private: bool = True) -> None:
    """Write a file atomically: a reader sees the old content or the new, never a part.

    A `private` file is for the folder's owner alone, and its folder is created if need be.
    Any other gets the permissions that the umask allows.
    """
    if private:
        make_folder(path.parent)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(descriptor)
        if private:
            give_to_folders_owner(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def give_to_folders_owner(path: Path) -> None:
    """A command run with sudo must not leave files that the server's own user cannot read."""
    if os.geteuid() == 0 and (folder := path.parent.stat()).st_uid != 0:
        os.chown(path, folder.st_uid, folder.st_gid, follow_symlinks=False)
