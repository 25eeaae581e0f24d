"""A drill's evidence, printed as it comes."""

import math
from collections.abc import Callable

from keepwire.tools.bench.tally import Stage, Tally


class Verdict:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.checks = 0
        self.faults: list[str] = []

    def note(self, text: str) -> None:
        self._line("", text)

    def check(self, holds: bool, evidence: str) -> bool:
        self.checks += 1
        if not holds:
            self.faults.append(evidence)
        self._line("ok" if holds else "FAULT", evidence)
        return holds

    def none_failed(self, tally: Tally, stage: Stage, what: str) -> None:
        self.check(not tally.failed(stage), f"{tally.failed(stage):,} {what}{causes(tally, stage)}")

    def check_clients(self, tally: Tally, max_p99: float = math.inf) -> None:
        """Clients that behave well must notice nothing, and their p99 must be within `bearable` seconds."""
        self.none_failed(tally, "connect", f"connects failed, and {tally.connected:,} succeeded")
        self.none_failed(tally, "dropped", "connections were closed")
        self.none_failed(tally, "publish", f"publishes failed, and {tally.published:,} were accepted")
        self.none_failed(tally, "delivery", "deliveries went wrong")
        p99 = tally.latency.ms(99)
        in_time = p99 is not None and p99 <= max_p99 * 1000
        self.check(in_time, f"{tally.received:,} deliveries arrived{delays(tally)}")
        if tally.strain:
            self.note(f"The times may be the tester's own: {tally.strain}")

    def _line(self, mark: str, text: str) -> None:
        self._say(f"{mark:<6} {printable(text)}")


def printable(text: str) -> str:
    """Removes control characters, since the text may quote a server's answer."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def causes(tally: Tally, stage: Stage) -> str:
    found = [(key, times) for key, times in tally.failures.most_common() if key[0] == stage]
    listing = "; ".join(f"{times:,} x {key[1]} ({tally.samples[key].strip()})" for key, times in found[:5])
    return f": {printable(listing)}" if listing else ""


def delays(tally: Tally) -> str:
    if not tally.received:
        return ""
    p50, p99, worst = (tally.latency.ms(percentile) for percentile in (50, 99, 100))
    return f", p50 {p50:,.1f} ms, p99 {p99:,.1f} ms, worst {worst:,.1f} ms"
