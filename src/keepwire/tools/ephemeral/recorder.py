"""Keeps what an app publishes. The console's tap would not do: it cuts data short and skips under load."""

from typing import Any

from msgspec import DecodeError, Raw, json

from keepwire.hub.monitor import Monitor
from keepwire.hub.trace import Trace

CAPACITY = 256 * 1024 * 1024
_OVERHEAD = 500  # Bytes of an entry beyond its data.


class Recorder(Monitor):
    def __init__(self, app_id: str, verbose: bool, trace: Trace) -> None:
        super().__init__(app_id, verbose, trace)
        self.observed = True
        self.events: list[dict[str, Any]] = []
        self.lost = 0
        self._size = 0

    def note(self, kind: str, **fields: str | None) -> None:
        super().note(kind, **fields)
        if kind not in ("event", "client_event"):
            return
        data = fields["detail"] or ""
        self._size += len(data) + _OVERHEAD
        if self._size > CAPACITY:
            self.lost += 1
        else:
            self.events.append(
                {"channel": fields["channel"], "event": fields["event"], "data": _as_seen(data)}
            )


def _as_seen(data: str) -> Raw | str:
    """As pusher-js gives it to a handler: parsed if it is JSON."""
    try:
        return json.decode(data, type=Raw)
    except (DecodeError, RecursionError):
        return data
