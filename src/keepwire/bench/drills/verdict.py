"""A drill's evidence, printed as it comes."""

from collections.abc import Callable

from keepwire.bench.tally import Stage, Tally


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

    def no_damage(self, tally: Tally, whose: str = "") -> None:
        """Clients that behave well must notice nothing."""
        self.none_failed(tally, "connect", f"{whose}connects failed, and {tally.connected:,} succeeded")
        self.none_failed(tally, "dropped", f"{whose}connections were closed")
        self.none_failed(tally, "publish", f"{whose}publishes failed, and {tally.published:,} were accepted")
        self.none_failed(tally, "delivery", f"{whose}deliveries went wrong")
        self.check(tally.received > 0, f"{tally.received:,} {whose}deliveries arrived{delays(tally)}")
        if tally.strain:
            self.note(f"The times may be the tester's own: {tally.strain}")

    def _line(self, mark: str, text: str) -> None:
        # A server's answers are quoted here, and must not steer the terminal.
        self._say(f"{mark:<6} " + "".join(letter if letter.isprintable() else " " for letter in text))


def causes(tally: Tally, stage: Stage) -> str:
    found = [(key, times) for key, times in tally.failures.most_common() if key[0] == stage]
    listing = "; ".join(f"{times:,} x {key[1]} ({tally.samples[key].strip()})" for key, times in found[:5])
    return f": {listing}" if listing else ""


def delays(tally: Tally) -> str:
    if not tally.received:
        return ""
    p50, p99, worst = (tally.latency.ms(percentile) for percentile in (50, 99, 100))
    return f", p50 {p50:,.1f} ms, p99 {p99:,.1f} ms, worst {worst:,.1f} ms"
