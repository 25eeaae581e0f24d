"""Room under the server's memory limit: at its peak so far, and with every outbox full."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from keepwire.settings.server import Settings
from keepwire.system.memory import Group, Memory, groups_of, read_fields, read_limits
from keepwire.tools.doctor.finding import MB, Finding, megabytes

_TIGHT = 0.9
_IDLE_SERVER = 150 * MB
_MORE = "Raise the limit (MemoryMax= in systemd, --memory in Docker), or move load elsewhere."


def check_memory(settings: Settings, pid: int | None, root: Path) -> Iterator[Finding]:
    process = pid or "self"
    limits = read_limits(root, process)
    if not limits:
        yield Finding("warning", "memory", "there is no /proc to read", "Run the doctor on the Linux host.")
        return
    for memory, group in limits:
        yield _headroom(memory, group)
    yield _kills(groups_of(root, process), root)
    room = min(memory.free for memory, _ in limits) - (0 if pid else _IDLE_SERVER)
    yield _outboxes(settings, max(room, 0))


def _headroom(memory: Memory, group: Group | None) -> Finding:
    found = f"{megabytes(memory.used)} used of the {memory.source}'s {megabytes(memory.total)}"
    peak = 0
    if group:
        found = f"{megabytes(memory.used)} used of a limit of {megabytes(memory.total)} ({memory.source})"
        try:
            peak = int(group.peak.read_text())
            found += f"; at its peak {megabytes(max(memory.total - peak, 0))} were left"
        except (OSError, ValueError):
            found += "; this kernel keeps no peak"
    if memory.used > _TIGHT * memory.total:
        return Finding("problem", "memory", found, _MORE if group else "Add memory, or move load elsewhere.")
    if peak > _TIGHT * memory.total:
        advice = f"The peak counts file cache too, which is harmless. If it was not that: {_MORE}"
        return Finding("warning", "memory", found, advice)
    return Finding("ok", "memory", found)


def _kills(groups: list[Group], root: Path) -> Finding:
    advice = "`journalctl -k | grep -i oom` names them. Give more memory, or lower outbox_budget."
    here = _count(groups[0].events) if groups else None
    # A service that is restarted gets a new group, whose count starts again.
    anywhere = _count(root / "proc/vmstat")
    if here:
        return Finding("problem", "OOM kills", f"{here:,} in this control group", advice)
    if anywhere:
        return Finding("warning", "OOM kills", f"{anywhere:,} on this host since it started", advice)
    if here is None and anywhere is None:
        return Finding("warning", "OOM kills", "this kernel does not count them", "Look for them in `dmesg`.")
    return Finding("ok", "OOM kills", "none")


def _count(path: Path) -> int | None:
    with suppress(OSError, ValueError):
        return read_fields(path).get("oom_kill")
    return None


def _outboxes(settings: Settings, room: int) -> Finding:
    outboxes = settings.workers * settings.memory.outboxes
    others = settings.workers * (settings.memory.inboxes + settings.memory.cache)
    found = (
        f"slow clients can take {megabytes(outboxes)}, and inboxes and caches {megabytes(others)}, "
        f"of the {megabytes(room)} left"
    )
    if outboxes + others <= room:
        return Finding("ok", "outboxes", found)
    advice = (
        "Give more memory, or lower outbox_budget, inbox_budget and cache_budget until they add up to "
        f"under {megabytes(room / settings.workers)}."
    )
    return Finding("problem" if outboxes > room else "warning", "outboxes", found, advice)
