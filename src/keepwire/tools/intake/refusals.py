"""The one table of refusals.

A status is chosen for what agents do with it. Every agent retries 503. Prometheus discards its data on 429,
OTLP exporters do on 500, and vmagent retries everything but 400 for ever. So what may pass with time gets
a status that is retried, and what depends on the body's content gets one that is not.
"""

import math
import random
from typing import NamedTuple

from keepwire.settings.intake import Intake
from keepwire.tools.intake.routes import Route, Write


class Refused(Exception):
    """`cause` is a row of the table, and the name under which the refusal is counted."""

    def __init__(self, cause: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.cause, self.message, self.retry_after = cause, message, retry_after


class _Row(NamedTuple):
    remote_write: int
    elsewhere: int
    retry_after: tuple[int, int] | None = None  # The least and the most, in seconds.


_MINUTE = (60, 60)
TABLE = {
    "bad_token": _Row(401, 401, _MINUTE),
    "wrong_token": _Row(403, 403, _MINUTE),
    "app_disabled": _Row(403, 403, _MINUTE),
    "account_suspended": _Row(403, 403, _MINUTE),
    "plan_expired": _Row(403, 403, _MINUTE),
    "rate": _Row(503, 429, (1, 60)),
    "samples_per_day": _Row(503, 429, (1, 60)),
    "log_bytes_per_day": _Row(503, 429, (1, 60)),
    "trace_bytes_per_day": _Row(503, 429, (1, 60)),
    "busy": _Row(503, 503, (1, 5)),
    "slow_body": _Row(503, 503, (1, 5)),
    "store_down": _Row(503, 503, (15, 60)),
    "backend_down": _Row(503, 503, (15, 60)),
    "internal": _Row(503, 503, (15, 60)),
    "too_large": _Row(400, 413),
    "corrupt": _Row(400, 400),
    "backend_rejected": _Row(400, 400),
    "unsupported": _Row(415, 415),
    "not_found": _Row(404, 404),
    "bad_method": _Row(405, 405),
    "bad_query": _Row(400, 400),
    "query_range": _Row(400, 400),
    "too_many_queries": _Row(429, 429, (1, 5)),
    "query_timeout": _Row(504, 504),
}
_SHORT_WAIT = 5  # An OpenTelemetry SDK gives up at once if told to wait beyond its 10 s.


def status_and_headers(refused: Refused, route: Route | None, settings: Intake) -> tuple[int, dict[str, str]]:
    row, form = TABLE[refused.cause], route.format if isinstance(route, Write) else None
    status = row.remote_write if form == "remote_write" else row.elsewhere
    if refused.cause in ("rate", "samples_per_day") and form in ("remote_write", "text"):
        status = settings.rate_status
    headers = {"X-Keepwire-Cause": refused.cause}
    if row.retry_after:
        least, most = row.retry_after
        wait = min(max(math.ceil(refused.retry_after or random.randint(least, most)), least), most)
        is_log_rate = refused.cause == "rate" and form in ("jsonline", "bulk", "loki")
        is_for_today = refused.cause.endswith("_per_day")  # Then an SDK does best to give up.
        if status in (429, 503) and (form == "otlp" or is_log_rate) and not is_for_today:
            wait = min(wait, _SHORT_WAIT)
        headers["Retry-After"] = str(wait)
    if status == 401:
        headers["WWW-Authenticate"] = 'Basic realm="keepwire", Bearer realm="keepwire"'
    return status, headers
