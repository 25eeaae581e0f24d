"""The result of `keepwire bench`, as its JSON file holds it, and the verdict on a step."""

from typing import Self

from msgspec import Struct

from keepwire.tools.bench.tally import Stage, Tally

_TESTER_LIMIT = "this machine, not the server: "
_LIKELY_CAUSES = {
    "EMFILE": _TESTER_LIMIT + "the tester is out of descriptors; raise `ulimit -n`, or add --processes",
    "EADDRNOTAVAIL": _TESTER_LIMIT + "no local port is free, or a --source address is not its own",
    "not sent": _TESTER_LIMIT + "the tester cannot publish that fast; add --processes or cores",
    "ECONNREFUSED": "nothing listens at that address, or the server has crashed",
    "TLS": "the certificate is not trusted (see --ca-file), or that port does not speak TLS",
    "not HTTP": "that port does not speak plain HTTP; does it need --tls?",
    "connect timeout": "the server accepts too slowly: its CPU, its descriptor limit or its listen backlog",
    "publish timeout": "the server is stalled, or has no CPU left",
    "code 4001": "the server knows no app with that key",
    "code 4003": "the app is disabled",
    "code 4004": "the app's connection quota",
    "code 4100": "the server is over capacity, limits the rate of connects, or found the readers too slow",
    "code 4201": "the server saw no answer to its ping in time",
    "connect HTTP 400": "that port needs --tls, or a proxy does not pass the Upgrade header on",
    "HTTP 401": "a wrong key or secret, or a clock that is off",
    "HTTP 403": "the app is disabled, or over a quota",
    "HTTP 404": "a wrong app id or path, or a proxy that does not pass this route on",
    "HTTP 413": "--size is above the server's limit for an event",
    "HTTP 429": "a rate limit, in the server or in a proxy before it",
    "HTTP 502": "a proxy cannot reach the server, or is out of connections",
    "HTTP 503": "the server or its proxy is shedding load",
    "HTTP 504": "a proxy gave up waiting for the server",
    "lost": "the server discards events, holds them beyond --timeout, or has nodes that share no channels",
    "repeated": "the server delivers an event more than once",
    "reordered": "the server lets an event overtake one that it had already accepted",
    "misrouted": "the server changes events, or sends them to the wrong channel",
    "connect": "the server or its proxy turns connections away: a connection, descriptor or memory limit",
    "dropped": "the server restarted or ran out of memory, or a proxy closes idle connections",
    "publish": "the server or its proxy fails requests",
    "delivery": "the server loses, repeats or reorders events",
}


class Figures(Struct):
    """Counts run from the start of the step. Latency is that of the whole step, or of one line's time."""

    elapsed: float
    target: int
    active: int
    dropped: int
    published: int
    publish_errors: int
    expected: int
    received: int
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    max_ms: float | None
    server_cpu_percent: float | None = None
    server_memory_mb: float | None = None

    @classmethod
    def of(cls, elapsed: float, target: int, active: int, counts: Tally, recent: Tally) -> Self:
        return cls(
            round(elapsed, 1),
            target,
            active,
            counts.failed("dropped"),
            counts.published,
            counts.failed("publish"),
            counts.expected,
            counts.received,
            recent.latency.ms(50),
            recent.latency.ms(95),
            recent.latency.ms(99),
            recent.latency.ms(100),
        )


class Failure(Struct):
    stage: Stage
    cause: str
    count: int
    sample: str


class Step(Struct):
    channels: int
    figures: Figures
    error_percent: float
    failures: list[Failure]
    likely_cause: str | None  # Only a step that failed has one.
    warning: str | None

    @classmethod
    def judge(cls, channels: int, figures: Figures, tally: Tally, max_error_percent: float) -> Self:
        """Takes the worst of the error rates for connections, publishes and deliveries.

        In one combined rate, a million good deliveries would hide the refused connections.
        """
        shares: dict[tuple[Stage, ...], int] = {
            ("connect", "dropped"): figures.target,
            ("publish",): tally.published + tally.failed("publish"),
            ("delivery",): tally.expected,
        }
        rates = {stages: sum(map(tally.failed, stages)) / max(1, whole) for stages, whole in shares.items()}
        worst = max(rates, key=rates.__getitem__)
        percent = min(100, 100 * rates[worst]) if tally.received else 100
        failures = [Failure(*key, count, tally.samples[key]) for key, count in tally.failures.most_common()]
        cause = None
        if percent and percent >= max_error_percent:
            commonest = next((failure for failure in failures if failure.stage in worst), None)
            cause = _likely_cause(commonest, figures) if commonest else "nothing got through"
        return cls(channels, figures, round(percent, 3), failures, cause, _warning(tally))


class Report(Struct, kw_only=True):
    format: int = 1
    server: str
    started: str
    settings: dict[str, object]
    lines: list[Figures] = []
    steps: list[Step] = []
    passed: bool = False
    verdict: str = ""


def _warning(tally: Tally) -> str | None:
    if tally.strain:
        return f"{tally.strain}, so it may be the bottleneck; add --processes or cores"
    if tally.queued_seconds > 0.05 * tally.seconds:
        return (
            f"publishes waited for a free connection {tally.queued_seconds / tally.seconds:.0%} of the time. "
            "If the server is far away and not slow, the tester is the bottleneck; add --processes"
        )
    return None


def _likely_cause(failure: Failure, figures: Figures) -> str:
    keys = f"{failure.stage} {failure.cause}", failure.cause, failure.stage
    cause = next(_LIKELY_CAUSES[key] for key in keys if key in _LIKELY_CAUSES)
    if (figures.server_cpu_percent or 0) > 90:
        cause += f" (the server used {figures.server_cpu_percent:.0f}% of a core)"
    return cause
