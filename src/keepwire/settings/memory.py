"""How a worker's `memory_budget` is divided."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from keepwire.settings.values import MB
from keepwire.system.memory import read_limits

MIN_BUDGET = 96 * MB
_PROGRAM = 56 * MB  # The interpreter and the code, with TLS, and with what a first webhook loads.
# Of the machine's or the cgroup's memory. The rest is for socket buffers and the other processes.
_FOR_WORKERS = 0.6
_UNKNOWN_MACHINE = 2048 * MB
_LEAST_FOR_TABLES = 0.2


class MemoryParts(NamedTuple):
    """In bytes. Together with the program they add up to `total`, counting `inboxes` twice."""

    total: int
    tables: int  # Connections, channels, subscriptions, members and users.
    outboxes: int
    inboxes: int  # For unfinished requests, and as much again for unfinished messages.
    cache: int
    history_queue: int  # Events on their way to the disk.
    history_tail: int  # Events kept in memory for readers.
    history_index: int
    webhooks: int
    keys: int  # Idempotency keys.
    rates: int  # The windows of users' and addresses' rates.
    trace: int
    tls: int  # Half for handshakes, half for unfinished records.
    redis: int  # Commands that wait to be sent, and messages that wait to be handled.

    @property
    def fits(self) -> bool:
        return sum(self[1:]) + self.inboxes + _PROGRAM <= self.total


def divide(
    total: int, outboxes: int | None, inboxes: int | None, cache: int | None, tls: bool
) -> MemoryParts:
    """A queue gains nothing from growing past its usual size, so a large budget goes to the tables."""
    room = total - _PROGRAM

    def part(fraction: float, most_mb: int) -> int:
        return min(int(room * fraction), most_mb * MB)

    parts = MemoryParts(
        total=total,
        tables=0,
        outboxes=outboxes or part(0.22, 256),
        inboxes=inboxes or part(0.05, 128),
        cache=cache or part(0.06, 64),
        history_queue=part(0.05, 64),
        history_tail=part(0.02, 16),
        history_index=part(0.06, 512),
        webhooks=part(0.04, 48),
        keys=part(0.05, 72),
        rates=part(0.03, 64),
        trace=part(0.02, 32),
        tls=part(0.06, 128) if tls else 0,
        redis=part(0.04, 64),
    )
    return parts._replace(tables=max(room - sum(parts[1:]) - parts.inboxes, int(room * _LEAST_FOR_TABLES)))


@cache
def default_budget(workers: int) -> int:
    limit = min((memory.total for memory, _ in read_limits(Path("/"), "self")), default=_UNKNOWN_MACHINE)
    return max(MIN_BUDGET, int(limit * _FOR_WORKERS / workers))
