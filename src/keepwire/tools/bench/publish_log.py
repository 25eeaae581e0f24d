"""What was published on one channel. Its subscribers check the events that they receive against this.

Events are numbered from 1 as they are sent, and a subscriber expects only those that the server accepted.
Two publishes that were in flight at the same time may arrive in either order. Any other change of order
is a fault.
"""

EVENT = "bench"
_REMEMBERED = 100_000


class PublishLog:
    def __init__(self, name: str, index: int) -> None:
        self.name = name
        self.mark = b"kw%x:" % index  # Starts each event's data, so that it is found without parsing JSON.
        self.sent = 0
        self.unanswered: set[int] = set()
        self.refused: dict[int, int] = {}
        # For an event that overlapped with later ones: the last that was sent before its answer came.
        self._raced: dict[int, int] = {}

    def next_event(self, due: float, size: int) -> tuple[int, bytes]:
        """The next event's number and request body. Its data is the mark, the number and the due time."""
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

    def is_expected(self, number: int) -> bool:
        return number not in self.refused and number not in self.unanswered

    def must_precede(self, number: int, later: int) -> bool:
        return self.is_expected(number) and later > self._raced.get(number, number)
