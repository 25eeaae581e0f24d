"""One client's life: its timers, its budgets, and the order in which its messages are handled."""

import secrets

from keepwire.hub.space import Channel, Client, Space
from keepwire.limits.bucket import Bucket
from keepwire.logs import log
from keepwire.net.frames import FrameError, encode
from keepwire.protocol import inbound, outbound
from keepwire.protocol.names import Invalid
from keepwire.pusher import commands
from keepwire.pusher.gateway import Gateway

_PONG = encode(outbound.PONG)
_PINGS = Bucket(10, 40)
_SUBSCRIBES_A_SECOND, _SUBSCRIBERS_A_TOKEN, _MAX_DEBT = 100, 25, 500
_MAX_VIOLATIONS, _VIOLATION_SECONDS = 5, 10.0
_MAX_WAITING_BYTES = 1024 * 1024
_FRAME_CAUSES = {1009: "message_too_large", 4100: "inbox_budget"}
_LOSSES = {
    "dropped_events": "dropping events for a slow client",
    "slow_disconnects": "closing a slow client",
    "write_timeouts": "closing a client that takes nothing",
}


def farewell(code: int, reason: str) -> bytes:
    """Protocol 5 learns of a fatal error only from this frame, and later ones show its message."""
    return encode(outbound.error(code, reason))


class Session(Client):
    __slots__ = (
        "auth_by",
        "frames_full_at",
        "gateway",
        "held",
        "pinged_at",
        "pings_full_at",
        "resumes_full_at",
        "subscribes_full_at",
        "violations",
        "waiting",
    )

    def __init__(self, gateway: Gateway, connection_id: int, fd: int, address: str, space: Space) -> None:
        super().__init__(gateway.reactor, connection_id, fd, address)
        self.gateway = gateway
        self.space = space
        self.socket_id = ""
        self.channels = {}
        self.user = None
        self.watchlist = ()
        self.pinged_at = 0.0
        self.auth_by = 0.0  # When it must have shown a signature, if it must.
        self.frames_full_at = self.subscribes_full_at = self.pings_full_at = self.resumes_full_at = 0.0
        self.violations: tuple[float, ...] = ()
        self.held = False  # While the broker or the limiter owes it an answer.
        self.waiting: list[bytes] | None = None  # Messages that came meanwhile.

    @property
    def busy(self) -> bool:
        return super().busy or self.held or bool(self.waiting)

    def open(self) -> bytes:
        """Returns the first frame."""
        space, now = self.space, self.reactor.now
        # Signatures are bound to it and never expire, so it must not be guessable or come round again.
        self.socket_id = "{}.{}".format(*divmod(secrets.randbits(62), 2**31))
        space.clients[self.socket_id] = self
        space.policy.count_connections(1)
        self.gateway.hub.broker.seats_changed(space)
        space.counters.connects += 1
        if deadline := space.policy.settings.auth_deadline:
            self.auth_by = now + deadline
        self._set_timer()
        if space.observed:
            space.note("connect", socket_id=self.socket_id, detail=self.address)
        return encode(
            outbound.established(self.socket_id, max(1, round(self.gateway.settings.ping_interval)))
        )

    def dismiss(self, code: int, reason: str) -> None:
        self.close(code, reason, farewell(code, reason))

    def refuse(self, cause: str, message: str, code: int | None = None) -> None:
        self.space.count_refusal(cause, message, self.socket_id)
        self.send(encode(outbound.error(code, message)))

    def violate(self, cause: str, message: str) -> None:
        now = self.reactor.now
        self.violations = (*(at for at in self.violations if at > now - _VIOLATION_SECONDS), now)
        self.refuse(cause, message, 4301)
        if len(self.violations) >= _MAX_VIOLATIONS:
            self.expel("flooding", 4100, "too many frames over the rate limit")

    def hold(self) -> None:
        """Later messages wait until `release`, so that they take effect in order."""
        self.held = True

    def release(self) -> None:
        self.held = False
        if self.waiting:
            self.reactor.soon(self.resume)

    def resume(self) -> None:
        while self.waiting and not self.held and not self.closing and not self.gateway.hub.deferring:
            commands.handle(self, inbound.message(self.waiting.pop(0)))
        self.waiting = self.waiting or None

    def may_resume(self) -> bool:
        limit = self.space.policy.settings.max_channels_per_connection
        full_at = Bucket(20, limit).take(self.resumes_full_at, self.reactor.now)
        self.resumes_full_at = full_at or self.resumes_full_at
        if full_at is None:
            self.violate("resume_rate", "too many subscribes with resume; this one does not recover")
        return full_at is not None

    def on_message(self, payload: bytes, is_text: bool) -> None:
        try:
            if not is_text:
                raise Invalid("binary frames are not part of Pusher's protocol")
            message = inbound.message(payload)
        except Invalid as error:
            if self._may_send_frame():
                self.refuse("bad_message", str(error))
            return
        if message.event in ("pusher:ping", "pusher:pong"):
            if self.on_control() and message.event == "pusher:ping":
                self.write_ahead(_PONG)
        elif self._may_send(message.event):
            if self.held or self.waiting or self.gateway.hub.deferring:
                self._keep_waiting(payload)
            else:
                commands.handle(self, message)

    def on_control(self) -> bool:
        full_at = _PINGS.take(self.pings_full_at, self.reactor.now)
        self.pings_full_at = full_at or self.pings_full_at
        if full_at is None:
            self.violate("ping_rate", "too many pings")
        return full_at is not None

    def on_frame_error(self, error: FrameError) -> None:
        self.space.count_refusal(_FRAME_CAUSES.get(error.code, "bad_frame"), str(error), self.socket_id)
        super().on_frame_error(error)

    def on_timer(self) -> None:
        """Probes with WebSocket pings, because the Java and Swift clients never answer Pusher's own."""
        now, settings = self.reactor.now, self.gateway.settings
        if self.auth_by and now >= self.auth_by:
            self.expel("auth_deadline", 4009, "this socket did not sign in or join a private channel in time")
        elif self.pinged_at > self.heard_at and now >= self.pinged_at + settings.pong_timeout:
            self.expel("pong_timeout", 4201, "a ping was not answered")
        else:
            if self.pinged_at <= self.heard_at <= now - settings.ping_interval:
                self.pinged_at = now
                self.ping()
            self._set_timer()

    def on_overflow(self, cause: str) -> None:
        self.on_loss("slow_disconnects")
        self.dismiss(4100, f"this client is too slow: {cause}")

    def on_loss(self, counter: str) -> None:
        counters = self.space.counters
        setattr(counters, counter, getattr(counters, counter) + 1)
        log.occasionally(_LOSSES[counter], app=self.space.id, socket_id=self.socket_id, address=self.address)

    def on_gone(self) -> None:
        space, hub = self.space, self.gateway.hub
        for name in tuple(self.channels):
            hub.leave(self, name)
        if self.user:
            space.sign_out(self, self.user)
            hub.broker.signed_out(self, self.user.id)
        del space.clients[self.socket_id]
        space.policy.count_connections(-1)
        hub.broker.seats_changed(space)
        space.counters.disconnects += 1
        if space.observed:
            space.note("disconnect", socket_id=self.socket_id)

    def _set_timer(self) -> None:
        settings = self.gateway.settings
        due = self.heard_at + settings.ping_interval
        if self.pinged_at > self.heard_at:
            due = self.pinged_at + settings.pong_timeout
            if self.reactor.now < self.pinged_at + settings.ping_interval:  # If the pong comes, ping on time.
                due = min(due, self.pinged_at + settings.ping_interval)
        if not self.closing:
            self.reactor.wheel.set(self, min(due, self.auth_by or due))

    def _may_send(self, event: str) -> bool:
        if event in ("pusher:subscribe", "pusher:unsubscribe"):
            return self._may_subscribe(leaving=event == "pusher:unsubscribe")
        return self._may_send_frame()

    def _may_send_frame(self) -> bool:
        app = self.space.policy.settings
        bucket = Bucket(app.frame_rate.limit / app.frame_rate.seconds, app.frame_burst)
        full_at = bucket.take(self.frames_full_at, self.reactor.now)
        self.frames_full_at = full_at or self.frames_full_at
        if full_at is None:
            self.violate("frame_rate", f"this frame is over the limit of {app.frame_rate}, and was dropped")
        return full_at is not None

    def charge_for(self, channel: Channel) -> None:
        """Leaving a presence channel, or asking for it again, is paid for by its size."""
        seconds = (
            len(channel.subscribers) * channel.kind.presence // _SUBSCRIBERS_A_TOKEN / _SUBSCRIBES_A_SECOND
        )
        most = self.reactor.now + (self._subscribe_burst + _MAX_DEBT) / _SUBSCRIBES_A_SECOND
        self.subscribes_full_at = max(self.subscribes_full_at, min(self.subscribes_full_at + seconds, most))

    @property
    def _subscribe_burst(self) -> int:
        """Enough to join every channel that it may have, and leave them all again."""
        return 2 * max(200, self.space.policy.settings.max_channels_per_connection)

    def _may_subscribe(self, leaving: bool) -> bool:
        # Debt bars only joins.
        burst = 2 * self._subscribe_burst + _MAX_DEBT if leaving else self._subscribe_burst
        full_at = Bucket(_SUBSCRIBES_A_SECOND, burst).take(self.subscribes_full_at, self.reactor.now)
        self.subscribes_full_at = full_at or self.subscribes_full_at
        if full_at is None:
            self.violate("subscribe_rate", "too many subscribes and unsubscribes; this one was dropped")
        return full_at is not None

    def _keep_waiting(self, payload: bytes) -> None:
        self.waiting = [*(self.waiting or ()), payload]
        if sum(map(len, self.waiting)) > _MAX_WAITING_BYTES:
            self.expel("too_many_waiting", 4100, "too many messages are waiting for earlier ones")
