"""`when_slow = "block"`: a publisher's answer waits while a subscriber is far behind."""

from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic

from keepwire.hub.space import Channel, Client
from keepwire.net.reactor import Reactor

MAX_SECONDS = 3.0  # The SDKs give up after five.
_CROWDED = 0.5  # The other half of the outbox is for publishes that are already on their way.
_POLL_SECONDS = 0.01


class Holds:
    """There is at most one hold for each HTTP connection."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._held: list[tuple[float, list[Client], Callable[[], None]]] = []
        self._polling = False

    def __len__(self) -> int:
        return len(self._held)

    def add(self, channels: Iterable[Channel], release: Callable[[], None]) -> None:
        self._reactor.soon(partial(self._hold, channels, release))  # Once the event is in the outboxes.

    def _hold(self, channels: Iterable[Channel], release: Callable[[], None]) -> None:
        behind = self._reactor.backlog.outboxes.keys()
        clients = [client for channel in channels for client in channel.subscribers.keys() & behind]
        if not any(map(self._is_crowded, clients)):
            release()
            return
        self._reactor.counters["held_publishes"] += 1
        self._held.append((monotonic() + MAX_SECONDS - _POLL_SECONDS, clients, release))
        if not self._polling:
            self._poll()

    def _is_crowded(self, client: Client) -> bool:
        outbox = client.outbox
        return outbox is not None and self._reactor.backlog.fill(outbox) > _CROWDED

    def _poll(self) -> None:
        held, self._held = self._held, []
        for hold in held:
            until, clients, release = hold
            # A paused reactor drains no outbox, and an upgrade is waiting for these answers.
            if self._reactor.running and monotonic() < until and any(map(self._is_crowded, clients)):
                self._held.append(hold)
            else:
                release()
        self._polling = bool(self._held)
        if self._polling:
            self._reactor.loop.call_later(_POLL_SECONDS, self._poll)
