"""One WebSocket on one channel, which checks every event for loss, repeats and order."""

import asyncio
import json
import os
from base64 import b64encode
from collections import defaultdict
from time import monotonic
from typing import Any, Protocol
from urllib.parse import quote

from keepwire.net.frames import CLOSE, CONTINUATION, PING, PONG, TEXT, encode
from keepwire.tools.bench.publish_log import EVENT, PublishLog
from keepwire.tools.bench.tally import Tally
from keepwire.tools.bench.target import Target

TICK = 1e-5  # Seconds. Delays are counted in units of this, and go into the histogram in batches.
_MAX_MESSAGE = 16 << 20
_MAX_GAPS = 10_000
_MAX_IDLE_SECONDS = 120  # Seconds, as in pusher-js. A server may ask for less.
_WHOLE_TEXT = 0x80 | TEXT


class Recorder(Protocol):
    """Where a subscriber counts what it sees."""

    tally: Tally
    delays: defaultdict[float, int]  # The number of deliveries for each delay, in ticks.


class Channel(PublishLog):
    """A channel of `app`, with the subscribers that it has now."""

    def __init__(self, name: str, index: int, app: Target) -> None:
        super().__init__(name, index)
        self.app = app
        self.subscribers: set[Subscriber] = set()
        # The latest read that a subscriber parsed: its bytes, its first event's number, and the due times.
        self.last_read: tuple[bytes, int, list[float]] = b"", 0, []


def upgrade_request(app: Target) -> bytes:
    return (
        f"GET {app.prefix}/app/{quote(app.key, safe='')}"
        "?protocol=7&client=keepwire-bench&version=1.0 HTTP/1.1\r\n"
        f"Host: {app.authority}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        f"Sec-WebSocket-Key: {b64encode(os.urandom(16)).decode()}\r\n"
        "Sec-WebSocket-Version: 13\r\n\r\n"
    ).encode()


class Subscriber(asyncio.Protocol):
    """Made by `Load.subscribe`. `transport.pause_reading()` turns it into a stalled client."""

    transport: asyncio.Transport

    def __init__(
        self, recorder: Recorder, channel: Channel, after: int | None, fields: dict[str, Any]
    ) -> None:
        self.channel = channel
        self.joined: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self.acknowledgement: dict[str, Any] = {}
        self.socket_id = ""
        self.ended: str | None = None  # The cause, once the connection is gone.
        self.longest_gap = 0.0  # Seconds between two reads that brought events.
        self._recorder, self._fields = recorder, fields
        self._next = 0 if after is None else after + 1  # 0 until it is known which event comes first.
        self._ignored_to = after or 0  # Events up to here predate the join, or were counted as lost.
        self._gaps: set[int] = set()
        self._last_event_at = float("inf")
        self._upgraded = False
        self._unread = self._fragments = self._second_part = b""
        self._error: tuple[str, str] | None = None
        self._pinger: asyncio.TimerHandle | None = None

    def send(self, payload: bytes, opcode: int = TEXT) -> None:
        head, mask, size = bytearray(encode(payload, opcode)), os.urandom(4), len(payload)
        del head[len(head) - size :]
        head[1] |= 0x80
        masked = int.from_bytes(payload) ^ int.from_bytes((mask * (size // 4 + 1))[:size])
        self._write(self._second_part + head + mask + masked.to_bytes(size))

    async def send_in_two_parts(self, frame: bytes, pause: float) -> None:
        """Sends the last byte of a masked frame `pause` seconds late, or sooner if another frame follows."""
        self._write(frame[:-1])
        self._second_part = frame[-1:]
        await asyncio.sleep(pause)
        self._write(self._second_part)

    def _write(self, data: bytes) -> None:
        self._second_part = b""
        if not self.transport.is_closing():
            self.transport.write(data)

    def close(self) -> None:
        """Leaves without counting a failure."""
        self.end("left", None)

    def end(self, cause: str, sample: str | None) -> None:
        if self.ended:
            return
        self.ended = cause
        if self._pinger:
            self._pinger.cancel()
        was_subscribed = self in self.channel.subscribers
        self.channel.subscribers.discard(self)
        if sample is not None:
            self._recorder.tally.fail("dropped" if was_subscribed else "connect", cause, sample)
        self._lose([n for n in self._gaps if self.channel.must_precede(n, self._next - 1)])
        if hasattr(self, "transport"):
            self.transport.abort()
        if not self.joined.done():
            self.joined.set_result(False)

    def missing(self, last: int) -> list[int]:
        """The accepted events up to number `last` that have not come."""
        if not self._gaps and self._next > last:
            return []
        numbers = [*self._gaps, *range(self._next, last + 1)]
        return [number for number in numbers if number <= last and self.channel.is_expected(number)]

    def count_as_lost(self, last: int) -> None:
        """Counts the missing events up to number `last` as lost, and stops waiting for them."""
        if lost := self.missing(last):
            self._lose(lost)
            self._ignored_to = last
        if self._gaps:
            self._gaps = {number for number in self._gaps if number > last}
        self._next = max(self._next, last + 1)

    def _lose(self, numbers: list[int]) -> None:
        if numbers:
            sample = f"event {min(numbers)} on {self.channel.name} was accepted, but never came"
            self._recorder.tally.fail("delivery", "lost", sample, len(numbers))

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.write(upgrade_request(self.channel.app))

    def connection_lost(self, error: Exception | None) -> None:
        self.end(*self._error or ("connection lost", str(error or "the server sent no close frame")))

    def data_received(self, data: bytes) -> None:
        """The hot path. A channel's subscribers mostly read the same bytes, so only the first parses them."""
        now = monotonic()
        known, first, dues = self.channel.last_read
        if data == known and first == self._next and not self._unread:
            self._next += len(dues)
        elif not (dues := self._parse(data)):
            return
        delays = self._recorder.delays
        for due in dues:
            delays[(now - due) // TICK] += 1
        if now - self._last_event_at > self.longest_gap:
            self.longest_gap = now - self._last_event_at
        self._last_event_at = now

    def _parse(self, data: bytes) -> list[float]:
        """Returns the due times of the new events. Their JSON is not parsed: the mark locates the fields."""
        if self._unread:
            data, self._unread = self._unread + data, b""
        if not self._upgraded:
            data = self._after_handshake(data)
        dues, mark = [], self.channel.mark
        at, size, first, only_events_in_line = 0, len(data), self._next, True
        while size - at >= 2:
            start, length = at + 2, data[at + 1]
            if length >= 126:
                start += 2 if length == 126 else 8
                length = int.from_bytes(data[at + 2 : start])
            end = start + length
            if end > size:
                break
            if data[at] != _WHOLE_TEXT or (found := data.find(mark, start, end)) < 0:
                only_events_in_line = False
                self._on_frame(data[at], data[start:end])
            else:
                found += len(mark)
                try:
                    number, due_us = divmod(int(data[found : found + 22], 16), 16**14)
                except ValueError:
                    self.end("bad frame", repr(data[start:end]))
                    break
                if number == self._next:
                    self._next += 1
                    dues.append(due_us / 1e6)
                else:
                    only_events_in_line = False
                    if self._is_new(number):
                        dues.append(due_us / 1e6)
            at = end
        if at < size:
            self._unread = data[at:]
            if size - at > _MAX_MESSAGE:
                self.end("bad frame", "a frame of over 16 MB")
        elif dues and only_events_in_line and len(self.channel.subscribers) > 1:
            self.channel.last_read = data, first, dues
        return dues

    def _is_new(self, number: int) -> bool:
        """Whether an event that is out of sequence is new. A repeat or a wrong order counts as a fault."""
        channel, latest = self.channel, self._next - 1
        if not self._next or number <= self._ignored_to:
            return False
        if number > channel.sent:
            self._recorder.tally.fail(
                "delivery", "misrouted", f"event {number} on {channel.name} was never sent"
            )
            return False
        if number > latest:
            self._gaps.update(range(self._next, number))
            self._next = number + 1
            if len(self._gaps) > _MAX_GAPS:
                self.count_as_lost(number)
            return True
        if number not in self._gaps:
            if number not in channel.refused:  # A publish that timed out may still arrive, long after.
                self._recorder.tally.fail(
                    "delivery", "repeated", f"event {number} on {channel.name} came twice"
                )
            return False
        self._gaps.remove(number)
        if channel.must_precede(number, latest):
            sample = f"event {number} on {channel.name} came after event {latest}"
            self._recorder.tally.fail("delivery", "reordered", sample)
        return True

    def _after_handshake(self, data: bytes) -> bytes:
        head, whole, rest = data.partition(b"\r\n\r\n")
        status = head[9:12]
        if len(head) >= 12 and not (head.startswith(b"HTTP/") and status.isdigit()):
            self.end("not HTTP", repr(head[:100]))
        elif not whole and len(head) < 65536:
            self._unread = data
        elif status == b"101":
            self._upgraded = True
            return rest
        else:
            self.end(f"HTTP {status.decode()}", (rest or head.partition(b"\r\n")[0]).decode(errors="replace"))
        return b""

    def _on_frame(self, first_byte: int, payload: bytes) -> None:
        opcode = first_byte & 0x0F
        if opcode == PING:
            self.send(payload, PONG)
        elif opcode == CLOSE:
            reason = payload[2:].decode(errors="replace")
            self.end(*self._error or (f"code {int.from_bytes(payload[:2]) or 1005}", reason))
        elif first_byte == _WHOLE_TEXT:
            try:
                self._on_message(json.loads(payload), payload.decode())
            except (ValueError, KeyError, TypeError, AttributeError):
                self.end("bad frame", repr(payload))
        elif opcode in (TEXT, CONTINUATION):
            self._fragments += payload
            if len(self._fragments) > _MAX_MESSAGE:
                self.end("bad frame", "a message of over 16 MB")
            elif first_byte & 0x80:
                message, self._fragments = self._fragments, b""
                self.data_received(encode(message))

    def _ping_when_idle(self, limit: float, ping: bool = False) -> None:
        """Pings after `limit` seconds without an event. Some servers close a client that does not."""
        wait = self._last_event_at + limit - monotonic()
        if not 0 < wait <= limit:
            wait = limit
            if ping and self.transport.is_reading():
                self.send(b'{"event":"pusher:ping","data":{}}')
        self._pinger = asyncio.get_running_loop().call_later(wait, self._ping_when_idle, limit, True)

    def _on_message(self, message: dict[str, Any], text: str) -> None:
        event, data = message["event"], message.get("data")
        if event == "pusher:connection_established":
            greeting: Any = json.loads(data) if isinstance(data, str) else data
            self.socket_id = greeting["socket_id"]
            if not self._pinger and not self.ended:
                quiet = float(greeting.get("activity_timeout") or _MAX_IDLE_SECONDS)
                self._ping_when_idle(max(0.1, min(_MAX_IDLE_SECONDS, quiet)))
            request = {"event": "pusher:subscribe", "data": {"channel": self.channel.name, **self._fields}}
            self.send(json.dumps(request).encode())
        elif event == "pusher_internal:subscription_succeeded" and not self.joined.done():
            self.acknowledgement = message
            if not self._next:
                self._ignored_to, self._next = self.channel.sent, self.channel.sent + 1
            self.channel.subscribers.add(self)
            self._recorder.tally.connected += 1
            self.joined.set_result(True)
        elif event == "pusher:ping":
            self.send(b'{"event":"pusher:pong","data":{}}')
        elif event == "pusher:error":
            detail = json.loads(data) if isinstance(data, str) else data or {}
            self._error = f"code {detail.get('code')}", str(detail.get("message"))
            if not self.joined.done():
                self.end(*self._error)
        elif event == "pusher:subscription_error":
            self.end("subscription refused", text)
        elif event == EVENT:
            self._recorder.tally.fail(
                "delivery", "misrouted", f"a subscriber of {self.channel.name} got {text}"
            )
