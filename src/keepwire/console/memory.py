"""How much memory is left before the kernel kills something: in our control group, else on the host."""

from collections.abc import Iterator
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


class _Group(NamedTuple):
    source: str
    limit: Path
    usage: Path
    stat: Path
    reclaimable: str


def read_memory(root: Path = Path("/")) -> Memory | None:
    """The limit with the least room under it. None where there is no /proc."""
    try:
        fields = _fields(root / "proc/meminfo")
        total = fields["MemTotal:"] * 1024
        found = [Memory(total - fields["MemAvailable:"] * 1024, total, "host")]
    except (OSError, KeyError):
        return None
    for group in _groups(root):
        try:
            limit = int(group.limit.read_bytes())  # Without one, v2 says "max" and v1 a huge number.
            if 0 < limit < total:
                used = int(group.usage.read_bytes()) - _fields(group.stat).get(group.reclaimable, 0)
                found.append(Memory(max(used, 0), limit, group.source))
        except (OSError, ValueError):
            continue
    return min(found, key=lambda memory: memory.free)


@cache
def _groups(root: Path) -> list[_Group]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    return [group for line in lines for group in _groups_on(line, root) if group.limit.exists()]


def _groups_on(line: str, root: Path) -> Iterator[_Group]:
    _, controllers, name = line.split(":", 2)
    own = Path(name.lstrip("/"))
    # A limit on any ancestor binds us too, and a container sees its own group as the top one.
    for folder in (own, *own.parents):
        if not controllers:
            at = root / "sys/fs/cgroup" / folder
            yield _Group(
                "cgroup2", at / "memory.max", at / "memory.current", at / "memory.stat", "inactive_file"
            )
        elif "memory" in controllers.split(","):
            at = root / "sys/fs/cgroup/memory" / folder
            limit, usage = at / "memory.limit_in_bytes", at / "memory.usage_in_bytes"
            yield _Group("cgroup1", limit, usage, at / "memory.stat", "total_inactive_file")


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
