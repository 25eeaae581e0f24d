"""One client's life on its link: its timers, and the order in which its messages are handled."""

import secrets
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Self

from keepwire.hub.state import AppState, dismiss
from keepwire.logs import log
from keepwire.net.link import Link
from keepwire.protocol import inbound, outbound
from keepwire.protocol.inbound import Message
from keepwire.protocol.names import Invalid
from keepwire.pusher import commands
from keepwire.pusher.allowance import Allowance
from keepwire.pusher.gateway import Gateway

_MAX_WAITING_BYTES = 1024 * 1024
_LOSSES = {
    "dropped_events": "dropping events for a slow client",
    "slow_disconnects": "closing a slow client",
    "write_timeouts": "closing a client that takes nothing",
}


def _socket_ids() -> Iterator[str]:
    """Signatures are bound to the id and never expire, so it must not be guessable or come round again."""
    while True:
        for first, second in struct.iter_unpack("II", secrets.token_bytes(2048)):
            yield f"{first >> 1}.{second >> 1}"


_SOCKET_IDS = _socket_ids()


class Waiting:
    """Messages that came while an earlier one was being handled."""

    __slots__ = ("messages", "size")

    def __init__(self, messages: Iterable[bytes] = ()) -> None:
        self.messages = deque(messages)
        self.size = sum(map(_memory, self.messages))


class Session(commands.Sender):
    """The `Receiver` of its link."""

    __slots__ = ("handling", "pinged_at", "waiting")

    def __init__(self, gateway: Gateway, app: AppState, link: Link, socket_id: str) -> None:
        super().__init__(app, link, socket_id)
        self.gateway = gateway
        self.allowance = Allowance()
        self.pinged_at = 0.0
        self.handling = False  # While a command waits for the broker, the limiter or its turn.
        self.waiting: Waiting | None = None

    @classmethod
    def open(cls, gateway: Gateway, app: AppState, link: Link) -> tuple[Self, bytes]:
        """A new session, and the first message for its client."""
        session = cls(gateway, app, link, next(_SOCKET_IDS))
        gateway.hub.connect(session)
        if deadline := app.policy.settings.auth_deadline:
            session.allowance.auth_by = gateway.hub.scheduler.now + deadline
        session._set_timer()
        return session, outbound.established(session.socket_id, round(gateway.settings.ping_interval) or 1)

    @property
    def busy(self) -> bool:
        return self.handling or self.waiting is not None

    def resume(self) -> None:
        """Handles the next waiting message. When that has ended, the one after it is due."""
        if (waiting := self.waiting) and not (
            self.handling or self.link.closing or self.gateway.hub.deferring
        ):
            payload = waiting.messages.popleft()
            waiting.size -= _memory(payload)
            self.waiting = waiting if waiting.messages else None
            self.link.hold(waiting.size)
            self._handle(inbound.message(payload), payload)

    def expect(self, payload: bytes) -> None:
        """For a client that cannot send: a message in its name, which waits for `resume`."""
        self._keep_waiting(payload)

    def on_message(self, payload: bytes, is_text: bool) -> None:
        hub = self.gateway.hub
        try:
            if not is_text:  # Some clients send their JSON in binary frames.
                inbound.check_utf8(payload)
            message = inbound.message(payload)
        except Invalid as error:
            if self.allowance.may_send(self, hub.scheduler.now):
                self.refuse("bad_message", str(error))
            return
        event, now = message.event, hub.scheduler.now
        if event in {"pusher:ping", "pusher:pong"}:
            if self.on_heartbeat() and event == "pusher:ping":
                self.link.send_ahead(outbound.PONG)
            return
        if event in {"pusher:subscribe", "pusher:unsubscribe"}:
            is_allowed = self.allowance.may_subscribe(self, now, leaving=event == "pusher:unsubscribe")
        else:
            is_allowed = self.allowance.may_send(self, now, self.gateway.behind)
        if is_allowed and (self.handling or self.waiting or hub.deferring):
            self._keep_waiting(payload)
        elif is_allowed:
            self._handle(message, payload)

    def on_heartbeat(self) -> bool:
        return self.allowance.may_ping(self, self.gateway.hub.scheduler.now)

    def on_error(self, cause: str, message: str) -> None:
        self.count_refusal(cause, message)

    def on_overflow(self, cause: str) -> None:
        self.on_loss("slow_disconnects")
        dismiss(self.link, 4100, f"this client is too slow: {cause}")

    def on_expiry(self) -> None:
        self.expel("connection_expired", 4200, "this connection has carried all that it may; connect again")

    def on_loss(self, counter: str) -> None:
        counters = self.app.monitor.counters
        setattr(counters, counter, getattr(counters, counter) + 1)
        if counter == "write_timeouts":
            self._trace_close("write_timeout", "the client took nothing for write_timeout")
        elif counter == "dropped_events" and (trace := self.app.monitor.trace).takes(trace.refusals):
            trace.add(trace.refusals, self.describe("loss", counter, "the client was too slow for an event"))
        log.occasionally(
            _LOSSES[counter], app=self.app.id, socket_id=self.socket_id, address=self.link.address
        )

    def on_timer(self) -> None:
        """Probes with the link's own pings, because the Java and Swift clients never answer Pusher's."""
        now, settings, heard_at = self.gateway.hub.scheduler.now, self.gateway.settings, self.link.heard_at
        if 0 < self.allowance.auth_by <= now:
            self.expel("auth_deadline", 4009, "this socket did not sign in or join a private channel in time")
        elif self.pinged_at > heard_at and now >= self.pinged_at + settings.pong_timeout:
            self.expel("pong_timeout", 4201, "a ping was not answered")
        else:
            if self.pinged_at <= heard_at and now >= heard_at + settings.ping_interval:
                self.pinged_at = now
                self.link.ping()
            self._set_timer()

    def on_closing(self, code: int, reason: str) -> None:
        self._trace_close(str(code), reason or "the client closed it")

    def on_closed(self) -> None:
        self._trace_close("lost", "the connection ended without a close code")
        self.app.monitor.trace.explained.remove(self.socket_id)
        self.waiting = None
        self.gateway.hub.disconnect(self)

    def _trace_close(self, cause: str, detail: str) -> None:
        """Only the first cause counts."""
        trace = self.app.monitor.trace
        if self.socket_id not in trace.explained and trace.takes(trace.closes):
            trace.add(trace.closes, self.describe("close", cause, detail))
        trace.explained.add(self.socket_id)

    def _handle(self, message: Message, payload: bytes) -> None:
        """Later messages wait until this one has ended, so that they take effect in order."""
        self.handling = True
        if not commands.start(self, message):
            self._keep_waiting(payload, first=True)  # Among the waiting ones, where an upgrade finds it.

    def on_handled(self) -> None:
        self.handling = False
        if self.waiting:
            self.app.share.soon(self.resume)

    def retry(self) -> None:
        self.handling = False
        self.resume()

    def _keep_waiting(self, payload: bytes, *, first: bool = False) -> None:
        waiting = self.waiting = self.waiting or Waiting()
        waiting.messages.appendleft(payload) if first else waiting.messages.append(payload)
        waiting.size += _memory(payload)
        if waiting.size > _MAX_WAITING_BYTES:
            self.expel("too_many_waiting", 4100, "too many messages are waiting for earlier ones")
        else:
            self.link.hold(waiting.size)

    def _set_timer(self) -> None:
        settings, heard_at = self.gateway.settings, self.link.heard_at
        due = heard_at + settings.ping_interval
        if self.pinged_at > heard_at:
            due, next_ping = self.pinged_at + settings.pong_timeout, self.pinged_at + settings.ping_interval
            if self.gateway.hub.scheduler.now < next_ping:  # In case the pong comes, and a ping is due first.
                due = min(due, next_ping)
        self.link.set_timer(self.allowance.auth_by if 0 < self.allowance.auth_by < due else due)


def _memory(payload: bytes) -> int:
    return len(payload) + 48
