"""What every connection on the public port shares, and the checks that clients and back ends both meet."""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any

from keepwire.hub.hub import Hub
from keepwire.hub.state import PAUSING, AppState
from keepwire.limits.budget import Budget
from keepwire.limits.overload import Shed, Shedding
from keepwire.limits.rate import Check, Verdict
from keepwire.net.http import HttpError, Request
from keepwire.net.share import Share
from keepwire.pusher import mistakes
from keepwire.pusher.proxies import Proxies
from keepwire.pusher.steps import result_of
from keepwire.pusher.turns import Turns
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
        requests: Budget[Share],
    ) -> None:
        self.settings = settings
        self.hub = hub
        self.directory = directory
        self.figures = figures
        self.proxies = Proxies(settings.trusted_proxies)
        self.turns = Turns(hub.scheduler)
        self.shedding: Shedding[Share] = Shedding(settings.overload_lag)
        self._requests = requests
        self.phase = Phase.SERVING
        self.behind = 0.0  # While it reads what was sent during a pause, that pause's length.

    @property
    def ready(self) -> bool:
        return self.phase is Phase.SERVING and self.hub.broker.available

    def catch_up(self, pause: float, seconds: float) -> None:
        """What was sent at an allowed rate during a pause arrives all at once, and must not be refused."""
        self.behind = pause
        self.hub.scheduler.loop.call_later(seconds, setattr, self, "behind", 0.0)

    def count_refusal(self, error: HttpError, request: Request) -> None:
        """For a request that has named its app."""
        assert request.owner
        channels = mistakes.channels_named(request.target, request.body)
        request.owner.count_refusal(error.cause, str(error), channels, self.proxies.client_address(request))

    def check_load(self, app: AppState, work: Shed) -> None:
        if self.shedding.level(app.share) >= work:
            raise HttpError(503, "overloaded", f"the server is overloaded and sheds {work.name.lower()}", 2)

    async def wait_for_turn(self, app: AppState) -> None:
        """For a request that was read in its address's time, and may not go on in its tenant's just now."""
        if self._requests.over and self._requests.largest() is app.share:
            raise HttpError(503, "inbox_budget", "too many of this account's requests are waiting", 1)
        await self.turns.next_round(app)
        if self.hub.scheduler.holds_up_a_pause:
            raise refusal_error(PAUSING)

    async def check_rates(self, app: AppState, action: str, request: Request) -> None:
        checks: Sequence[Check] = app.policy.rates[action]
        if rate := app.policy.settings.address_rate:
            key = f"address:{app.id}:{self.proxies.client_address(request)}"
            checks = (*checks, Check(key, rate, app.policy.owner))
        if checks and not self.behind:
            verdict: Verdict = await result_of(partial(self.hub.broker.limiter.take, checks, app_id=app.id))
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
