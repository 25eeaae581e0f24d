"""What one request loses although it succeeds."""

from collections import Counter
from collections.abc import Callable

_LONGEST_EXAMPLE = 300


class LeftOut:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, str] = {}  # The first of each cause.
        self.on_place: Callable[[int, str], None] | None = None  # For a format that answers item by item.

    def add(self, cause: str, example: str | bytes, count: int = 1, place: int | None = None) -> None:
        self.counts[cause] += count
        if cause not in self.examples:
            start = example[:_LONGEST_EXAMPLE]
            text = start if isinstance(start, str) else start.decode(errors="replace")
            self.examples[cause] = text + ("…" if len(example) > _LONGEST_EXAMPLE else "")
        if self.on_place and place is not None:
            self.on_place(place, cause)

    def add_line(self, number: int, line: bytes) -> None:
        self.add("bad_line", b"line %d: %b" % (number, line[:_LONGEST_EXAMPLE].strip()), place=number)

    def summary(self) -> str:
        return ", ".join(f"{cause}={count}" for cause, count in self.counts.items())

    def explanation(self) -> str:
        return "; ".join(f"{cause}={n}, such as {self.examples[cause]}" for cause, n in self.counts.items())
