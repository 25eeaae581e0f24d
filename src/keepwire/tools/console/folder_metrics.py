"""The data folder's disk and its backups, in Prometheus's text format."""

import shutil
from contextlib import suppress
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from keepwire.system import backups


def folder_metrics(data_dir: Path) -> bytes:
    """Blocks for as long as the disk does."""
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, value: float) -> None:
        Gauge(f"keepwire_{name}", meaning, registry=registry).set(value)

    with suppress(OSError):
        disk = shutil.disk_usage(data_dir)
        gauge("disk_free_bytes", "Room on the data folder's file system", disk.free)
        gauge("disk_size_bytes", "The size of that file system", disk.total)
    if finished := backups.last_success(data_dir):
        gauge("backup_timestamp_seconds", "When the last backup was finished", finished)
    gauge("backup_failing", "Whether the last attempt at a backup failed", backups.is_failing(data_dir))
    return generate_latest(registry)
