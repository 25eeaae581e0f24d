"""Every connection of a worker under one poller, which the event loop watches as a single reader.

A turn reads what is ready, sends the HTTP answers, and fans out. A long fan-out returns to the loop
between slices, but nothing more is read until it has finished: that keeps events in order, and makes
publishers wait in the kernel instead of in our memory.
"""

import asyncio
import os
from collections import Counter, deque
from collections.abc import Callable
from time import monotonic

from keepwire.logs import log
from keepwire.net import sending
from keepwire.net.backlog import Backlog
from keepwire.net.connection import Connection
from keepwire.net.fanout import Fanout
from keepwire.net.poller import READ, WRITE, open_poller
from keepwire.net.wheel import Wheel
from keepwire.settings.server import Settings

_READS_A_TURN = 1024
_CALLBACKS_A_TURN = 256
_TIMERS_A_TURN = 256
_SWEEP_SECONDS = 0.5


class Reactor:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.loop = asyncio.get_running_loop()
        self.now = monotonic()  # As of the start of the turn.
        self.poller = open_poller(settings.poller)
        self.send_path, send = sending.choose(settings.send_path)
        self.fanout = Fanout(send, self.wake)
        self.backlog = Backlog(settings)
        self.wheel: Wheel[Connection] = Wheel(self.now)
        self.connections: dict[int, Connection] = {}
        self.acceptors: dict[int, Callable[[], None]] = {}
        self.answers: dict[Connection, bytes] = {}
        self.counters: Counter[str] = Counter()
        self.inbox_reserved = 0
        self.half_read: dict[Connection, int] = {}  # The size of each WebSocket's unfinished message.
        self.half_read_size = 0
        self.last_id = 0
        self.running = False
        self._callbacks: deque[Callable[[], None]] = deque()
        self._awake = False
        self._unread_since = 0.0
        self._timers_from = self._sweep_at = self.now

    def start(self, paused_for: float = 0.0) -> None:
        """Timers wait as long again as we were paused, so that nobody times out because of the pause."""
        self.running, self.now = True, monotonic()
        self._timers_from = self.now + paused_for
        self.loop.add_reader(self.poller.fileno(), self._turn)

    def pause(self) -> None:
        """Reads nothing and fires no timer, but finishes the work that it has."""
        self.running = False
        self.loop.remove_reader(self.poller.fileno())

    @property
    def idle(self) -> bool:
        return not self._awake

    @property
    def lag(self) -> float:
        """For how long a fan-out has kept us from reading."""
        return monotonic() - self._unread_since if self._unread_since else 0.0

    def add(self, connection: Connection) -> None:
        """Takes on a connection, in place of any other object for the same descriptor."""
        if connection.fd not in self.connections:
            self.poller.register(connection.fd, READ)
        self.connections[connection.fd] = connection

    def forget(self, connection: Connection) -> None:
        self.wheel.cancel(connection)
        self.half_read_size -= self.half_read.pop(connection, 0)
        self.poller.unregister(connection.fd)  # Before the close: epoll would keep a shared socket.
        del self.connections[connection.fd]

    def soon(self, callback: Callable[[], None]) -> None:
        """Runs after the fan-outs that are under way."""
        self._callbacks.append(callback)
        self.wake()

    def wake(self) -> None:
        """Sees that a turn ends, when work was added outside one."""
        if not self._awake:
            self._awake = True
            self.loop.call_soon(self._end_turn)

    def tick(self) -> None:
        self.now = now = monotonic()
        if not self.running or now < self._timers_from:
            return
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_SECONDS
            self.backlog.sweep(now, len(self.connections))
        for _ in range(_TIMERS_A_TURN):
            if (connection := self.wheel.pop_due(now)) is None:
                return
            if connection.closing:
                connection.abort()
            else:
                self._guarded(connection.on_timer)
        self.loop.call_soon(self.tick)

    def _turn(self) -> None:
        if self._unread_since:
            return
        was_awake, self._awake = self._awake, True
        self.now = monotonic()
        connections = self.connections
        for fd, mask in self.poller.poll(0, _READS_A_TURN):
            connection = connections.get(fd)
            if connection is None:
                if accept := self.acceptors.get(fd):
                    self._guarded(accept)
                continue
            try:
                if mask != WRITE:
                    self._read(connection)
                if mask & WRITE:
                    connection.flush()
            except Exception:  # noqa: BLE001 - a fault of ours must cost one client, not all of them
                self._count_fault()
                connection.abort()
        if not was_awake:  # Otherwise the loop is about to end the turn.
            self._end_turn()

    @staticmethod
    def _read(connection: Connection) -> None:
        try:
            data = os.read(connection.fd, connection.read_size)
        except BlockingIOError:
            return
        except OSError:
            connection.abort()
            return
        if connection.closing:
            if not data:
                connection.abort()
        elif data:
            connection.on_data(data)
        else:
            connection.on_eof()

    def _end_turn(self) -> None:
        try:
            if self.answers:
                answers, self.answers = self.answers, {}
                self.fanout.write_each(answers)
            if self.fanout.run() and self._callbacks:
                self.now = monotonic()
                for _ in range(min(len(self._callbacks), _CALLBACKS_A_TURN)):
                    self._guarded(self._callbacks.popleft())
                self.fanout.run()
        finally:
            self._unread_since = (self._unread_since or monotonic()) if self.fanout.jobs else 0.0
            if self._unread_since or self._callbacks or self.answers or self.fanout.unsealed:
                self.loop.call_soon(self._end_turn)
            else:
                self._awake = False

    def _guarded(self, callback: Callable[[], None]) -> None:
        try:
            callback()
        except Exception:  # noqa: BLE001
            self._count_fault()

    def _count_fault(self) -> None:
        self.counters["internal_errors"] += 1
        log.exception("internal error")
