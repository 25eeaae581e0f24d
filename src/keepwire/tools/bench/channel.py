"""The publisher's record of a channel, against which its subscribers check what they get.

Events are numbered from 1 as they are sent. Only one that the server accepted is owed to anybody. Publishes
that were in flight together may arrive in either order; any other overtaking is a fault.
"""

from typing import TYPE_CHECKING

from keepwire.tools.bench.target import Target

if TYPE_CHECKING:
    from keepwire.tools.bench.subscriber import Subscriber

EVENT = "bench"
_REMEMBERED = 100_000


class Channel:
    def __init__(self, name: str, index: int, app: Target) -> None:
        self.name, self.app = name, app
        self.mark = b"kw%x:" % index
        self.subscribers: set[Subscriber] = set()
        self.last_read: tuple[bytes, int, list[float]] = b"", 0, []  # Bytes, first number, due times.
        self.sent = 0
        self.unanswered: set[int] = set()
        self.refused: dict[int, int] = {}
        self._raced: dict[int, int] = {}  # The last event that was sent before this one's answer came.

    def next_event(self, due: float, size: int) -> tuple[int, bytes]:
        """Its number and request body. `data` is the mark, then the number and the due time in hex."""
        self.sent += 1
        self.unanswered.add(self.sent)
        data = (b"%b%08x%014x" % (self.mark, self.sent, int(due * 1e6))).ljust(size, b".")
        body = b'{"name":"%b","channels":["%b"],"data":"%b"}' % (EVENT.encode(), self.name.encode(), data)
        return self.sent, body

    def answered(self, number: int, accepted: bool) -> None:
        self.unanswered.discard(number)
        if not accepted or number != self.sent:
            table = self._raced if accepted else self.refused
            table[number] = self.sent
            if len(table) > 2 * _REMEMBERED:
                for old in list(table)[:_REMEMBERED]:
                    del table[old]

    def is_owed(self, number: int) -> bool:
        return number not in self.refused and number not in self.unanswered

    def must_precede(self, number: int, later: int) -> bool:
        return self.is_owed(number) and later > self._raced.get(number, number)
