"""What every connection on the public port shares, and the checks that clients and back ends both meet."""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any

from keepwire.hub.hub import Hub
from keepwire.hub.state import AppState
from keepwire.limits.overload import Overload, Shed
from keepwire.limits.rate import Check, Verdict
from keepwire.net.http import HttpError, Request
from keepwire.pusher.proxies import Proxies
from keepwire.pusher.steps import result_of
from keepwire.settings.server import Settings
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import Refusal


class Phase(Enum):
    SERVING = 0
    UNREADY = 1  # A stop has begun, and load balancers are being told.
    CLOSING = 2


class Gateway:
    def __init__(
        self,
        settings: Settings,
        hub: Hub,
        directory: Directory,
        figures: Callable[[AppState], dict[str, Any]],
    ) -> None:
        self.settings = settings
        self.hub = hub
        self.directory = directory
        self.figures = figures
        self.proxies = Proxies(settings.trusted_proxies)
        self.overload = Overload(settings.overload_lag)
        self.phase = Phase.SERVING

    @property
    def ready(self) -> bool:
        return self.phase is Phase.SERVING and self.hub.broker.available

    def check_load(self, work: Shed) -> None:
        if self.overload.level >= work:
            raise HttpError(503, "overloaded", f"the server is overloaded and sheds {work.name.lower()}", 2)

    async def check_rates(self, app: AppState, action: str, request: Request) -> None:
        checks: Sequence[Check] = app.policy.rates[action]
        if rate := app.policy.settings.address_rate:
            checks = (*checks, Check(f"address:{app.id}:{self.proxies.client_address(request)}", rate))
        if checks:
            verdict: Verdict = await result_of(partial(self.hub.broker.limiter.take, checks))
            if not verdict.allowed:
                raise _rate_error(verdict)


def refusal_error(refusal: Refusal, status: int | None = None) -> HttpError:
    status = status or refusal.status
    headers = {"X-RateLimit-Remaining": 0} if status == 429 else {}
    return HttpError(status, refusal.cause, refusal.message, refusal.retry_after, headers)


def _rate_error(verdict: Verdict) -> HttpError:
    kind, owner, *_ = verdict.check.key.split(":")
    rate = verdict.check.rate
    whose = "the plan's" if owner == "account" and kind != "address" else "the app's"
    headers = {"X-RateLimit-Limit": rate.limit, "X-RateLimit-Remaining": verdict.remaining}
    return HttpError(429, f"{kind}_rate", f"over {whose} {kind}_rate of {rate}", verdict.retry_after, headers)
