"""The WebSocket link (RFC 6455): the handshake, messages out of frames, control frames and closing."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from keepwire.net import deflate, frames
from keepwire.net.frames import CLOSE, CONTINUATION, PING, TEXT, FrameError
from keepwire.net.http import Head, HttpError
from keepwire.net.http_link import Switch
from keepwire.net.link import Encoding
from keepwire.net.records import LinkRecord
from keepwire.net.stream import Handler, Stream
from keepwire.net.stream_link import Opened, StreamLink
from keepwire.speedups import parse_text_frame, text_frame

MAX_FRAGMENTS = 2048  # Empty ones would otherwise cost us time without limit.
_PING = frames.encode(b"", PING)
_KEY = re.compile(rb"[A-Za-z0-9+/]{22}==")


class Handshake:
    """A request to open a WebSocket. Raises HttpError if it is not a valid one."""

    __slots__ = ("_offers", "_response")

    def __init__(self, head: Head, subprotocol: bytes | None = None) -> None:
        key = head.headers.get(b"sec-websocket-key", b"")
        if head.headers.get(b"sec-websocket-version") != b"13":
            raise HttpError(
                426, "bad_handshake", "expected WebSocket 13", None, {"Sec-WebSocket-Version": 13}
            )
        if head.method != "GET" or not _KEY.fullmatch(key):
            raise HttpError(400, "bad_handshake", "expected a GET with a Sec-WebSocket-Key of 16 bytes")
        self._offers = head.headers.get(b"sec-websocket-extensions")
        self._response = b"%bSec-WebSocket-Accept: %b\r\n%b" % (
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n",
            frames.accept_key(key),
            b"Sec-WebSocket-Protocol: %b\r\n" % subprotocol if subprotocol else b"",
        )

    def accept(self, address: str, opened: Opened, *, may_compress: bool = False) -> Switch:
        """The first message goes in one write with the answer."""
        agreed = deflate.agree(self._offers) if may_compress and self._offers else b""

        def take_over(stream: Stream, early: bytes) -> None:
            stream.address, stream.share = address, stream.owner
            link = CompressedWebSocket(stream) if agreed else WebSocket(stream)
            link.receiver, greeting = opened(link)
            stream.write_committed(b"%b%b\r\n%b" % (self._response, agreed, text_frame(greeting)))
            if early:
                link.on_data(early)

        return Switch(take_over)

    def reject(self, code: int, reason: str, last_message: bytes) -> Switch:
        """Opens and closes at once: that is the only way to give a client a close code."""

        def take_over(stream: Stream, _: bytes) -> None:
            Handler(stream)
            stream.write_committed(
                b"%b\r\n%b" % (self._response, WebSocket._goodbye(code, reason, last_message))
            )
            stream.finish()

        return Switch(take_over)


class _Fragments(NamedTuple):
    """The start of a message."""

    payload: bytes = b""
    opcode: int = 0
    frames: int = 0


_NO_FRAGMENTS = _Fragments()


class WebSocket(StreamLink):
    __slots__ = ("fragments", "inbox")
    read_size = 16 * 1024
    encoding: Encoding = staticmethod(text_frame)
    extension_bits: ClassVar[int] = 0

    def __init__(self, stream: Stream) -> None:
        self.stream, stream.handler = stream, self  # Two calls up would be felt in each connect.
        self.heard_at, self.held = stream.table.scheduler.now, 0
        self.inbox: bytes | bytearray = b""
        self.fragments = _NO_FRAGMENTS

    def snapshot(self) -> dict[str, Any]:
        return {
            "inbox": bytes(self.inbox),
            "fragments": self.fragments.payload,
            "fragment_opcode": self.fragments.opcode,
            "fragment_count": self.fragments.frames,
            "heard_at": self.heard_at,
        }

    def restore(self, record: LinkRecord, held: int) -> None:
        if record.fragment_count:
            self.fragments = _Fragments(record.fragments, record.fragment_opcode, record.fragment_count)
        self.inbox = bytearray(record.inbox) if record.inbox else b""
        super().restore(record, held)

    def send_pieces(self, pieces: Sequence[bytes]) -> None:
        self.stream.owner.fanout.send_pieces(
            self.stream, (frames.text_header(sum(map(len, pieces))), *pieces)
        )

    def ping(self) -> None:
        self.stream.write_ahead(_PING)

    def close(self, code: int, reason: str, last_message: bytes = b"") -> None:
        self.inbox, self.fragments = b"", _NO_FRAGMENTS
        super().close(code, reason, last_message)

    @property
    def busy(self) -> bool:
        return bool(self.inbox) or self.receiver.busy

    def resume(self) -> None:
        super().resume()
        if not self.stream.closing and not self.stream.reading:
            self._take_frames(self.inbox)

    def on_data(self, data: bytes) -> None:
        table = self.stream.table
        self.heard_at = table.scheduler.now
        if self.inbox:
            self.inbox += data
        elif (
            (payload := parse_text_frame(data))
            and payload.isascii()
            and self.fragments is _NO_FRAGMENTS
            and len(payload) <= table.settings.max_message_size
        ):
            self.receiver.on_message(payload, True)
            return
        self._take_frames(self.inbox or data)

    def _take_frames(self, buffer: bytes | bytearray) -> None:
        stream, table = self.stream, self.stream.table
        at, limit, interrupted = 0, table.settings.max_message_size, False
        try:
            while not stream.closing and (
                frame := frames.parse(buffer, at, limit - len(self.fragments.payload), self.extension_bits)
            ):
                final, opcode, payload, at = frame
                if not opcode & CLOSE:
                    self._on_data_frame(final, opcode, payload)
                elif opcode == CLOSE:
                    self.close(frames.parse_close(payload), "")
                elif self.receiver.on_heartbeat() and opcode == PING:
                    stream.write_ahead(frames.encode(payload, frames.PONG))
                if at == len(buffer) or (interrupted := table.scheduler.step_is_over):
                    break
        except FrameError as error:
            self._fail(error.code, error.cause, str(error))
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

    @staticmethod
    def _goodbye(code: int, reason: str, last_message: bytes) -> bytes:
        return (last_message and text_frame(last_message)) + frames.encode_close(code, reason)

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
        if opcode & deflate.COMPRESSED:
            opcode ^= deflate.COMPRESSED
            payload = deflate.inflate(payload, self.stream.table.settings.max_message_size)
        if opcode == TEXT:
            frames.check_utf8(payload)
        self.receiver.on_message(payload, opcode == TEXT)


class CompressedWebSocket(WebSocket):
    __slots__ = ()
    encoding = staticmethod(deflate.encode)
    extension_bits = deflate.COMPRESSED
