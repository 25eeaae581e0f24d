"""Room under the server's memory limit: at its peak so far, and with every budget full."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from keepwire.settings.memory import MIN_BUDGET, MemoryParts
from keepwire.settings.server import Settings
from keepwire.system.memory import Group, Memory, groups_of, read_fields, read_limits
from keepwire.tools.doctor.finding import MB, Finding, megabytes

_TIGHT = 0.9
_TABLES_TIGHT = 0.8  # A tenant that is alone is refused at 8/9.
_IDLE_SERVER = 70 * MB
_DASHBOARD = 70 * MB  # It starts whenever someone opens the console.
_MORE = "Raise the limit (MemoryMax= in systemd, --memory in Docker), or move load elsewhere."


def check_memory(
    settings: Settings, pid: int | None, root: Path, workers: Sequence[dict[str, Any]] = ()
) -> Iterator[Finding]:
    """`workers` has the running workers' stats."""
    process = pid or "self"
    limits = read_limits(root, process)
    if not limits:
        yield Finding("warning", "memory", "there is no /proc to read", "Run the doctor on the Linux host.")
        return
    for memory, group in limits:
        yield _headroom(memory, group)
    yield _kills(groups_of(root, process), root)
    room = min(memory.free for memory, _ in limits) - (0 if pid else _IDLE_SERVER + _DASHBOARD)
    room, limit = max(room, 0), min(memory.total for memory, _ in limits)
    budgets = [each["budgets"] for each in workers if "budgets" in each]
    if totals := [each["memory_budget"] for each in workers if "memory_budget" in each]:
        # The default follows the server's limit, which need not be this shell's.
        settings = settings.model_copy(update={"memory_budget": max(totals)})
    held = sum(part["used"] for parts in budgets for part in parts.values())
    yield _budget(settings.memory, settings.workers, held, room, limit)
    yield _outboxes(settings.workers * settings.memory.outboxes, room)
    if budgets:
        yield _tables([parts["tables"] for parts in budgets])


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
    advice = "`journalctl -k | grep -i oom` names them. Give more memory, or lower memory_budget."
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


def _budget(parts: MemoryParts, workers: int, held: int, room: int, limit: int) -> Finding:
    most = workers * (sum(parts[1:]) + parts.inboxes)
    growth = max(most - held, 0)
    found = (
        f"{megabytes(parts.total)} a worker; tenants can take {megabytes(growth)} more, "
        f"of the {megabytes(room)} left"
    )
    if not parts.fits:
        found += ", since outbox_budget, twice inbox_budget and cache_budget do not fit in it"
        advice = "Lower them or leave them out, or give more memory and raise memory_budget."
    elif growth <= room:
        return Finding("ok", "memory budget", found)
    else:
        fitting = parts.total - (growth - room) // workers
        advice = "Give more memory" + (
            f", or lower memory_budget to {fitting // MB}MB." if fitting >= MIN_BUDGET else "."
        )
    # What other programs hold may be given back. A budget above the limit itself can never be met.
    return Finding("problem" if most > limit else "warning", "memory budget", found, advice)


def _outboxes(outboxes: int, room: int) -> Finding:
    """Of all the parts, this one can fill in a moment: one network fault stalls every client."""
    found = f"slow clients can take {megabytes(outboxes)}, of the {megabytes(room)} left"
    if outboxes <= room:
        return Finding("ok", "outboxes", found)
    return Finding("problem", "outboxes", found, "Give more memory, or lower memory_budget or outbox_budget.")


def _tables(budgets: list[dict[str, int]]) -> Finding:
    fullest = max(budgets, key=lambda each: each["used"] / each["limit"])
    used, limit = fullest["used"], fullest["limit"]
    found = f"connections and channels hold {megabytes(used)} of {megabytes(limit)} on the fullest worker"
    if used <= _TABLES_TIGHT * limit:
        return Finding("ok", "tables", found)
    advice = "The console's Load page shows who holds them. Raise memory_budget, or add workers."
    return Finding("warning", "tables", found, advice)
