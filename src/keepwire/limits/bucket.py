"""A token bucket whose whole state is one float, so that each connection can afford several."""

from msgspec import Struct


class Bucket(Struct, frozen=True, gc=False):
    """The shape of a bucket. Its state is the time at which it will be full again; 0.0 is a full one."""

    per_second: float
    burst: int

    def take(self, full_at: float, now: float, saved: float = 0.0) -> float | None:
        """The state after taking one token, or None if there is none. It may overflow by `saved` seconds."""
        after = (full_at if full_at > now - saved else now - saved) + 1 / self.per_second
        # The slack absorbs rounding, which could otherwise refuse the last token of a burst.
        return after if (after - now) * self.per_second <= self.burst + 1e-3 else None
