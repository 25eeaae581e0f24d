"""Brings one subscriber up to date from history, as fast as it reads.

Until it has caught up it is left out of the channel's numbered events, and finds them in history like
the rest. So nothing is held back for it, and the hand-over to live events cannot lose or repeat one.
"""

from functools import partial
from typing import TYPE_CHECKING

from keepwire.hub.broker import Page
from keepwire.hub.space import Channel, Client
from keepwire.tenants.policy import Refusal

if TYPE_CHECKING:
    from keepwire.hub.hub import Hub

_EVENTS_A_STEP = 500
_RETRY_SECONDS = 0.5


class Replay:
    __slots__ = ("_channel", "_client", "_hub", "after", "senders")

    def __init__(
        self, hub: "Hub", client: Client, channel: Channel, after: int, senders: tuple[str, ...]
    ) -> None:
        self._hub, self._client, self._channel = hub, client, channel
        self.after = after
        self.senders = senders  # The client's earlier socket ids.
        channel.replaying[client] = self

    def step(self) -> None:
        client, channel = self._client, self._channel
        if not self._wanted:
            return
        if channel.position is None or self.after >= channel.position.seq:
            del channel.replaying[client]
        elif client.outbox is not None:
            client.outbox.waiters.append(self.step)
        else:
            self._hub.broker.history(client.space, channel.name, self.after, _EVENTS_A_STEP, self._send)

    @property
    def _wanted(self) -> bool:
        return not self._client.closing and self._channel.replaying.get(self._client) is self

    def _send(self, page: Page | Refusal) -> None:
        client, position, reactor = self._client, self._channel.position, self._hub.reactor
        if not self._wanted or position is None:
            return
        if isinstance(page, Refusal):
            reactor.loop.call_later(_RETRY_SECONDS, reactor.soon, self.step)
        elif page.epoch != position.epoch or not page.events or page.events[0].seq != self.after + 1:
            # It was promised everything. When it comes back it is told that recovery has failed.
            client.space.counters.slow_disconnects += 1
            client.dismiss(4100, "history was trimmed before this client had read it")
        elif client.outbox is not None:
            self.step()
        elif reactor.fanout.jobs:  # Frames sent behind jobs would not show in the outbox yet.
            reactor.soon(partial(self._send, page))
        else:
            own = (client.socket_id, *self.senders)
            frames = [e.frame for e in page.events if e.seq <= position.seq and e.sender not in own]
            self.after = min(page.events[-1].seq, position.seq)
            client.space.counters.deliveries += len(frames)
            client.space.policy.count_messages(len(frames))
            client.send(*frames)
            if self.after == position.seq:
                self.step()
            else:
                reactor.soon(self.step)
