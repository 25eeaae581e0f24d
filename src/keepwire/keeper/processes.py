"""The keeper's children: starting them, hearing from them, and learning how they ended."""

import asyncio
import json
import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from keepwire.keeper.estate import Plan, nameless_file, read_all
from keepwire.system.errors import UpgradeError
from keepwire.system.launch import describe_exit, spawn

_LAST_WORDS = 16 * 1024


class Process:
    """keepwire/child.py is the other end of its link."""

    def __init__(self, name: str, pid: int, link: int, last_words: int, changed: Callable[[], None]) -> None:
        self.name = name
        self.pid = pid
        self.heard: dict[str, dict[str, Any]] = {}  # The last message of each kind.
        self.silent_for = 0.0
        self.age = 0.0
        self.ending: str | None = None
        self.last_words = ""
        self.hung = False
        self._link = socket.socket(fileno=link)
        self._link.setblocking(False)
        self._last_words = last_words
        self._unfinished_line = b""
        self._changed = changed
        asyncio.get_running_loop().add_reader(link, self._listen)

    @property
    def ready(self) -> bool:
        return "ready" in self.heard and self.ending is None

    @property
    def is_worker(self) -> bool:
        return self.name.startswith("worker")

    def record(self) -> dict[str, Any]:
        link = self._link.fileno()
        return {
            "name": self.name,
            "pid": self.pid,
            "link": link,
            "last_words": self._last_words,
            "ready": self.ready,
        }

    def order(self, kind: str, fds: Sequence[int] = ()) -> None:
        with suppress(OSError):
            socket.send_fds(self._link, [json.dumps({"kind": kind}).encode() + b"\n"], fds)

    def signal(self, number: signal.Signals) -> None:
        if self.ending is None:  # Until it is reaped, its PID cannot be anyone else's.
            os.kill(self.pid, number)

    def ended(self, wait_status: int) -> None:
        self._listen()
        self.ending = describe_exit(wait_status)
        self.last_words = read_all(self._last_words)[-_LAST_WORDS:].decode(errors="replace").strip()
        asyncio.get_running_loop().remove_reader(self._link)
        self._link.close()
        os.close(self._last_words)

    def _listen(self) -> None:
        try:
            data = self._link.recv(65536)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            asyncio.get_running_loop().remove_reader(self._link)
            return
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        self.silent_for = 0.0
        for line in lines:
            with suppress(ValueError):
                message = json.loads(line)
                self.heard[message["kind"]] = message
        self._changed()


class Family:
    def __init__(self, listeners: dict[str, list[int]]) -> None:
        self.living: dict[int, Process] = {}
        self._listeners = listeners
        self._statuses: dict[int, int | None] = {}  # Of commands that `run` waits for.
        self._waiters: list[asyncio.Future[None]] = []

    def adopt(self, record: dict[str, Any]) -> Process:
        process = Process(record["name"], record["pid"], record["link"], record["last_words"], self.changed)
        if record.get("ready"):
            process.heard["ready"] = {}
        self.living[process.pid] = process
        return process

    def start(self, name: str, plan: Plan, handover: Sequence[int] = ()) -> Process:
        """Raises UpgradeError if the program cannot be started at all."""
        program, _, index = name.partition("-")
        listeners = {program: self._listeners.get(program, [])}
        if program == "worker":
            listeners = {"public": self._listeners["public"], "admin": self._listeners[name]}
        ours, theirs = (end.detach() for end in socket.socketpair())
        lent = {"link": theirs, "plan": nameless_file(json.dumps(plan).encode()), "stderr": os.dup(2)}
        given = {
            "name": name,
            "index": int(index or 0),
            "listeners": listeners,
            "handover": list(handover),
            **lent,
        }
        last_words = nameless_file()
        try:
            pid = spawn(
                [plan["python"], "-P", "-m", f"keepwire.{program}"],
                [*lent.values(), *handover, *(fd for fds in listeners.values() for fd in fds)],
                {**os.environ, "_KEEPWIRE_CHILD": json.dumps(given)},
                {2: last_words},
            )
        except UpgradeError:
            os.close(ours)
            os.close(last_words)
            raise
        finally:
            for fd in lent.values():
                os.close(fd)
        return self.adopt({"name": name, "pid": pid, "link": ours, "last_words": last_words})

    async def run(self, what: str, command: list[str], fds: Sequence[int] = ()) -> bytes:
        """The command's output. If it fails, raises UpgradeError with its own words."""
        output, errors, pid = nameless_file(), nameless_file(), 0
        try:
            pid = spawn(command, fds, None, {1: output, 2: errors})
            self._statuses[pid] = None
            await self.until(lambda: self._statuses[pid] is not None)
            if status := self._statuses[pid]:
                words = read_all(errors)[-_LAST_WORDS:].decode(errors="replace").replace("keepwire: ", "")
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
                if pid in self.living:
                    self.living.pop(pid).ended(status)
                elif pid in self._statuses:
                    self._statuses[pid] = status
        self.changed()

    async def end(self, processes: Sequence[Process], number: signal.Signals | None, patience: float) -> bool:
        """Returns whether they all ended in time, without being killed."""
        for process in processes:
            if number:
                process.signal(number)
        in_time = await self.until(lambda: all(process.ending for process in processes), patience)
        for process in processes:
            process.signal(signal.SIGKILL)
        await self.until(lambda: all(process.ending for process in processes), 0.3)
        return in_time
