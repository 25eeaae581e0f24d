"""What the layers above see of a client's connection: messages in, messages out.

A transport implements `Link`, and reports to a `Receiver`. websocket.py is one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

Encoding = Callable[[bytes], bytes]  # From a message to its frame on the wire.


class Writer(Protocol):
    """Where a fan-out puts a link's frames."""

    direct: int  # A descriptor that the send loop may write to, or negative if frames must go to `queue`.

    def write(self, frame: bytes) -> None: ...

    def abort(self, *, reset: bool = False) -> None: ...

    def write_committed(self, *pieces: bytes) -> None:
        """One frame of any size, which nothing later may pass or discard."""

    def queue(self, frames: Sequence[bytes], sent: int | bytes) -> None:
        """Keeps what is left of `frames` after a short write. `sent` is the send loop's word for it."""


class Lag(NamedTuple):
    """How far a client is behind."""

    queued_bytes: int
    fill: float  # Of its outbox, from 0 to 1.
    stalled_seconds: float


class Link(Protocol):
    heard_at: float  # When the client last sent anything.

    @property
    def id(self) -> int:
        """Unique in this worker, and the same after an upgrade."""

    @property
    def address(self) -> str: ...

    @property
    def closing(self) -> bool: ...

    @property
    def lag(self) -> Lag | None:
        """None while nothing is queued for the client."""

    @property
    def encoding(self) -> Encoding:
        """Links with the same one share each frame of a broadcast."""

    @property
    def writer(self) -> Writer: ...

    def send(self, *messages: bytes) -> None:
        """Behind every broadcast that has been sealed for this link."""

    def send_pieces(self, pieces: Sequence[bytes]) -> None:
        """Likewise, one message of over 64 KB, too large to join in one step. Its pieces may be shared."""

    def send_ahead(self, message: bytes) -> None:
        """Ahead of everything that is queued."""

    def ping(self) -> None:
        """Asks for a sign of life, which moves `heard_at`."""

    def close(self, code: int, reason: str, last_message: bytes = b"") -> None:
        """Discards what is queued. The receiver's `on_closed` follows in a later step."""

    def when_drained(self, callback: Callable[[], None]) -> None:
        """Calls back once, when nothing is queued any more or the link has closed."""

    def hold(self, size: int) -> None:
        """Says how many bytes of input the receiver keeps for later. They count as unfinished input."""

    def move_to(self, owner: str) -> None:
        """From now on that tenant pays for it."""

    def set_timer(self, deadline: float) -> None:
        """For the receiver's `on_timer`. It replaces any earlier deadline."""


class Receiver(Protocol):
    @property
    def busy(self) -> bool:
        """Whether it has input that it has not finished with."""

    def resume(self) -> None:
        """Handles input that had to wait."""

    def on_message(self, payload: bytes, is_text: bool) -> None: ...

    def on_heartbeat(self) -> bool:
        """A ping or a pong has come. Returns whether to heed it."""

    def on_error(self, cause: str, message: str) -> None:
        """The client sent something that the transport refuses. The link closes itself."""

    def on_overflow(self, cause: str) -> None:
        """Too much is queued for the client. Must close the link."""

    def on_expiry(self) -> None:
        """The transport can carry little more. Must close the link, so that the client connects again."""

    def on_loss(self, counter: str) -> None: ...

    def on_timer(self) -> None: ...

    def on_closing(self, code: int, reason: str) -> None:
        """The link is being closed with a code. Without a reason, the client asked for that."""

    def on_closed(self) -> None: ...
