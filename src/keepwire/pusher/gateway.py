"""What every connection on the public port shares."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from importlib.resources import files
from typing import Any

from keepwire.hub.holds import Holds
from keepwire.hub.hub import Hub
from keepwire.hub.space import Space
from keepwire.limits.overload import Overload, Shed
from keepwire.limits.rate import Check, Limiter, Verdict
from keepwire.net.http import HttpError
from keepwire.pusher.proxies import Proxies
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import Refusal


class Phase(Enum):
    SERVING = 0
    UNREADY = 1  # A stop has begun, and load balancers are being told.
    CLOSING = 2


class Gateway:
    def __init__(
        self, hub: Hub, directory: Directory, limiter: Limiter, figures: Callable[[Space], dict[str, Any]]
    ) -> None:
        self.hub = hub
        self.reactor = hub.reactor
        self.settings = settings = hub.reactor.settings
        self.directory = directory
        self.limiter = limiter
        self.figures = figures
        self.holds = Holds(hub.reactor)
        self.proxies = Proxies(settings.trusted_proxies)
        self.overload = Overload(settings.overload_lag)
        self.phase = Phase.SERVING
        self.refusals: Counter[str] = Counter()  # Those that belong to no app.
        self.add_on: bytes | None = None
        with suppress(OSError):  # A checkout has none until `make web`.
            self.add_on = files("keepwire").joinpath("static/keepwire.js").read_bytes()

    @property
    def ready(self) -> bool:
        return self.phase is Phase.SERVING and self.hub.broker.available

    def check_load(self, work: Shed) -> None:
        if self.overload.level >= work:
            raise HttpError(503, "overloaded", f"the server is overloaded and sheds {work.name.lower()}", 2)


def rate_checks(space: Space, action: str, address: Callable[[], str]) -> Sequence[Check]:
    checks = space.policy.rates[action]
    rate = space.policy.settings.address_rate
    return (*checks, Check(f"address:{space.id}:{address()}", rate)) if rate else checks


def rate_error(verdict: Verdict) -> HttpError:
    kind, owner, *_ = verdict.check.key.split(":")
    rate, whose = (
        verdict.check.rate,
        "the plan's" if owner == "account" and kind != "address" else "the app's",
    )
    headers = {"X-RateLimit-Limit": rate.limit, "X-RateLimit-Remaining": verdict.remaining}
    return HttpError(429, f"{kind}_rate", f"over {whose} {kind}_rate of {rate}", verdict.retry_after, headers)


def refusal_error(refusal: Refusal, status: int | None = None) -> HttpError:
    status = status or refusal.status
    headers = {"X-RateLimit-Remaining": 0} if status == 429 else {}
    return HttpError(status, refusal.cause, refusal.message, refusal.retry_after, headers)
