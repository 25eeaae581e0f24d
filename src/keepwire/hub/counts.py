"""When to send `subscription_count`: at once on a small channel, every five seconds on a large one."""

from collections.abc import Callable
from time import monotonic

PROMPT_UP_TO = 100
INTERVAL = 5.0


class CountThrottle:
    def __init__(self, send: Callable[[str, str], None]) -> None:
        self._send = send
        # By app and channel: until when it is quiet, and whether a change is waiting.
        self.quiet: dict[tuple[str, str], tuple[float, bool]] = {}

    def changed(self, app: str, channel: str, count: int) -> None:
        key = app, channel
        if count <= PROMPT_UP_TO:
            self.quiet.pop(key, None)
        elif key in self.quiet:
            self.quiet[key] = self.quiet[key][0], True
            return
        else:
            self.quiet[key] = monotonic() + INTERVAL, False
        self._send(app, channel)

    def tick(self, now: float) -> None:
        for key, (until, waiting) in tuple(self.quiet.items()):
            if now >= until and waiting:
                self.quiet[key] = now + INTERVAL, False
                self._send(*key)
            elif now >= until:
                del self.quiet[key]
