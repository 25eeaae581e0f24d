"""The keeper's children: starting them, hearing from them, and learning how they ended."""

import asyncio
import json
import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from keepwire.keeper.state import LaunchPlan, anonymous_file, read_all
from keepwire.system.errors import UpgradeError
from keepwire.system.launch import describe_exit, spawn

_MAX_CRASH_OUTPUT = 16 * 1024


class Process:
    """One child. keepwire/child.py is the other end of its control socket."""

    def __init__(self, name: str, pid: int, control: int, crash_fd: int, changed: Callable[[], None]) -> None:
        self.name = name
        self.pid = pid
        self.received: dict[str, dict[str, Any]] = {}  # The last message of each kind.
        self.silent_for = 0.0
        self.age = 0.0
        self.exit_reason: str | None = None
        self.crash_output = ""
        self.hung = False
        self._control = socket.socket(fileno=control)
        self._control.setblocking(False)
        self._crash_fd = crash_fd
        self._unfinished_line = b""
        self._changed = changed
        asyncio.get_running_loop().add_reader(control, self._listen)

    @property
    def ready(self) -> bool:
        return "ready" in self.received and self.exit_reason is None

    @property
    def is_worker(self) -> bool:
        return self.name.startswith("worker")

    def record(self) -> dict[str, Any]:
        """For the next keeper, which may be of another release: the keys cannot change."""
        control = self._control.fileno()
        return {
            "name": self.name,
            "pid": self.pid,
            "link": control,
            "last_words": self._crash_fd,
            "ready": self.ready,
        }

    def order(self, kind: str, fds: Sequence[int] = (), **fields: object) -> bool:
        """Returns False if too many earlier orders are unread. One that has ended needs none."""
        try:
            socket.send_fds(self._control, [json.dumps({"kind": kind, **fields}).encode() + b"\n"], fds)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def signal(self, number: signal.Signals) -> None:
        if self.exit_reason is None:  # Until it is reaped, its PID cannot be anyone else's.
            os.kill(self.pid, number)

    def watch(self, elapsed: float, allowed: float) -> None:
        """Ends it once it has been silent for longer than is allowed."""
        self.age += elapsed
        self.silent_for += elapsed
        if self.hung:
            self.signal(signal.SIGKILL)
        elif self.silent_for > allowed:
            self.hung = True
            self.signal(signal.SIGUSR1)  # It has until the next call to write its stacks.

    def ended(self, wait_status: int) -> None:
        self._listen()
        self.exit_reason = describe_exit(wait_status)
        self.crash_output = read_all(self._crash_fd)[-_MAX_CRASH_OUTPUT:].decode(errors="replace").strip()
        asyncio.get_running_loop().remove_reader(self._control)
        self._control.close()
        os.close(self._crash_fd)

    def _listen(self) -> None:
        try:
            data = self._control.recv(65536)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            asyncio.get_running_loop().remove_reader(self._control)
            return
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        self.silent_for = 0.0
        for line in lines:
            with suppress(ValueError):
                message = json.loads(line)
                self.received[message["kind"]] = message
        self._changed()


class ProcessTable:
    def __init__(self, listeners: dict[str, list[int]], spawn: Callable[..., int] = spawn) -> None:
        self._spawn = spawn
        self.running: dict[int, Process] = {}
        self._listeners = listeners
        self._statuses: dict[int, int | None] = {}  # Of commands that `run` waits for.
        self._waiters: list[asyncio.Future[None]] = []

    def adopt(self, record: dict[str, Any]) -> Process:
        process = Process(record["name"], record["pid"], record["link"], record["last_words"], self.changed)
        if record.get("ready"):
            process.received["ready"] = {}
        self.running[process.pid] = process
        return process

    def start(
        self,
        name: str,
        plan: LaunchPlan,
        handover: Sequence[int] = (),
        held: Sequence[tuple[int, Sequence[int]]] | None = None,
    ) -> Process:
        """Raises UpgradeError if the program cannot be started at all.

        `held` has the index of each earlier worker whose state it takes, and its end of that handover.
        """
        program, _, index = name.partition("-")
        listeners = {program: self._listeners.get(program, [])}
        if program == "worker":
            listeners = {"public": self._listeners["public"], "admin": self._listeners[name]}
            if "tls" in plan["listeners"]:
                listeners["tls"] = self._listeners["tls"]
        ours, theirs = (end.detach() for end in socket.socketpair())
        child_fds = {"link": theirs, "plan": anonymous_file(json.dumps(plan).encode()), "stderr": os.dup(2)}
        given = {
            "name": name,
            "index": int(index or 0),
            "listeners": listeners,
            "handover": list(handover),
            "held": held,
            **child_fds,
        }
        crash_fd = anonymous_file()
        groups = (child_fds.values(), handover, *listeners.values(), *(end for _, end in held or ()))
        try:
            pid = self._spawn(
                [plan["python"], "-P", "-m", f"keepwire.{program}"],
                [fd for fds in groups for fd in fds],
                {**os.environ, "_KEEPWIRE_CHILD": json.dumps(given)},
                {2: crash_fd},
            )
        except UpgradeError:
            os.close(ours)
            os.close(crash_fd)
            raise
        finally:
            for fd in child_fds.values():
                os.close(fd)
        return self.adopt({"name": name, "pid": pid, "link": ours, "last_words": crash_fd})

    async def run(self, what: str, command: list[str], fds: Sequence[int] = ()) -> bytes:
        """The command's output. If it fails, raises UpgradeError with its standard error."""
        output, errors, pid = anonymous_file(), anonymous_file(), 0
        try:
            pid = self._spawn(command, fds, None, {1: output, 2: errors})
            self._statuses[pid] = None
            await self.until(lambda: self._statuses[pid] is not None)
            if status := self._statuses[pid]:
                words = (
                    read_all(errors)[-_MAX_CRASH_OUTPUT:].decode(errors="replace").replace("keepwire: ", "")
                )
                raise UpgradeError(f"{what} {describe_exit(status)}:\n{words.strip()}")
            return read_all(output)
        finally:
            if self._statuses.pop(pid, 0) is None:
                os.kill(pid, signal.SIGKILL)
            os.close(output)
            os.close(errors)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    self._waiters.append(asyncio.get_running_loop().create_future())
                    await self._waiters[-1]
        return bool(condition())

    def changed(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    def reap(self) -> None:
        """Any child: as PID 1 we also inherit other people's orphans."""
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = found
                if pid in self.running:
                    self.running.pop(pid).ended(status)
                elif pid in self._statuses:
                    self._statuses[pid] = status
        self.changed()

    async def end(self, processes: Sequence[Process], number: signal.Signals | None, timeout: float) -> bool:
        """Returns whether they all ended in time, without being killed."""
        for process in processes:
            if number:
                process.signal(number)
        in_time = await self.until(lambda: all(process.exit_reason for process in processes), timeout)
        for process in processes:
            process.signal(signal.SIGKILL)
        await self.until(lambda: all(process.exit_reason for process in processes), 0.3)
        return in_time
