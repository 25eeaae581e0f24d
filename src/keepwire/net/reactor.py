"""Every stream of a worker under one poller, which the event loop watches as a single reader.

A turn reads what is ready, and the scheduler then sends the HTTP answers and fans out.
"""

from collections.abc import Callable
from functools import partial
from time import monotonic

from keepwire.net.poller import WRITE
from keepwire.net.scheduler import Scheduler
from keepwire.net.stream import StreamTable
from keepwire.settings.server import Settings

_READS_A_TURN = 1024
_TIMERS_A_TURN = 256
_SWEEP_SECONDS = 0.5


class Reactor:
    def __init__(self, settings: Settings, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.streams = StreamTable(settings, scheduler)
        self.acceptors: dict[int, Callable[[], None]] = {}  # By the listener's descriptor.
        self._timers_from = self._sweep_at = scheduler.now

    def start(self, paused_for: float = 0.0) -> None:
        """Timers wait as long again as we were paused, so that nobody times out because of the pause."""
        scheduler = self.scheduler
        scheduler.running, scheduler.now = True, monotonic()
        self._timers_from = scheduler.now + paused_for
        scheduler.loop.add_reader(self.streams.poller.fileno(), scheduler.turn, self._read_ready)

    def pause(self) -> None:
        """Reads nothing and fires no timer, but finishes the work that it has."""
        self.scheduler.running = False
        self.scheduler.loop.remove_reader(self.streams.poller.fileno())

    def resume_input(self) -> None:
        """Has every handler take up the input that it left for a successor."""
        for stream in self.streams.by_fd.values():
            if stream.busy:
                self.scheduler.soon(stream.handler.resume)

    def close(self) -> None:
        for stream in tuple(self.streams.by_fd.values()):
            stream.abort()
        self.streams.poller.close()

    def tick(self) -> None:
        scheduler, streams = self.scheduler, self.streams
        scheduler.now = now = monotonic()
        if not scheduler.running or now < self._timers_from:
            return
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_SECONDS
            streams.backlog.sample(len(streams))
            for stream in tuple(streams.backlog.outboxes):
                scheduler.guarded(partial(stream.check_progress, now))
        for _ in range(_TIMERS_A_TURN):
            if (due := streams.wheel.pop_due(now)) is None:
                return
            scheduler.guarded(due.on_timer)
        scheduler.loop.call_soon(self.tick)

    def _read_ready(self) -> None:
        streams = self.streams.by_fd
        for fd, mask in self.streams.poller.poll(0, _READS_A_TURN):
            stream = streams.get(fd)
            if stream is None:
                if accept := self.acceptors.get(fd):
                    self.scheduler.guarded(accept)
                continue
            try:
                if mask != WRITE:
                    stream.read()
                if mask & WRITE:
                    stream.flush()
            except Exception:  # noqa: BLE001 - a fault of ours must cost one client, not all of them
                self.scheduler.count_fault()
                stream.abort()
