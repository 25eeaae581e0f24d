"""A first process that stays, for supervisors that follow only the PID which they started.

It forwards signals to the current generation, reaps orphans, and exits when that generation does.
Generations write `candidate PID` and `current PID` lines to its pipe. That protocol is frozen, since
the keeper is never upgraded.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import sys
from collections.abc import Sequence

from keepwire.system.launch import name_descriptors, spawn

from ._supervision import KEEPER_VARIABLE

_PR_SET_CHILD_SUBREAPER = 36
_FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGWINCH,
}


def keep(command: Sequence[str]) -> int:
    """Run `command` and its successors; return the last one's exit status as a shell would."""
    if sys.platform != "linux":
        os.execvp(command[0], list(command))  # No upgrades here, so nothing to follow.
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot become the parent of orphaned processes")
    awaited = {*_FORWARDED, signal.SIGCHLD, signal.SIGIO}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it came ignored, no status would be kept for us.
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)  # Blocked signals reach even PID 1.
    news, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    fcntl.fcntl(news, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(news, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
    current = spawn(command, [writer], {**os.environ, KEEPER_VARIABLE: name_descriptors([writer])})
    candidate = None
    while True:
        number = signal.sigwait(awaited)
        exits = _reap()  # Before reading: a process names its successor before it exits.
        for line in _read(news).splitlines():
            match line.split():
                case [b"candidate", pid] if pid.isdigit():
                    candidate = int(pid)
                case [b"current", pid] if pid.isdigit():
                    current, candidate = int(pid), None
        if current in exits and candidate:  # It died in mid-upgrade. The candidate commits or exits.
            current, candidate = candidate, None
        if current in exits:
            return exits[current] if exits[current] >= 0 else 128 - exits[current]
        if number in _FORWARDED:
            with contextlib.suppress(ProcessLookupError):
                os.kill(current, number)


def _reap() -> dict[int, int]:
    exits = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            exits[child[0]] = os.waitstatus_to_exitcode(child[1])
    return exits


def _read(fd: int) -> bytes:
    try:
        return os.read(fd, 1 << 20)  # More than the pipe holds, so no line is ever cut.
    except BlockingIOError:
        return b""
