"""What each token's holder has been doing, so that an agent that went quiet, or storms, can be named."""

import math
from typing import Literal

import msgspec

from keepwire.tools.intake.refusals import Refused

STORM = 30  # Refusals a minute.
_OUR_FAULTS = ("backend_down", "store_down", "internal")
_LONGEST_TEXT = 300


class Refusal(msgspec.Struct):
    time: float
    cause: str
    message: str


class Agent(msgspec.Struct):
    """Its rates are averages in which a request counts for less as it ages, so each fits in one float."""

    last_used: float = 0
    last_heartbeat: float | None = None
    last_refusal: Refusal | None = None
    program: str = ""  # Its User-Agent.
    requests: float = 0  # A minute, as of `last_used`.
    refusals: float = 0

    def note_request(self, now: float, program: str) -> None:
        requests, self.refusals = self.rates(now)
        self.requests, self.last_used = requests + 1, now
        self.program = _printable(program)

    def note_refusal(self, now: float, refused: Refused) -> None:
        self.refusals += refused.cause not in _OUR_FAULTS
        self.last_refusal = Refusal(now, refused.cause, _printable(refused.message))

    def rates(self, now: float) -> tuple[float, float]:
        """Requests and refusals a minute."""
        left = math.exp(min(self.last_used - now, 0) / 60)
        return self.requests * left, self.refusals * left

    def state(self, now: float, quiet_after: float) -> Literal["active", "quiet", "storming"]:
        if self.rates(now)[1] >= STORM:
            return "storming"
        return "quiet" if now - self.last_used > quiet_after else "active"

    def merge(self, other: "Agent") -> None:
        """With what another process has seen of the same token. The higher rates count."""
        now = max(self.last_used, other.last_used)
        self.requests, self.refusals = map(max, self.rates(now), other.rates(now))
        if other.last_used > self.last_used:
            self.last_used, self.program = other.last_used, other.program
        self.last_heartbeat = max(self.last_heartbeat or 0, other.last_heartbeat or 0) or None
        refusals = filter(None, (self.last_refusal, other.last_refusal))
        self.last_refusal = max(refusals, key=lambda refusal: refusal.time, default=None)


def _printable(text: str) -> str:
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()
