"""`when_slow = "block"`: a publisher's answer waits while a subscriber is far behind."""

from collections.abc import Callable, Iterable, KeysView
from functools import partial
from time import monotonic

from keepwire.hub.channel import Channel
from keepwire.hub.state import AppState
from keepwire.net.link import Link, Writer
from keepwire.net.scheduler import Scheduler

MAX_SECONDS = 3.0  # The SDKs give up after five.
_CROWDED = 0.5  # The other half of the outbox is for publishes that are already on their way.
_POLL_SECONDS = 0.01


class Holds:
    """There is at most one hold for each HTTP connection."""

    def __init__(self, scheduler: Scheduler, behind: KeysView[Writer]) -> None:
        """`behind` is a live view of the writers that have anything queued."""
        self._scheduler = scheduler
        self._behind = behind
        self._held: list[tuple[float, list[Link], Callable[[], None]]] = []
        self._polling = False

    def __len__(self) -> int:
        return len(self._held)

    def add(self, app: AppState, names: Iterable[str], release: Callable[[], None]) -> None:
        channels = (app.channels[name] for name in names if name in app.channels)
        if blocking := [each for each in channels if each.rule(app.policy).when_slow == "block"]:
            app.share.soon(partial(self._hold, blocking, release))  # Once the event is in the outboxes.
        else:
            release()

    def _hold(self, channels: Iterable[Channel], release: Callable[[], None]) -> None:
        links = [link for channel in channels for link in channel.links_among(self._behind)]
        if not any(map(_is_crowded, links)):
            release()
            return
        self._scheduler.counters["held_publishes"] += 1
        self._held.append((monotonic() + MAX_SECONDS - _POLL_SECONDS, links, release))
        if not self._polling:
            self._poll()

    def _poll(self) -> None:
        held, self._held = self._held, []
        for hold in held:
            until, links, release = hold
            # A paused reactor drains no outbox, and an upgrade is waiting for these answers.
            if self._scheduler.running and monotonic() < until and any(map(_is_crowded, links)):
                self._held.append(hold)
            else:
                release()
        self._polling = bool(self._held)
        if self._polling:
            self._scheduler.loop.call_later(_POLL_SECONDS, self._poll)


def _is_crowded(link: Link) -> bool:
    return (lag := link.lag) is not None and lag.fill > _CROWDED
