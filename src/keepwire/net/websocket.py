"""The WebSocket link (RFC 6455): the handshake, messages out of frames, control frames and closing."""

import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from keepwire.net import frames
from keepwire.net.frames import CLOSE, CONTINUATION, PING, TEXT, FrameError
from keepwire.net.http import Head, HttpError
from keepwire.net.http_link import Switch
from keepwire.net.link import Lag, Link, Receiver
from keepwire.net.records import WebSocketRecord
from keepwire.net.stream import Handler, Stream

MAX_FRAGMENTS = 2048  # Empty ones would otherwise cost us time without limit.
_PING = frames.encode(b"", PING)
_KEY = re.compile(rb"[A-Za-z0-9+/]{22}==")


class Handshake:
    """A request to open a WebSocket. Raises HttpError if it is not a valid one."""

    __slots__ = ("_response",)

    def __init__(self, head: Head, subprotocol: bytes | None = None) -> None:
        key = head.headers.get(b"sec-websocket-key", b"")
        if head.headers.get(b"sec-websocket-version") != b"13":
            raise HttpError(
                426, "bad_handshake", "expected WebSocket 13", None, {"Sec-WebSocket-Version": 13}
            )
        if head.method != "GET" or not _KEY.fullmatch(key):
            raise HttpError(400, "bad_handshake", "expected a GET with a Sec-WebSocket-Key of 16 bytes")
        self._response = b"%bSec-WebSocket-Accept: %b\r\n%b\r\n" % (
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n",
            frames.accept_key(key),
            b"Sec-WebSocket-Protocol: %b\r\n" % subprotocol if subprotocol else b"",
        )

    def accept(self, address: str, opened: Callable[[Link], tuple[Receiver, bytes]]) -> Switch:
        """`opened` gives the link's receiver, and a first message to go in one write with the answer."""

        def take_over(stream: Stream, early: bytes) -> None:
            stream.address, stream.share, link = address, stream.owner, WebSocket(stream)
            link.receiver, greeting = opened(link)
            stream.write_committed(self._response + frames.encode(greeting))
            if early:
                link.on_data(early)

        return Switch(take_over)

    def reject(self, code: int, reason: str, last_message: bytes) -> Switch:
        """Opens and closes at once: that is the only way to give a client a close code."""

        def take_over(stream: Stream, _: bytes) -> None:
            Handler(stream)
            stream.write_committed(self._response + _goodbye(code, reason, last_message))
            stream.finish()

        return Switch(take_over)


class _Fragments(NamedTuple):
    """The start of a message."""

    payload: bytes = b""
    opcode: int = 0
    frames: int = 0


_NO_FRAGMENTS = _Fragments()


class WebSocket(Handler):
    __slots__ = ("fragments", "heard_at", "held", "inbox", "receiver")
    read_size = 16 * 1024
    activity = attrgetter("handler.heard_at", "due", "direct")
    encoding = staticmethod(frames.encode)
    receiver: Receiver

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.inbox: bytes | bytearray = b""
        self.heard_at = stream.table.scheduler.now
        self.fragments = _NO_FRAGMENTS
        self.held = 0  # By the receiver.

    def snapshot(self) -> dict[str, Any]:
        return {
            "inbox": bytes(self.inbox),
            "fragments": self.fragments.payload,
            "fragment_opcode": self.fragments.opcode,
            "fragment_count": self.fragments.frames,
            "heard_at": self.heard_at,
        }

    def restore(self, record: WebSocketRecord, held: int) -> None:
        if record.fragment_count:
            self.fragments = _Fragments(record.fragments, record.fragment_opcode, record.fragment_count)
        self.heard_at = record.heard_at
        self.inbox = bytearray(record.inbox) if record.inbox else b""
        self.held = held
        self.stream.table.unfinished_messages.set(self.stream, self._unfinished_size)

    # As a `Link`.

    @property
    def id(self) -> int:
        return self.stream.id

    @property
    def address(self) -> str:
        return self.stream.address

    @property
    def closing(self) -> bool:
        return self.stream.closing

    @property
    def lag(self) -> Lag | None:
        outbox, table = self.stream.outbox, self.stream.table
        if outbox is None:
            return None
        return Lag(len(outbox), table.backlog.fill(outbox), table.scheduler.now - outbox.progress_at)

    @property
    def writer(self) -> Stream:
        return self.stream

    def send(self, *messages: bytes) -> None:
        self.stream.owner.fanout.send(self.stream, list(map(frames.encode, messages)))

    def send_pieces(self, pieces: Sequence[bytes]) -> None:
        self.stream.owner.fanout.send_pieces(
            self.stream, (frames.text_header(sum(map(len, pieces))), *pieces)
        )

    def send_ahead(self, message: bytes) -> None:
        self.stream.write_ahead(frames.encode(message))

    def ping(self) -> None:
        self.stream.write_ahead(_PING)

    def close(self, code: int, reason: str, last_message: bytes = b"") -> None:
        self.inbox, self.fragments, self.held = b"", _NO_FRAGMENTS, 0
        self._count_input()
        self.stream.discard_queued()
        self.stream.write_ahead(_goodbye(code, reason, last_message))
        self.stream.finish()

    def when_drained(self, callback: Callable[[], None]) -> None:
        self.stream.when_drained(callback)

    def hold(self, size: int) -> None:
        if not self.stream.closing:
            self.held = size
            self._count_input()

    def move_to(self, owner: str) -> None:
        self.stream.share = self.stream.table.scheduler.share_of(owner)
        self.stream.set_owner(self.stream.share, regardless=True)

    def set_timer(self, deadline: float) -> None:
        self.stream.set_timer(deadline)

    # As the stream's handler.

    @property
    def busy(self) -> bool:
        return bool(self.inbox) or self.receiver.busy

    def resume(self) -> None:
        if not self.stream.closing:
            self.receiver.resume()
        if not self.stream.closing and not self.stream.reading:
            self._take_frames(self.inbox)

    def on_timer(self) -> None:
        self.receiver.on_timer()

    def on_overflow(self, cause: str) -> None:
        self.receiver.on_overflow(cause)

    def on_inbox_full(self) -> None:
        self._fail(FrameError("too many large messages are arriving at once", 4100, "inbox_budget"))

    def on_expiry(self) -> None:
        self.receiver.on_expiry()

    def on_loss(self, counter: str) -> None:
        self.receiver.on_loss(counter)

    def on_closed(self) -> None:
        self.receiver.on_closed()
        del self.receiver  # It refers to us, and a cycle would outlive the connection.

    def on_data(self, data: bytes) -> None:
        self.heard_at = self.stream.table.scheduler.now
        if self.inbox:
            self.inbox += data
        self._take_frames(self.inbox or data)

    def _take_frames(self, buffer: bytes | bytearray) -> None:
        stream, table = self.stream, self.stream.table
        at, limit, interrupted = 0, table.settings.max_message_size, False
        try:
            while not stream.closing and (
                frame := frames.parse(buffer, at, limit - len(self.fragments.payload))
            ):
                final, opcode, payload, at = frame
                if opcode < CLOSE:
                    self._on_data_frame(final, opcode, payload)
                elif opcode == CLOSE:
                    self.close(frames.parse_close(payload), "")
                elif self.receiver.on_heartbeat() and opcode == PING:
                    stream.write_ahead(frames.encode(payload, frames.PONG))
                if at == len(buffer) or (interrupted := table.scheduler.step_is_over):
                    break
        except FrameError as error:
            self._fail(error)
        if stream.closing:
            return
        if at or buffer is not self.inbox:
            self.inbox = bytearray(buffer[at:]) if at < len(buffer) else b""
        if interrupted:
            stream.interrupt()
        elif not stream.reading:
            stream.set_reading(True)
        if self.inbox or self.fragments.frames or stream in table.unfinished_messages.sizes:
            self._count_input()

    @property
    def _unfinished_size(self) -> int:
        return len(self.inbox) + len(self.fragments.payload) + self.held

    def _count_input(self) -> None:
        self.stream.hold(self.stream.table.unfinished_messages, self._unfinished_size)

    def _fail(self, error: FrameError) -> None:
        self.receiver.on_error(error.cause, str(error))
        self.close(error.code, str(error))

    def _on_data_frame(self, final: bool, opcode: int, payload: bytes) -> None:
        earlier = self.fragments
        if earlier.frames:
            if opcode != CONTINUATION:
                raise FrameError("a new message began before the last one ended")
            if earlier.frames >= MAX_FRAGMENTS:
                raise FrameError(
                    f"the message has more than {MAX_FRAGMENTS} fragments", 1009, "message_too_large"
                )
            opcode, payload = earlier.opcode, earlier.payload + payload
        elif opcode == CONTINUATION:
            raise FrameError("a continuation frame has nothing to continue")
        if not final:
            self.fragments = _Fragments(payload, opcode, earlier.frames + 1)
            return
        self.fragments = _NO_FRAGMENTS
        if opcode == TEXT:
            frames.check_utf8(payload)
        self.receiver.on_message(payload, opcode == TEXT)


def _goodbye(code: int, reason: str, last_message: bytes) -> bytes:
    return (last_message and frames.encode(last_message)) + frames.encode_close(code, reason)
