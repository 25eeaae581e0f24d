"""The two ends of an upgrade as processes: the one that we replace, and the one that replaces us.

The old process sends one COPY batch (its named descriptors and early state), which the new one
acknowledges only in ready(); then the FINAL batch is the application's snapshot.

Each old process also holds the write end of a pipe, its lifeline. It writes one byte when it has
retired, and the pipe ends when it exits. Successors pass the read ends on, and so know how many
generations are still draining.
"""

import asyncio
import contextlib
import json
import logging
import os
import select
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from keepwire.system.giver import Giver
from keepwire.system.handover import End, Taker, open_ends
from keepwire.system.launch import describe_exit, name_descriptors, spawn, take_descriptors
from keepwire.system.packets import close_all

from ._hooks import Hooks, Snapshot
from ._registry import DescriptorRegistry, Label, adopt
from ._supervision import Supervision

HANDOVER_VARIABLE = "KEEPWIRE_UPGRADE_HANDOVER"
POLL_INTERVAL = 0.02

log = logging.getLogger("keepwire.upgrade")


class Predecessor:
    def __init__(self, end: End, timeout: float) -> None:
        self._taker = Taker(end, timeout)
        self._batches = self._taker.batches()
        self._lifelines: list[int] = []  # The direct predecessor's comes last.
        self._pid = 0
        self.format = 0
        self.early_state = b""

    @classmethod
    def find(cls, timeout: float) -> "Predecessor | None":
        fds = take_descriptors(HANDOVER_VARIABLE)
        return cls(End(*fds), timeout) if fds else None

    def inherit(
        self, formats: Sequence[int], version: str, registry: DescriptorRegistry, supervision: Supervision
    ) -> None:
        self.format = self._taker.greet(
            formats, {"pid": os.getpid(), "version": version, "prefix": sys.prefix}
        )
        state, fds, _ = next(self._batches)
        head, _, self.early_state = state.partition(b"\n")
        manifest = json.loads(head)
        self._pid = manifest["pid"]
        labels = [Label(entry["key"], entry["path"]) for entry in manifest["labels"]]
        registry.inherit(labels, fds[: len(labels)])
        self._lifelines = fds[len(labels) :][: manifest["lifelines"]]
        if manifest["keeper"]:
            supervision.keeper = fds[-1]

    def take_over(self, hooks: Hooks) -> None:
        """Commit, or end the process."""
        try:
            state, fds, _ = next(self._batches)
            hooks.restore(Snapshot(state, [adopt(fd) for fd in fds]), self.format)
            self._taker.commit()
        except BaseException as error:  # noqa: BLE001
            # Unwinding would run `finally` blocks and the loop, with the old process's clients at hand.
            try:
                self.give_up(error)
            finally:
                os._exit(1)
        self._taker.close()

    def give_up(self, error: BaseException) -> None:
        """Report why this process will not take over. The old one kills it on hearing that."""
        if not self._taker.closed:
            log.error("this process cannot take over", exc_info=error)
            self._taker.fail(f"the new process failed: {type(error).__name__}: {error}")
            self._taker.close()

    async def retirement(self, timeout: float) -> None:
        """Kill a predecessor that hangs after the commit: its copies would keep closed sockets open."""
        try:
            async with asyncio.timeout(timeout):
                while not _events(self._lifelines[-1]):
                    await asyncio.sleep(POLL_INTERVAL)
        except TimeoutError:
            if not _events(self._lifelines[-1]) and os.getppid() == self._pid:
                log.error("killing the old process %d, which did not retire", self._pid)
                os.kill(self._pid, signal.SIGKILL)

    def living(self) -> list[int]:
        """The lifelines of the earlier generations that have not exited."""
        return [fd for fd in self._lifelines if not _events(fd) & select.POLLHUP]

    def close(self) -> None:
        self._taker.close()
        close_all(self._lifelines)
        self._lifelines = []


def _events(fd: int) -> int:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return sum(events for _, events in poller.poll(0))


class Successor:
    def __init__(self, command: Sequence[str], folder: Path, env: Mapping[str, str]) -> None:
        with contextlib.ExitStack() as on_failure:
            self._lifeline = os.pipe()
            on_failure.callback(close_all, self._lifeline)
            ours, theirs = open_ends()
            self.giver = Giver(ours)
            on_failure.callback(self.giver.close)
            try:
                env = {**os.environ, **env, "PWD": str(folder), HANDOVER_VARIABLE: name_descriptors(theirs)}
                env.pop("WATCHDOG_PID", None)  # It names us, and the watchdog is to be theirs.
                self.pid = spawn(_run_in(folder, command), theirs, env)
            finally:
                close_all(theirs)
            on_failure.pop_all()

    async def send_initial_state(
        self, registry: DescriptorRegistry, lifelines: Sequence[int], keeper: int | None, early_state: bytes
    ) -> None:
        """Send what the new process starts with, and return when it is ready."""
        labels, fds = registry.export()
        manifest: dict[str, Any] = {
            "pid": os.getpid(),
            "labels": [label._asdict() for label in labels],
            "lifelines": len(lifelines) + 1,
            "keeper": keeper is not None,
        }
        fds += [*lifelines, self._lifeline[0], *([] if keeper is None else [keeper])]
        await self.giver.copy(json.dumps(manifest).encode() + b"\n" + early_state, fds)

    def retire(self) -> None:
        """The lifeline stays open, for the kernel to close when this process exits."""
        os.write(self._lifeline[1], b".")
        os.close(self._lifeline[0])
        self.giver.close()

    def crashed(self) -> bool:
        """Does not reap: the status must reach whoever adopts the process once we have gone."""
        with contextlib.suppress(ChildProcessError):
            result = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return result is not None and result.si_status != 0
        return False

    async def abort(self, grace: float) -> str | None:
        """End a failed attempt. If the process exits by itself within `grace` seconds, say how."""
        self.giver.close()
        close_all(self._lifeline)
        ending = None
        try:
            ending = await self._reap(grace)
        finally:
            if ending is None:
                os.kill(self.pid, signal.SIGKILL)  # Not SIGTERM: its clean-up could write to our clients.
                await self._reap(5)
        return ending

    async def _reap(self, timeout: float) -> str | None:
        deadline = asyncio.get_running_loop().time() + timeout
        while True:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # The application reaps children itself.
                return "exited"
            if pid:
                return describe_exit(status)
            if asyncio.get_running_loop().time() >= deadline:
                return None
            await asyncio.sleep(POLL_INTERVAL)


def _run_in(folder: Path, command: Sequence[str]) -> Sequence[str]:
    """After a `current` link has moved, our working directory is still the old release's."""
    if folder.is_dir() and not folder.samefile("."):
        return ["/bin/sh", "-c", 'cd "$0" && exec "$@"', str(folder), *command]  # posix_spawn has no cwd.
    return command
