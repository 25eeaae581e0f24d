"""Takes a new stream through its handshake, within bounds on their number, their memory and their time.

A handshake costs about as much CPU as a hundred deliveries, and OpenSSL holds 75 KB until it ends. So a
whole ClientHello first waits as raw bytes, which can still move in an upgrade, and addresses take turns at
a fixed number of places. All handshakes together get one share of the loop.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from time import monotonic

from OpenSSL import SSL

from keepwire.logs import log
from keepwire.net.http import HttpError
from keepwire.net.share import Share
from keepwire.net.stream import Handler, Stream, StreamTable
from keepwire.net.tls import hello
from keepwire.net.tls.certificates import Certificates
from keepwire.net.tls.negotiation import Negotiation, make_context
from keepwire.net.tls.record_layer import HANDSHAKE, Keys, TlsError
from keepwire.net.tls.stream import TlsStream
from keepwire.settings.server import Settings

_MEMORY_EACH = 80 * 1024
_MAX_INPUT, _MAX_RECORDS = 40 * 1024, 128  # Of a whole handshake.
# While hellos wait, a stalled handshake keeps its place for this long. The shorter time is for an address
# that has more than twice the places of one that waits.
_PATIENCE, _PATIENCE_WITH_GREEDY = 4.0, 1.0
_PATIENCE_IN_UPGRADE = 0.5
_WAITING_TIMEOUTS = 3  # A hello waits for a place this many times `request_timeout`.
_NOT_TLS = HttpError(400, "not_tls", "this port speaks TLS; use https:// or wss://").response(closing=True)


class Handshake(Handler):
    __slots__ = ("_all", "_fed", "_max_plaintext", "_negotiation", "_records", "inbox", "queued")
    stream: TlsStream

    def __init__(self, stream: Stream, handshakes: "Handshakes") -> None:
        super().__init__(stream)
        self._all = handshakes
        self._negotiation: Negotiation | None = None
        self._records = self._fed = 0  # To OpenSSL.
        self.inbox = b""
        self.queued = False  # Its hello is whole, and it has asked for a place.

    @property
    def busy(self) -> bool:
        return bool(self.inbox)

    def resume(self) -> None:
        if self.stream.handler is self and not self.stream.closing:
            self.on_data(b"")

    def on_data(self, data: bytes) -> None:
        stream = self.stream
        self.inbox += data
        try:
            if self._negotiation:
                self._negotiate(self._negotiation)
            elif self.inbox[:1].isupper():
                self._end("tls_plain_requests", _NOT_TLS)
            elif self.inbox[0] != HANDSHAKE:
                raise TlsError(None, "this is not TLS 1.2 or 1.3")
            elif not self.queued and (message := hello.first_message(self.inbox)):
                self.queued, self._max_plaintext = True, hello.max_plaintext(message)
                self._all.enqueue(self)
            if stream.handler is self and self._fed + len(self.inbox) > _MAX_INPUT:
                raise TlsError(None, "the handshake is too large")
        except TlsError as error:
            self._fail(str(error))
        if stream.handler is self and not stream.closing:
            stream.hold(stream.table.unfinished_records, len(self.inbox))

    def begin(self) -> None:
        """It has been given a place."""
        stream = self.stream
        if stream.closing:
            return
        if (context := self._all.certificates.for_name("")) is None:
            self._fail("there is no certificate yet")
            return
        stream.share = self._all.share
        stream.set_timer(stream.table.scheduler.now + stream.table.settings.request_timeout)
        self._negotiation = Negotiation(context, self._max_plaintext)
        try:
            self.on_data(b"")
        except Exception:
            stream.abort()
            raise

    def on_timer(self) -> None:
        self.cut()

    def on_inbox_full(self) -> None:
        self.cut()

    def cut(self) -> None:
        """Closes it for lack of time or room."""
        if self.stream.handler is self and not self.stream.closing:
            self.stream.table.scheduler.counters["tls_handshakes_cut"] += 1
            self.stream.abort()

    def on_closed(self) -> None:
        self._negotiation = None
        self._all.release(self)

    def _negotiate(self, negotiation: Negotiation) -> None:
        keys = None
        try:
            for record in hello.whole_records(self.inbox):
                self.inbox, self._records = self.inbox[len(record) :], self._records + 1
                self._fed += len(record)
                if self._records > _MAX_RECORDS:
                    raise TlsError(None, "the handshake has too many records")
                if keys := negotiation.feed(record):
                    break
        finally:
            output, negotiation.output = negotiation.output, b""
            if output:
                self.stream.send_sealed(output)
        if keys and not self.stream.closing:
            self._establish(keys)

    def _establish(self, keys: Keys) -> None:
        stream, table = self.stream, self.stream.table
        table.scheduler.counters["tls_handshakes"] += 1
        table.unfinished_records.set(stream, 0)
        self._negotiation = None
        self._all.release(self)
        stream.share = stream.owner
        stream.set_keys(keys)
        self._all.on_established(stream)
        if self.inbox:  # In a step of its own, or the request's tenant would be charged for the handshake.
            stream.receive_soon(self.inbox)

    def _fail(self, cause: str) -> None:
        log.occasionally("a TLS handshake failed", address=self.stream.address, cause=cause)
        self._end("tls_handshake_failures", b"")

    def _end(self, counter: str, answer: bytes) -> None:
        self.stream.table.scheduler.counters[counter] += 1
        self.inbox = b""
        if answer:
            self.stream.send_sealed(answer)
        self.stream.finish()


class Handshakes:
    def __init__(self, table: StreamTable, on_established: Callable[[Stream], None]) -> None:
        """Blocks, and raises CertificateError."""
        self.certificates = load_certificates(table.settings)
        self.on_established = on_established
        self.share = table.scheduler.handshakes
        self._table = table
        self._places = max(16, table.settings.memory.tls // 2 // _MEMORY_EACH)
        self._running: dict[Handshake, float] = {}  # Since when, oldest first.
        self._waiting: OrderedDict[Share, OrderedDict[Handshake, None]] = OrderedDict()
        self._paused = False
        self._reloading: asyncio.Future[None] | None = None

    def accept(self, stream: Stream) -> None:
        Handshake(stream, self)

    def enqueue(self, handshake: Handshake) -> None:
        stream, table = handshake.stream, self._table
        if not (self._waiting or self._paused) and len(self._running) < self._places:
            self._running[handshake] = monotonic()
            if not table.scheduler.ran_at_once(self.share, handshake.begin):
                self.share.soon(partial(self._begin, handshake))
            return
        self._waiting.setdefault(stream.owner, OrderedDict())[handshake] = None
        self._fill_places()
        if handshake not in self._running:
            stream.set_timer(table.scheduler.now + _WAITING_TIMEOUTS * table.settings.request_timeout)

    def release(self, handshake: Handshake) -> None:
        if (queue := self._waiting.get(owner := handshake.stream.owner)) is not None:
            queue.pop(handshake, None)
            if not queue:
                del self._waiting[owner]
        if self._running.pop(handshake, None) is not None:
            self._fill_places()

    def tick(self) -> None:
        # While the share has callbacks, it is we who are slow.
        if not self._waiting or self._paused or self.share.callbacks:
            return
        now, places = monotonic(), Counter(each.stream.owner for each in self._running)
        fair = 2 * min(places[owner] for owner in self._waiting)
        stalled = [
            each
            for each, since in self._running.items()
            if now - since > (_PATIENCE_WITH_GREEDY if places[each.stream.owner] > fair else _PATIENCE)
            and not each.stream.events
        ]
        stalled.sort(key=lambda each: -places[each.stream.owner])  # Then the oldest first.
        for handshake in stalled[: sum(map(len, self._waiting.values()))]:
            self.share.soon(handshake.cut)

    def reload_if_changed(self) -> None:
        if (self._reloading is None or self._reloading.done()) and self.certificates.changed:
            self._reloading = asyncio.ensure_future(asyncio.to_thread(self.certificates.reload))

    async def pause(self) -> None:
        """For an upgrade. Returns when OpenSSL has no handshake: each has ended, or been closed."""
        self._paused, until = True, monotonic() + _PATIENCE_IN_UPGRADE
        while self._running and monotonic() < until:
            await asyncio.sleep(0.002)
        for handshake in self._running:
            self.share.soon(handshake.cut)
        while self._running:
            await asyncio.sleep(0.001)

    def resume(self) -> None:
        self._paused = False
        self._fill_places()

    def _fill_places(self) -> None:
        while self._waiting and len(self._running) < self._places and not self._paused:
            owner, queue = self._waiting.popitem(last=False)
            handshake, _ = queue.popitem(last=False)
            if queue:
                self._waiting[owner] = queue
            self._running[handshake] = monotonic()
            self.share.soon(partial(self._begin, handshake))

    def _begin(self, handshake: Handshake) -> None:
        if self._paused and not handshake.stream.closing:  # It can still move, or go on after a failure.
            del self._running[handshake]
            self._waiting.setdefault(handshake.stream.owner, OrderedDict())[handshake] = None
        elif self._running.pop(handshake, None) is not None:
            self._running[handshake] = monotonic()
            handshake.begin()


def load_certificates(settings: Settings) -> Certificates[SSL.Context]:
    """Blocks, and raises CertificateError."""

    def for_name(name: str) -> SSL.Context | None:
        return certificates.for_name(name)

    files = settings.certificates
    certificates = Certificates(files, partial(make_context, for_name if len(files) > 1 else None))
    return certificates
