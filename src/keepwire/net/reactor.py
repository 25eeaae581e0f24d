"""Every stream of a worker under one poller, which the event loop watches as a single reader.

A turn gives each stream that is ready to its share, and the scheduler then serves the shares.
"""

from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic

from keepwire.net.poller import WRITE
from keepwire.net.scheduler import Scheduler
from keepwire.net.stream import WATCHED_WHILE_WAITING, StreamTable
from keepwire.settings.server import Settings

_EVENTS_A_TURN, _EVENTS_WHILE_QUIET = 1024, 2
_SWEEP_SECONDS = 0.5


class Reactor:
    def __init__(self, settings: Settings, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.streams = StreamTable(settings, scheduler)
        self.acceptors: dict[int, Callable[[], None]] = {}  # By the listener's descriptor.
        self._timers_from = self._sweep_at = scheduler.now
        self._ticking = False

    def start(self, paused_for: float = 0.0) -> None:
        """Timers wait as long again as we were paused, so that nobody times out because of the pause."""
        scheduler = self.scheduler
        scheduler.running, scheduler.now = True, monotonic()
        self._timers_from = scheduler.now + paused_for
        scheduler.loop.add_reader(self.streams.poller.fileno(), scheduler.turn, self._poll)

    def pause(self) -> None:
        """Reads nothing and fires no timer, but finishes the work that it has."""
        self.scheduler.running, self.scheduler.paused_at = False, monotonic()
        self.scheduler.loop.remove_reader(self.streams.poller.fileno())

    def resume_input(self) -> None:
        """Has every handler take up the input that it left for a successor."""
        for stream in self.streams.by_fd.values():
            if not stream.closing and stream.busy:
                stream.share.soon(stream.handler.resume)

    def close(self) -> None:
        for stream in tuple(self.streams.by_fd.values()):
            stream.abort()
        self.streams.poller.close()

    def tick(self) -> None:
        scheduler = self.scheduler
        if monotonic() >= self._timers_from and not self._ticking:
            self._ticking = True
            scheduler.soon(partial(scheduler.in_steps, scheduler.own, self._run_timers()))

    def _run_timers(self) -> Iterator[None]:
        scheduler, streams, now = self.scheduler, self.streams, self.scheduler.now
        try:
            if now >= self._sweep_at:
                self._sweep_at = now + _SWEEP_SECONDS
                for stream in streams.backlog.sample(len(streams)):
                    if not scheduler.running:
                        return
                    scheduler.guarded(partial(stream.check_progress, now))
                    yield
            while scheduler.running and (due := streams.wheel.pop_due(now)):
                scheduler.guarded(due.on_timer)
                yield
        finally:
            self._ticking = False

    def _poll(self) -> None:
        scheduler, streams = self.scheduler, self.streams.by_fd
        ready = self.streams.poller.poll(0, _EVENTS_A_TURN)
        scheduler.quiet = quiet = len(ready) <= _EVENTS_WHILE_QUIET
        for fd, events in ready:
            stream = streams.get(fd)
            if stream is None:
                if accept := self.acceptors.get(fd):
                    scheduler.guarded(accept)
            elif stream.events:
                stream.events |= events
            else:
                stream.events = events
                share = stream.owner if events & WRITE else stream.share
                if quiet and scheduler.ran_at_once(share, stream.serve):
                    continue
                share.ready.append(stream.serve)
                if share.steps is None:
                    share.wake()
                elif len(share.ready) > WATCHED_WHILE_WAITING:
                    stream.unwatch()
