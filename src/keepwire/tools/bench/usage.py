"""What a server's process and its descendants use."""

from contextlib import suppress
from typing import NamedTuple

import psutil  # type: ignore[import-untyped]


class Usage(NamedTuple):
    cpu_seconds: float
    memory: int  # Resident bytes.
    descriptors: int  # 0 for another user's process.


def usage_of(pid: int) -> Usage | None:
    """None if there is no such process."""
    try:
        root = psutil.Process(pid)
        tree = [root, *root.children(recursive=True)]
    except (psutil.Error, ValueError):
        return None
    cpu = memory = descriptors = 0
    for process in tree:
        with suppress(psutil.Error):
            cpu += sum(process.cpu_times()[:4])  # Includes children that have exited.
            memory += process.memory_info().rss
            descriptors += process.num_fds()
    return Usage(cpu, memory, descriptors)
