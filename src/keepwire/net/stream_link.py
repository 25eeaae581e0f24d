"""What the links have in common: each is the handler of one stream, and reports to a receiver."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, ClassVar

from keepwire.net.link import Encoding, Lag, Link, Receiver, Writer
from keepwire.net.records import LinkRecord
from keepwire.net.stream import Handler, Stream

Opened = Callable[[Link], tuple[Receiver, bytes]]  # Gives a new link's receiver, and its first message.


class StreamLink(Handler):
    """A transport adds its `encoding`, `ping`, `_goodbye`, and whatever it reads."""

    __slots__ = ("heard_at", "held", "receiver")
    activity: ClassVar["attrgetter[Any]"] = attrgetter("handler.heard_at", "due", "direct")
    encoding: Encoding
    receiver: Receiver

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.heard_at = stream.table.scheduler.now
        self.held = 0  # By the receiver.

    def snapshot(self) -> dict[str, Any]:
        return {"inbox": b"", "heard_at": self.heard_at}

    def restore(self, record: LinkRecord, held: int) -> None:
        self.heard_at, self.held = record.heard_at, held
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
    def writer(self) -> Writer:
        return self.stream

    def send(self, *messages: bytes) -> None:
        self.stream.owner.fanout.send(self.writer, [*map(self.encoding, messages)])

    def send_pieces(self, pieces: Sequence[bytes]) -> None:
        self.send(b"".join(pieces))

    def send_ahead(self, message: bytes) -> None:
        self.stream.write_ahead(self.encoding(message))

    def ping(self) -> None:
        raise NotImplementedError

    def close(self, code: int, reason: str, last_message: bytes = b"") -> None:
        if not self.stream.closing:
            self.receiver.on_closing(code, reason)
        self.held = 0
        self._count_input()
        self.stream.discard_queued()
        self.stream.write_ahead(self._goodbye(code, reason, last_message))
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
        return self.receiver.busy

    def resume(self) -> None:
        if not self.stream.closing:
            self.receiver.resume()

    def on_timer(self) -> None:
        self.receiver.on_timer()

    def on_overflow(self, cause: str) -> None:
        self.receiver.on_overflow(cause)

    def on_inbox_full(self) -> None:
        self._fail(4100, "inbox_budget", "too many large messages are arriving at once")

    def on_expiry(self) -> None:
        self.receiver.on_expiry()

    def on_loss(self, counter: str) -> None:
        self.receiver.on_loss(counter)

    def on_closed(self) -> None:
        self.receiver.on_closed()
        del self.receiver  # It refers to us, and a cycle would outlive the connection.

    @staticmethod
    def _goodbye(code: int, reason: str, last_message: bytes) -> bytes:
        raise NotImplementedError

    @property
    def _unfinished_size(self) -> int:
        return self.held

    def _count_input(self) -> None:
        self.stream.hold(self.stream.table.unfinished_messages, self._unfinished_size)

    def _fail(self, code: int, cause: str, message: str) -> None:
        self.receiver.on_error(cause, message)
        self.close(code, message)
