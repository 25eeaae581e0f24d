"""The data folder's disk and its backups, in Prometheus's text format."""

import os
from contextlib import suppress
from pathlib import Path

from keepwire.system import backups
from keepwire.tools.console.exposition import Exposition


def folder_metrics(data_dir: Path) -> str:
    """Blocks for as long as the disk does."""
    found = Exposition()
    with suppress(OSError):
        disk = os.statvfs(data_dir)
        found.gauge("disk_free_bytes", "Room on the data folder's file system", disk.f_bavail * disk.f_frsize)
        found.gauge("disk_size_bytes", "The size of that file system", disk.f_blocks * disk.f_frsize)
    if finished := backups.last_success(data_dir):
        found.gauge("backup_timestamp_seconds", "When the last backup was finished", finished)
    found.gauge("backup_failing", "Whether the last attempt at a backup failed", backups.is_failing(data_dir))
    return found.text()
