"""`when_slow = "block"`: a publisher's answer waits while a subscriber is far behind."""

from collections.abc import Callable, Iterable, Iterator, KeysView
from functools import partial
from time import monotonic

from keepwire.hub.channel import Channel
from keepwire.hub.state import AppState
from keepwire.net.link import Link, Writer
from keepwire.net.scheduler import Scheduler
from keepwire.net.share import Share

MAX_SECONDS = 3.0  # The SDKs give up after five.
_CROWDED = 0.5  # The other half of the outbox is for publishes that are already on their way.
_POLL_SECONDS = 0.01
_MAX_WATCHED = 256  # Crowded links for one hold. With so many, waiting for some is as good as for all.


class Holds:
    """There is at most one hold for each HTTP connection. Each is polled in its tenant's share."""

    def __init__(self, scheduler: Scheduler, behind: KeysView[Writer]) -> None:
        """`behind` is a live view of the writers that have anything queued."""
        self._scheduler = scheduler
        self._behind = behind
        self._held = 0

    def __len__(self) -> int:
        return self._held

    def add(self, app: AppState, names: Iterable[str], release: Callable[[], None]) -> None:
        channels = (app.channels[name] for name in names if name in app.channels)
        if blocking := [each for each in channels if each.rule(app.policy).when_slow == "block"]:
            # Once the event is in the outboxes.
            app.share.soon(
                partial(self._scheduler.in_steps, app.share, self._hold(app.share, blocking, release))
            )
        else:
            release()

    def _hold(self, share: Share, channels: Iterable[Channel], release: Callable[[], None]) -> Iterator[None]:
        until, crowded = monotonic() + MAX_SECONDS - 2 * _POLL_SECONDS, set[Link]()
        for link in (link for channel in channels for link in channel.links_among(self._behind)):
            if len(crowded) >= _MAX_WATCHED or not self._scheduler.running:
                break
            if _is_crowded(link):
                crowded.add(link)
            yield
        self._scheduler.counters["held_publishes"] += bool(crowded)
        self._held += 1
        self._poll(share, until, list(crowded), release)

    def _poll(self, share: Share, until: float, crowded: list[Link], release: Callable[[], None]) -> None:
        while crowded and not _is_crowded(crowded[-1]):
            crowded.pop()
        # A paused reactor drains no outbox, and an upgrade is waiting for these answers.
        if crowded and self._scheduler.running and monotonic() < until:
            again = partial(self._poll, share, until, crowded, release)
            self._scheduler.loop.call_later(_POLL_SECONDS, share.soon, again)
        else:
            self._held -= 1
            release()


def _is_crowded(link: Link) -> bool:
    return (lag := link.lag) is not None and lag.fill > _CROWDED
