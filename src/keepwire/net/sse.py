"""Server-sent events: one long answer, whose events have the name, the data and the position of a message.

With one channel an event's id is its position, `EPOCH-SEQ`, so all subscribers share its frame. With several
the id must hold every channel's position, and is added for each stream: `CHANNEL POSITION,POSITION`.
"""

import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from msgspec import json

from keepwire.net.http_link import Switch
from keepwire.net.link import Writer
from keepwire.net.outbox import Droppable, DropPolicy
from keepwire.net.records import LinkRecord
from keepwire.net.stream import Handler, Stream
from keepwire.net.stream_link import Opened, StreamLink
from keepwire.protocol import outbound

NOWHERE = "-"  # The position of a channel without history. A stream that comes back with it has lost events.
# The answer ends with its connection, so that no frame needs a chunk's head.
_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\nConnection: close\r\n"
    b"Cache-Control: no-store, no-transform\r\nX-Accel-Buffering: no\r\n"
    b"Access-Control-Allow-Origin: *\r\n\r\n"
)
POSITION = re.compile(r"[0-9a-z]{1,40}-[0-9]{1,15}")
_LINE_END = re.compile(r"\r\n?|\n")


def accept(address: str, opened: Opened, positions: dict[str, str]) -> Switch:
    """`positions` has each channel's, or ""."""

    def take_over(stream: Stream, _: bytes) -> None:
        stream.address, stream.share = address, stream.owner
        link = EventStream(stream) if len(positions) == 1 else MixedEventStream(stream, positions)
        link.receiver, greeting = opened(link)
        known = ",".join(positions.values()).encode()  # Or a cut just after the greeting might forget them.
        stream.write_committed(b"%bretry: 1000\nid: %b\n%b" % (_HEAD, known, _encode_alone(greeting)))
        link.resume()

    return Switch(take_over)


def postpone(seconds: float, last_message: bytes) -> Switch:
    """EventSource gives up for good after any status but 200."""

    def take_over(stream: Stream, _: bytes) -> None:
        Handler(stream)
        stream.write_committed(b"%bretry: %d\n%b" % (_HEAD, seconds * 1000, _encode_alone(last_message)))
        stream.finish()

    return Switch(take_over)


def _parts(message: bytes) -> tuple[str, str, str]:
    """Its channel, the position to which it moves the reader if any, and its event without an id."""
    fields = outbound.fields_of(message)
    data, position = fields.data, "" if fields.epoch is None else f"{fields.epoch}-{fields.seq}"
    if fields.event == outbound.SUBSCRIBED:
        start = {"channel": fields.channel, "recovered": fields.recovered, "trimmed": fields.trimmed}
        data = {name: value for name, value in start.items() if value is not None}
        position = position if fields.after is None else f"{fields.epoch}-{fields.after}"
        position = "" if fields.recovered else position or NOWHERE
    lines = "\ndata: ".join(_LINE_END.split(data if isinstance(data, str) else json.encode(data).decode()))
    name = _LINE_END.sub(" ", fields.event)
    if name.startswith("pusher_internal:"):
        name = name.replace("_internal", "", 1)
    return fields.channel or "", position, f"event: {name}\ndata: {lines}\n\n"


def _encode_alone(message: bytes) -> bytes:
    _, position, event = _parts(message)
    return (f"id: {position}\n{event}" if position else event).encode()


def _encode_for_mixing(message: bytes) -> bytes:
    return "\n".join(_parts(message)).encode()


class EventStream(StreamLink):
    __slots__ = ()
    encoding = staticmethod(_encode_alone)

    def ping(self) -> None:
        """No answer can come. A reader that is gone shows when the write fails, or does not leave."""
        self.stream.write_ahead(b":\n\n")
        self.heard_at = self.stream.table.scheduler.now

    def send_ahead(self, message: bytes) -> None:
        self.stream.write_ahead(_encode_alone(message))

    @staticmethod
    def _goodbye(code: int, reason: str, last_message: bytes) -> bytes:
        return _encode_alone(last_message or outbound.error(code, reason))


class MixedEventStream(EventStream):
    """It is its own `Writer`, and adds the id as each frame passes to the stream."""

    __slots__ = ("positions",)
    activity = attrgetter("handler.heard_at", "due", "direct", "handler.all_positions")
    encoding = staticmethod(_encode_for_mixing)
    direct = -1

    def __init__(self, stream: Stream, positions: dict[str, str] | None = None) -> None:
        super().__init__(stream)
        self.positions = positions or {}

    def __eq__(self, other: object) -> bool:
        """It stands for its stream, so that it is found among those that are behind."""
        return other is self or other is self.stream

    def __hash__(self) -> int:
        return hash(self.stream)

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"positions": self.positions.copy()}

    def restore(self, record: LinkRecord, held: int) -> None:
        self.positions = record.positions
        super().restore(record, held)

    @property
    def all_positions(self) -> str:
        return ",".join(self.positions.values())

    @property
    def writer(self) -> Writer:
        return self

    def write(self, frame: bytes) -> None:
        self.queue((frame,), 0)

    def write_committed(self, *pieces: bytes) -> None:
        self.stream.write_committed(self._with_id(b"".join(pieces)))

    def queue(self, frames: Sequence[bytes], sent: int | bytes) -> None:
        events = list(map(self._with_id, frames))
        if self.stream.outbox is None:
            self.stream.write(b"".join(events))
        else:
            self.stream.queue(events, 0)

    def abort(self, *, reset: bool = False) -> None:
        self.stream.abort(reset=reset)

    def _with_id(self, frame: bytes) -> bytes:
        channel, position, event = frame.split(b"\n", 2)
        if position and channel.decode() in self.positions:
            self.positions[channel.decode()] = position.decode()
        event = b"id: %b %b\n%b" % (channel, self.all_positions.encode(), event)
        return DropPolicy(getattr(frame, "key", None)).mark(event) if isinstance(frame, Droppable) else event
