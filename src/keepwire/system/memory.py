"""How much memory is left before the kernel kills something: in our control group, else on the host."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Memory(NamedTuple):
    used: int
    total: int
    source: str

    @property
    def free(self) -> int:
        return max(self.total - self.used, 0)

    def as_json(self) -> dict[str, int | float | str]:
        percent = round(100 * self.used / self.total, 2)
        return {"free": self.free, "percent": percent, **self._asdict()}


class Group(NamedTuple):
    source: str
    limit: Path
    usage: Path
    peak: Path
    events: Path
    stat: Path
    reclaimable: str


_V2_FILES = ("max", "current", "peak", "events", "stat")
_V1_FILES = ("limit_in_bytes", "usage_in_bytes", "max_usage_in_bytes", "oom_control", "stat")


def read_memory(root: Path = Path("/"), process: int | str = "self") -> Memory | None:
    """The limit with the least room under it. None where there is no /proc."""
    found = [memory for memory, _ in read_limits(root, process)]
    return min(found, key=lambda memory: memory.free, default=None)


def read_limits(root: Path, process: int | str) -> list[tuple[Memory, Group | None]]:
    """The host's memory, then each control group's limit that is lower."""
    try:
        fields = read_fields(root / "proc/meminfo")
        total = fields["MemTotal:"] * 1024
        host = Memory(total - fields["MemAvailable:"] * 1024, total, "host")
    except (OSError, KeyError):
        return []
    found: list[tuple[Memory, Group | None]] = [(host, None)]
    for group in groups_of(root, process):
        try:
            limit = int(group.limit.read_bytes())  # Without one, v2 says "max" and v1 a huge number.
            if 0 < limit < total:
                used = int(group.usage.read_bytes()) - read_fields(group.stat).get(group.reclaimable, 0)
                found.append((Memory(max(used, 0), limit, group.source), group))
        except (OSError, ValueError):
            continue
    return found


@cache
def groups_of(root: Path, process: int | str) -> list[Group]:
    """The process's own group comes first."""
    try:
        lines = (root / f"proc/{process}/cgroup").read_text().splitlines()
    except OSError:
        return []
    return [group for line in lines for group in _groups_on(line, root) if os.access(group.limit, os.R_OK)]


def _groups_on(line: str, root: Path) -> Iterator[Group]:
    _, controllers, name = line.split(":", 2)
    if not controllers:
        source, top, names, reclaimable = "cgroup2", "sys/fs/cgroup", _V2_FILES, "inactive_file"
    elif "memory" in controllers.split(","):
        source, top, names, reclaimable = "cgroup1", "sys/fs/cgroup/memory", _V1_FILES, "total_inactive_file"
    else:
        return
    own = Path(name.lstrip("/"))
    # A limit on any ancestor binds us too, and a container sees its own group as the top one.
    for folder in (own, *own.parents):
        limit, usage, peak, events, stat = (root / top / folder / f"memory.{each}" for each in names)
        yield Group(source, limit, usage, peak, events, stat, reclaimable)


def trim_heap() -> None:
    """Gives freed memory back to the system. Only glibc has the call, and needs it."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def read_fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
