"""What one socket may still do: its token buckets, its recent violations and its time to authenticate."""

from msgspec import Struct

from keepwire.hub.channel import Channel
from keepwire.hub.state import Client
from keepwire.limits.bucket import Bucket

_PINGS = Bucket(10, 40)
_RESUMES_A_SECOND = 20
_SUBSCRIBES_A_SECOND, _SUBSCRIBERS_A_TOKEN, _MAX_DEBT = 100, 25, 500
_MAX_VIOLATIONS, _VIOLATION_SECONDS = 5, 10.0


class Allowance(Struct, gc=False):
    """Each `may_` method takes a token, or else tells the client that it is over its limit."""

    auth_by: float = 0.0  # When it must have shown a signature, if it must.
    frames_full_at: float = 0.0
    subscribes_full_at: float = 0.0
    pings_full_at: float = 0.0
    resumes_full_at: float = 0.0
    violations: tuple[float, ...] = ()

    def may_send(self, client: Client, now: float, saved: float = 0.0) -> bool:
        if full_at := client.app.policy.frames.take(self.frames_full_at, now, saved):
            self.frames_full_at = full_at
            return True
        rate = client.app.policy.settings.frame_rate
        self.violate(client, now, "frame_rate", f"this frame is over the limit of {rate}, and was dropped")
        return False

    def may_ping(self, client: Client, now: float) -> bool:
        if full_at := _PINGS.take(self.pings_full_at, now):
            self.pings_full_at = full_at
        else:
            self.violate(client, now, "ping_rate", "too many pings")
        return bool(full_at)

    def may_subscribe(self, client: Client, now: float, *, leaving: bool) -> bool:
        if self.subscribes_full_at <= now - 1 / _SUBSCRIBES_A_SECOND:
            self.subscribes_full_at = now  # The token has been saved up. The link holds this float anyway.
            return True
        # A client that `charge_for` has overdrawn cannot join, but must still be able to leave.
        burst = 2 * _subscribe_burst(client) + _MAX_DEBT if leaving else _subscribe_burst(client)
        if full_at := Bucket(_SUBSCRIBES_A_SECOND, burst).take(self.subscribes_full_at, now):
            self.subscribes_full_at = full_at
        else:
            message = "too many subscribes and unsubscribes; this one was dropped"
            self.violate(client, now, "subscribe_rate", message)
        return bool(full_at)

    def may_resume(self, client: Client, now: float) -> bool:
        bucket = Bucket(_RESUMES_A_SECOND, client.app.policy.settings.max_channels_per_connection)
        if full_at := bucket.take(self.resumes_full_at, now):
            self.resumes_full_at = full_at
        else:
            self.violate(client, now, "resume_rate", "too many subscribes read history; this one gets none")
        return bool(full_at)

    def charge_for(self, client: Client, now: float, channel: Channel) -> None:
        """Leaving a presence channel, or asking for it again, costs more tokens the larger it is."""
        seconds = channel.size * channel.kind.presence // _SUBSCRIBERS_A_TOKEN / _SUBSCRIBES_A_SECOND
        most = now + (_subscribe_burst(client) + _MAX_DEBT) / _SUBSCRIBES_A_SECOND
        self.subscribes_full_at = max(self.subscribes_full_at, min(self.subscribes_full_at + seconds, most))

    def violate(self, client: Client, now: float, cause: str, message: str) -> None:
        self.violations = (*(at for at in self.violations if at > now - _VIOLATION_SECONDS), now)
        client.refuse(cause, message, 4301)
        if len(self.violations) >= _MAX_VIOLATIONS:
            client.expel("flooding", 4100, "too many frames over the rate limit")


def _subscribe_burst(client: Client) -> int:
    """Enough to join every channel that it may have, and leave them all again."""
    return 2 * max(200, client.app.policy.settings.max_channels_per_connection)
