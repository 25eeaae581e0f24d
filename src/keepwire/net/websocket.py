"""An open WebSocket: messages out of frames, control frames, and the closing handshake."""

from typing import TYPE_CHECKING

from keepwire.net import frames
from keepwire.net.connection import Connection
from keepwire.net.frames import CLOSE, CONTINUATION, PING, TEXT, FrameError

if TYPE_CHECKING:
    from keepwire.net.reactor import Reactor

MAX_FRAGMENTS = 2048  # Empty ones would otherwise cost us time without limit.
_SMALL_MESSAGE = 4096
_PING = frames.encode(b"", PING)


class WebSocket(Connection):
    __slots__ = ("fragment_count", "fragment_opcode", "fragments", "heard_at")
    read_size = 16 * 1024

    def __init__(self, reactor: "Reactor", connection_id: int, fd: int, address: str) -> None:
        super().__init__(reactor, connection_id, fd, address)
        self.heard_at = reactor.now
        self.fragments = b""
        self.fragment_opcode = 0
        self.fragment_count = 0

    def on_message(self, payload: bytes, is_text: bool) -> None:
        raise NotImplementedError

    def on_control(self) -> bool:
        """A ping or a pong has come. Returns whether to heed it."""
        return True

    def on_frame_error(self, error: FrameError) -> None:
        self.close(error.code, str(error))

    def ping(self) -> None:
        self.write_ahead(_PING)

    def close(self, code: int, reason: str, last_frame: bytes = b"") -> None:
        self.discard_queued()
        self.write_ahead(last_frame + frames.encode_close(code, reason))
        self.finish()

    def on_data(self, data: bytes) -> None:
        self.heard_at = self.reactor.now
        if self.inbox:
            self.inbox += data
        buffer, at = self.inbox or data, 0
        limit = self.reactor.settings.max_message_size
        try:
            while not self.closing and (frame := frames.parse(buffer, at, limit - len(self.fragments))):
                final, opcode, payload, at = frame
                if opcode < CLOSE:
                    self._on_data_frame(final, opcode, payload)
                elif opcode == CLOSE:
                    self.close(frames.parse_close(payload), "")
                elif self.on_control() and opcode == PING:
                    self.write_ahead(frames.encode(payload, frames.PONG))
        except FrameError as error:
            self.on_frame_error(error)
        if self.closing or at == len(buffer):
            self.inbox = b""
        elif at or buffer is data:
            self.inbox = bytearray(buffer[at:])
        if self.inbox or self.fragments or self in self.reactor.half_read:
            self._account_for_unfinished()

    def _account_for_unfinished(self) -> None:
        """Anyone may connect, so what they can make us hold has a budget apart from back ends' requests."""
        reactor, size = self.reactor, 0 if self.closing else len(self.inbox) + len(self.fragments)
        reactor.half_read_size += size - reactor.half_read.pop(self, 0)
        if size:
            reactor.half_read[self] = size
        if size > _SMALL_MESSAGE and reactor.half_read_size > reactor.settings.inbox_budget:
            self.on_frame_error(FrameError("too many large messages are arriving at once", 4100))

    def _on_data_frame(self, final: bool, opcode: int, payload: bytes) -> None:
        if self.fragment_count:
            if opcode != CONTINUATION:
                raise FrameError("a new message began before the last one ended")
            if self.fragment_count >= MAX_FRAGMENTS:
                raise FrameError(f"the message has more than {MAX_FRAGMENTS} fragments", 1009)
            opcode, payload = self.fragment_opcode, self.fragments + payload
        elif opcode == CONTINUATION:
            raise FrameError("a continuation frame has nothing to continue")
        if not final:
            self.fragments, self.fragment_opcode = payload, opcode
            self.fragment_count += 1
            return
        self.fragments, self.fragment_opcode, self.fragment_count = b"", 0, 0
        if opcode == TEXT:
            frames.check_utf8(payload)
        self.on_message(payload, opcode == TEXT)
