"""The kernel's limits on descriptors and on waiting connections, and its clock."""

import ctypes
import re
import resource
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from keepwire.settings.server import Settings
from keepwire.tools.doctor.finding import Finding

_FEW_DESCRIPTORS = 16_384
_BACKLOG = 4096  # What the listeners ask for.
_TIME_ERROR = 5
_RAISE_IT = (
    "Raise it with LimitNOFILE= (systemd), --ulimit nofile= (Docker) or minfds= (supervisord), and restart."
)


def check_descriptors(settings: Settings, workers: Sequence[int], root: Path) -> Iterator[Finding]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # A server raises its soft limit to this.
    seen = [each for pid in workers if (each := _descriptors_of(pid, root))]
    used, limit = max(seen, default=(0, 1 << 20 if hard == resource.RLIM_INFINITY else hard))
    found = f"a worker may open {limit:,}" + (f", and the busiest has {used:,}" if seen else "")
    promised = sum(app.max_connections or 0 for app in settings.apps)
    if used > 0.8 * limit:
        yield Finding("problem", "descriptors", found, _RAISE_IT)
    elif promised > limit * settings.workers and not settings.redis:
        yield Finding("problem", "descriptors", f"{found}; max_connections add up to {promised:,}", _RAISE_IT)
    elif limit < _FEW_DESCRIPTORS:
        yield Finding("warning", "descriptors", f"{found}; each connection takes one", _RAISE_IT)
    else:
        yield Finding("ok", "descriptors", found)


def _descriptors_of(pid: int, root: Path) -> tuple[int, int] | None:
    process = root / f"proc/{pid}"
    with suppress(OSError):
        if limit := re.search(r"^Max open files +(\d+)", (process / "limits").read_text(), re.MULTILINE):
            return sum(1 for _ in (process / "fd").iterdir()), int(limit[1])
    return None


def check_backlog(root: Path) -> Iterator[Finding]:
    name = "net.core.somaxconn"
    try:
        backlog = int((root / "proc/sys" / name.replace(".", "/")).read_text())
    except (OSError, ValueError):
        yield Finding("warning", "backlog", f"{name} cannot be read", f"See that it is {_BACKLOG} or more.")
        return
    if backlog >= _BACKLOG:
        yield Finding("ok", "backlog", f"{name} is {backlog:,}")
    else:
        found = f"{name} is {backlog:,}, so clients that all reconnect at once will have to retry"
        advice = f"Run `sysctl -w {name}={_BACKLOG}`, keep it in /etc/sysctl.d, and restart the server."
        yield Finding("warning", "backlog", found, advice)


def check_clock(state: int | None) -> Iterator[Finding]:
    advice = "Run chrony or systemd-timesyncd on the host. Signed requests fail at 10 minutes off."
    if state is None:
        yield Finding("warning", "clock", "the kernel does not say whether it is synchronised", advice)
    elif state == _TIME_ERROR:
        yield Finding("warning", "clock", "not synchronised", advice)
    else:
        yield Finding("ok", "clock", "synchronised")


def clock_state() -> int | None:
    """What adjtimex(2) returns. With no mode set in its argument, it only reads."""
    adjtimex = getattr(ctypes.CDLL(None), "adjtimex", None)
    state = adjtimex(ctypes.create_string_buffer(512)) if adjtimex else -1
    return None if state < 0 else state
