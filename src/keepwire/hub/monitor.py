"""What is counted and shown of one app."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from time import monotonic, time

from msgspec import Struct

from keepwire.hub.tap import LEASE_SECONDS, Tap
from keepwire.hub.trace import MAX_CHANNELS, MAX_TEXT, Entry, Trace
from keepwire.logs import log
from keepwire.protocol.names import MAX_NAME


class Counters(Struct, gc=False):
    connects: int = 0
    disconnects: int = 0
    api_requests: int = 0
    events: int = 0
    client_events: int = 0
    deliveries: int = 0
    dropped_events: int = 0
    slow_disconnects: int = 0
    write_timeouts: int = 0
    recoveries: int = 0
    failed_recoveries: int = 0
    duplicate_publishes: int = 0


class Monitor:
    def __init__(self, app_id: str, verbose: bool, trace: Trace) -> None:
        self.trace = trace
        self.counters = Counters()
        self.refusals: Counter[str] = Counter()
        self.observed = verbose  # Check this before `note`, so that nobody pays for a closed tap.
        self._app_id = app_id
        self._verbose = verbose
        self._tap: Tap | None = None

    def note(self, kind: str, **fields: str | None) -> None:
        """For the debug console and `--verbose`."""
        facts = {name: value[:1000] for name, value in fields.items() if value is not None}
        if self._tap:
            length = len(fields.get("detail") or "")
            self._tap.add(kind, {**facts, "length": length} if length > 1000 else facts)
        if self._verbose:
            if kind.endswith("event"):  # Payloads are the tenant's business, not the log's.
                facts.pop("detail", None)
            log.info(kind, app=self._app_id, **facts)

    def count_refusal(
        self,
        cause: str,
        message: str,
        channels: Iterable[str] = (),
        address: str | None = None,
        socket_id: str | None = None,
        user_id: str | None = None,
    ) -> None:
        self.refusals[cause] += 1
        if (trace := self.trace).takes(trace.refusals):
            names = tuple(each[:MAX_NAME] for each in islice(channels, MAX_CHANNELS))
            entry = Entry(time(), "refusal", cause, names, socket_id, user_id, address, message[:MAX_TEXT])
            trace.add(trace.refusals, entry)
        if self.observed:
            self.note("error", socket_id=socket_id, detail=message)

    def open_tap(self) -> Tap:
        if self._tap is None:
            self._tap, self.observed = Tap(), True
        return self._tap

    def close_unused_tap(self) -> None:
        if self._tap and monotonic() - self._tap.asked_at > LEASE_SECONDS:
            self._tap, self.observed = None, self._verbose
