"""Who uses the worker's time and memory, and whose work is shed."""

from collections import deque
from heapq import nlargest
from time import monotonic
from typing import Any

from keepwire.hub.state import AppState
from keepwire.limits.budget import Budget
from keepwire.logs import log
from keepwire.net.share import Share
from keepwire.net.stream import StreamTable
from keepwire.pusher.gateway import Gateway
from keepwire.settings.identity import name_in
from keepwire.webhooks.service import Webhooks

_RECENT_TICKS = 100
_MARK_EVERY = 5.0  # Recent use is counted from the last mark but one.
_SHOWN = 50  # Tenants by recent time, and as many by memory. There may be thousands.
_UNUSED = 0.0, 0.0


class Shares:
    def __init__(self, gateway: Gateway, streams: StreamTable, webhooks: Webhooks) -> None:
        self._hub, self._scheduler, self._shedding = gateway.hub, gateway.hub.scheduler, gateway.shedding
        self._streams, self._webhooks, self._total = streams, webhooks, gateway.settings.memory.total
        self._lags: deque[float] = deque([0.0], maxlen=_RECENT_TICKS)
        # When, and each share's `seconds` and `waited` then.
        self._marks: deque[tuple[float, dict[Share, tuple[float, float]]]] = deque(maxlen=2)

    @property
    def loop_lag(self) -> float:
        return max(0.0, *self._lags)

    @property
    def memory_in_use(self) -> int:
        return sum(budget.used for budget in self._budgets().values())

    def observe_load(self, loop_lag: float, now: float) -> None:
        shedding, tenants = self._shedding, self._scheduler.tenants
        lags = {share: share.lag(now) for share in self._scheduler.with_work() if share.name in tenants}
        before, everyone = (
            {share: shedding.level(share) for share in shedding.tenants},
            shedding.everyone.level,
        )
        self._lags.append(loop_lag)
        if not self._marks or now >= self._marks[-1][0] + _MARK_EVERY:
            shares = self._scheduler.own, *self._scheduler.anonymous, *tenants.values()
            self._marks.append((now, {share: (share.seconds, share.waited) for share in shares}))
        shedding.observe(loop_lag, lags, now)
        if shedding.everyone.level != everyone:
            log.warning(
                "overload has changed", shedding=shedding.everyone.level.name.lower(), lag=round(loop_lag, 3)
            )
            return
        for share, level in before.items():
            if shedding.level(share) != level:
                log.warning(
                    "overload has changed", shedding=shedding.level(share).name.lower(), tenant=share.name
                )

    def follow_account(self, app: AppState) -> None:
        """Moves an app that has changed its account, once nothing is queued that the move could reorder."""
        if app.share.name != app.policy.owner and app.share.steps is None:
            app.move_to(self._scheduler.share_of(app.policy.owner))
            for client in app.clients.values():
                client.link.move_to(app.policy.owner)

    def forget_unused(self) -> None:
        tenants = self._scheduler.tenants
        for name in tenants.keys() - {app.share.name for app in self._hub.apps.values()}:
            if tenants[name].steps is None and tenants[name] not in self._streams.descriptors.held:
                del tenants[name]

    def report(self) -> dict[str, Any]:
        scheduler, budgets = self._scheduler, self._budgets()
        memory: dict[str, dict[str, int]] = {}
        for part, budget in budgets.items():
            for owner, size in budget.held.items():
                parts = memory.setdefault((owner.name if isinstance(owner, Share) else owner) or "worker", {})
                parts[part] = parts.get(part, 0) + size
        tenants, marked = scheduler.tenants, self._marks[0][1] if self._marks else {}
        shown = {
            *nlargest(
                _SHOWN,
                tenants,
                key=lambda name: tenants[name].seconds - marked.get(tenants[name], _UNUSED)[0],
            ),
            *nlargest(_SHOWN, tenants.keys() & memory.keys(), key=lambda name: sum(memory[name].values())),
            *(share.name for share in self._shedding.tenants if share.name in tenants),
        }
        groups = [
            [scheduler.own],
            scheduler.anonymous,
            *([tenants[name]] for name in sorted(shown)),
        ]
        return {
            "memory_budget": self._total,
            "budgets": {part: {"limit": each.limit, "used": each.used} for part, each in budgets.items()},
            "shares": [self._describe(shares, memory.get(shares[0].name, {})) for shares in groups],
        }

    def _describe(self, shares: list[Share], memory: dict[str, int]) -> dict[str, Any]:
        return {
            "owner": shares[0].name,
            "name": name_in(shares[0].name),
            "seconds": sum(share.seconds for share in shares),
            "waited": sum(share.waited for share in shares),
            "recent": self._recent(shares),
            "shedding": self._shedding.level(shares[0]).name.lower(),
            "descriptors": self._streams.descriptors.held.get(shares[0], 0),
            "memory": memory,
        }

    def _recent(self, shares: list[Share]) -> dict[str, float] | None:
        """Seconds a second, over the last 5 to 10. None until the first tick."""
        if not self._marks:
            return None
        since, marked = self._marks[0]
        span = monotonic() - since
        return {
            "busy": sum(share.seconds - marked.get(share, _UNUSED)[0] for share in shares) / span,
            "waiting": sum(share.waited - marked.get(share, _UNUSED)[1] for share in shares) / span,
        }

    def _budgets(self) -> dict[str, Budget[Any]]:
        streams = self._streams
        return {
            "tables": self._hub.apps.memory,
            "trace": self._hub.apps.traces.budget,
            "outboxes": streams.backlog.budget,
            "requests": streams.unfinished_requests,
            "messages": streams.unfinished_messages,
            **({"tls_records": streams.unfinished_records} if streams.unfinished_records.limit else {}),
            "webhooks": self._webhooks.budget,
            **self._hub.broker.budgets(),
        }
