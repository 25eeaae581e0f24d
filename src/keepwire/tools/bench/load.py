"""The engine: subscribers and a schedule of publishes against one app, on one event loop.

async with Load(target) as load:
    await load.grow(channels=100, fanout=10)
    await load.run(seconds=30, interval=1)
    tally = load.take()
"""

import asyncio
import itertools
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Self

from keepwire.system.sockets import raise_descriptor_limit
from keepwire.tools.bench.api import Answer, Api
from keepwire.tools.bench.subscriber import TICK, Channel, Subscriber
from keepwire.tools.bench.tally import Tally
from keepwire.tools.bench.target import Target, cause_of

_FLUSH_SECONDS = 0.05
_MAX_CONNECTING = 1000


class Load:
    """`size` is the bytes of data in an event. Publishes go to `publish_to`, if that is another node."""

    def __init__(
        self, target: Target, *, size: int = 100, timeout: float = 10, publish_to: Target | None = None
    ) -> None:
        self.target, self.size, self.timeout = target, size, timeout
        self.api = Api(publish_to or target, timeout)
        self.channels: list[Channel] = []
        self.tally = Tally()
        self.delays: defaultdict[float, int] = defaultdict(int)
        self._name = f"bench-{secrets.token_hex(4)}"
        self._connects = itertools.count()
        self._flushed_at = time.monotonic(), time.process_time()

    async def __aenter__(self) -> Self:
        raise_descriptor_limit()
        self._flusher = asyncio.create_task(self._flush_periodically())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._flusher.cancel()
        self.api.close()
        for subscriber in list(self.subscribers()):
            subscriber.close()

    @property
    def active(self) -> int:
        return sum(len(channel.subscribers) for channel in self.channels)

    def subscribers(self) -> Iterator[Subscriber]:
        return itertools.chain.from_iterable(channel.subscribers for channel in self.channels)

    def take(self) -> Tally:
        """What was counted since the last call."""
        self._flush()
        tally, self.tally = self.tally, Tally()
        return tally

    def add_channel(self, name: str | None = None, app: Target | None = None) -> Channel:
        """`app` may name another app on the same server."""
        index = len(self.channels)
        self.channels.append(Channel(name or f"{self._name}-{index}", index, app or self.target))
        return self.channels[-1]

    async def subscribe(self, channel: Channel, after: int | None = None, **fields: Any) -> Subscriber:
        """A new connection. If it fails, that is counted and its `ended` gives the cause.

        It expects the events sent from now on, or all those after number `after`. `fields` go into the
        subscribe request.
        """
        subscriber = Subscriber(self, channel, after, fields)
        try:
            async with asyncio.timeout(self.timeout):
                await self.target.connect(subscriber, next(self._connects))
                await subscriber.joined
        except OSError as error:
            subscriber.end(cause_of(error), str(error) or f"not subscribed within {self.timeout:g} s")
        except asyncio.CancelledError:
            subscriber.close()
            raise
        return subscriber

    async def grow(self, channels: int, fanout: int = 1, rate: float = 2000) -> None:
        """Tops the load up to that many channels with `fanout` subscribers each, `rate` a second."""
        while len(self.channels) < channels:
            self.add_channel()
        vacancies = [channel for channel in self.channels for _ in range(fanout - len(channel.subscribers))]
        start, room = time.monotonic(), asyncio.Semaphore(_MAX_CONNECTING)
        async with asyncio.TaskGroup() as group:
            for index, channel in enumerate(vacancies):
                await sleep_until(start + index / rate)
                await room.acquire()
                group.create_task(self.subscribe(channel)).add_done_callback(lambda _: room.release())

    def publish(self, channel: Channel, due: float | None = None) -> None:
        """Sends one event, without waiting. Its latency counts from `due`, on the monotonic clock."""
        number, body = channel.next_event(due or time.monotonic(), self.size)
        receivers = len(channel.subscribers)

        def done(answer: Answer) -> None:
            accepted = 200 <= answer.status < 300
            channel.answered(number, accepted)
            if accepted:
                self.tally.published += 1
                self.tally.expected += receivers
            else:
                self.tally.fail("publish", answer.cause, answer.text)

        self.api.send("POST", "events", body, done, channel.app)

    async def schedule(
        self, seconds: float, interval: float, channels: Sequence[Channel] | None = None
    ) -> None:
        """Publishes on each channel every `interval`, from a random offset, whatever the server does.

        What is still unsent `timeout` after the end counts as failed.
        """
        chosen = self.channels if channels is None else channels
        offsets = sorted(((random.random() * interval, c) for c in chosen), key=lambda pair: pair[0])
        start, sent = time.monotonic(), 0
        for cycle in itertools.takewhile(lambda cycle: cycle * interval < seconds, itertools.count()):
            for offset, channel in offsets:
                due = start + cycle * interval + offset
                if due >= start + seconds:
                    break
                if due > time.monotonic():
                    await sleep_until(due)
                elif sent % 64 == 63:
                    await asyncio.sleep(0)  # Even when behind schedule, let the loop read.
                    if time.monotonic() > start + seconds + self.timeout:
                        unsent = max(1, round(seconds / interval * len(offsets)) - sent)
                        self.tally.fail("publish", "not sent", "the tester fell too far behind", unsent)
                        return
                self.publish(channel, due)
                sent += 1
            if not offsets:
                break
        await sleep_until(start + seconds)

    async def settle(self) -> None:
        """Waits for everything sent so far, and counts what has not come within `timeout` as lost."""
        marks = [(channel, channel.sent) for channel in self.channels]
        for channel, last in marks:
            while channel.unanswered and min(channel.unanswered) <= last:
                await asyncio.sleep(0.005)
        deadline = time.monotonic() + self.timeout
        for channel, last in marks:
            for subscriber in list(channel.subscribers):
                while not subscriber.ended and subscriber.missing(last) and time.monotonic() < deadline:
                    await asyncio.sleep(0.005)
                if not subscriber.ended:
                    subscriber.count_as_lost(last)

    async def run(self, seconds: float, interval: float) -> None:
        await self.schedule(seconds, interval)
        await self.settle()

    async def _flush_periodically(self) -> None:
        while True:
            due = time.monotonic() + _FLUSH_SECONDS
            await asyncio.sleep(_FLUSH_SECONDS)
            if (late := time.monotonic() - due) > 0.02:
                self.tally.late_seconds += late
            if self.api.is_saturated:
                self.tally.queued_seconds += _FLUSH_SECONDS
            self._flush()

    def _flush(self) -> None:
        tally, (wall, cpu) = self.tally, self._flushed_at
        for ticks, times in self.delays.items():
            tally.latency.record(round(ticks * TICK * 1e6), times)
            tally.received += times
        self.delays.clear()
        self._flushed_at = time.monotonic(), time.process_time()
        tally.seconds += self._flushed_at[0] - wall
        tally.cpu_seconds += self._flushed_at[1] - cpu


async def sleep_until(moment: float) -> None:
    while (left := moment - time.monotonic()) > 0:
        await asyncio.sleep(max(left, 0.001))  # uvloop busy-waits on a shorter sleep.
