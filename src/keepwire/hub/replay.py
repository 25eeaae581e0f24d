"""Brings one subscriber up to date from history, as fast as it reads.

Until it has caught up it is left out of the channel's numbered events, and finds them in history like
the rest. So nothing is held back for it, and the hand-over to live events cannot lose or repeat one.
A replay ends when its cursor leaves `channel.replaying`, as all do whenever the numbering breaks off.
"""

from functools import partial

from keepwire.hub.broker import Broker, Page
from keepwire.hub.channel import Channel, Cursor
from keepwire.hub.state import Client, dismiss
from keepwire.net.scheduler import Scheduler
from keepwire.protocol.outbound import Position
from keepwire.tenants.policy import Refusal

_EVENTS_A_STEP = 500
_RETRY_SECONDS = 0.5


class Replay:
    __slots__ = ("_broker", "_channel", "_client", "_cursor", "_scheduler")

    def __init__(
        self, broker: Broker, scheduler: Scheduler, client: Client, channel: Channel, cursor: Cursor
    ) -> None:
        self._broker, self._scheduler, self._client, self._channel = broker, scheduler, client, channel
        self._cursor = channel.replaying[client.link] = cursor

    def step(self) -> None:
        client = self._client
        if self._goal() is None:
            return
        if client.link.lag:
            client.link.when_drained(self.step)
        else:
            self._broker.history(
                client.app, self._channel.name, self._cursor.after, _EVENTS_A_STEP, self._send
            )

    def _goal(self) -> Position | None:
        """Where the live events begin. None once the replay has ended, which it does here if it is there."""
        link, channel = self._client.link, self._channel
        if link.closing or channel.replaying.get(link) is not self._cursor:
            return None
        if channel.position is None or self._cursor.after >= channel.position.seq:
            del channel.replaying[link]
            return None
        return channel.position

    def _send(self, page: Page | Refusal) -> None:
        client, cursor, share = self._client, self._cursor, self._client.app.share
        if (goal := self._goal()) is None:
            return
        if isinstance(page, Refusal):
            self._scheduler.loop.call_later(_RETRY_SECONDS, share.soon, self.step)
        elif page.window.epoch != goal.epoch or not page.events or page.events[0].seq != cursor.after + 1:
            # It was promised everything. When it comes back it is told that recovery has failed.
            client.app.monitor.counters.slow_disconnects += 1
            dismiss(client.link, 4100, "history was trimmed before this client had read it")
        elif client.link.lag:
            self.step()
        elif share.fanout.jobs:  # What is sent behind jobs would not show in the link's lag yet.
            share.soon(partial(self._send, page))
        else:
            own = (client.socket_id, *cursor.senders)
            payloads = [e.payload for e in page.events if e.seq <= goal.seq and e.sender not in own]
            cursor.after = min(page.events[-1].seq, goal.seq)
            client.app.count_deliveries(len(payloads))
            client.link.send(*payloads)
            if self._goal():
                share.soon(self.step)
