"""When to send `subscription_count`: at once on a small channel, every five seconds on a large one."""

from collections.abc import Iterator
from time import monotonic

PROMPT_UP_TO = 100
INTERVAL = 5.0


class CountThrottle:
    def __init__(self) -> None:
        # By app and channel: until when it is quiet, and whether a change is waiting.
        self.quiet: dict[tuple[str, str], tuple[float, bool]] = {}

    def changed(self, app_id: str, channel: str, count: int) -> bool:
        """Returns whether to send the count now. If not, `due` gives the channel later."""
        key = app_id, channel
        if count <= PROMPT_UP_TO:
            self.quiet.pop(key, None)
        elif key in self.quiet:
            self.quiet[key] = self.quiet[key][0], True
            return False
        else:
            self.quiet[key] = monotonic() + INTERVAL, False
        return True

    def due(self, now: float) -> Iterator[tuple[str, str]]:
        for key, (until, waiting) in tuple(self.quiet.items()):
            if now >= until and waiting:
                self.quiet[key] = now + INTERVAL, False
                yield key
            elif now >= until:
                del self.quiet[key]
