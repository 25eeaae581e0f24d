"""File locks that keep other threads and processes out of the store's migrations and the roster."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from keepwire.system import files


@contextmanager
def locked(path: Path, timeout: float = 10) -> Iterator[None]:
    """Hold flock(2) on `path`, as every release does. Raises TimeoutError if the holder seems frozen."""
    files.make_file(path)
    try:
        # The file must stay: an earlier release may be waiting on this very inode.
        lock = FileLock(path, preserve_lock_file=True).acquire(timeout, poll_interval=0.005)
    except Timeout:
        raise TimeoutError(f"another process has held {path} for {timeout:g} s") from None
    with lock:
        yield
