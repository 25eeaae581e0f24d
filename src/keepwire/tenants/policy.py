"""The one place that decides whether an app may act."""

import math
import sys
from datetime import UTC, datetime, time, timedelta
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from keepwire.limits.bucket import Bucket
from keepwire.limits.rate import Check, Rate
from keepwire.protocol.inbound import Rewind, rewind
from keepwire.protocol.patterns import matches
from keepwire.settings.tenancy import Account, App, ChannelRule, Plan, WhenSlow

_NO_PLAN = Plan.model_construct(name="none")
_DAY = 86400
# A plan's setting that stands in for an app's of the same name, and caps one that the app has itself.
CAPS = ("max_event_size", "intake_rate", "max_tokens", "max_queries", "max_query_range", "query_timeout")


class Action(Enum):
    STAY = "stay"  # Keep a connection that is already open.
    CONNECT = "connect"
    PUBLISH = "publish"
    READ = "read"
    TELEMETRY = "telemetry"


_CONNECT = Action.CONNECT  # Looking a member up is slow, and every publish would do it.


class Refusal(NamedTuple):
    """`cause` is a stable name for counters. A refusal without `retry_after` does not end by itself."""

    cause: str
    message: str
    status: int
    retry_after: float | None = None


class Rule(NamedTuple):
    """How one channel behaves, after the app's rules and the plan's caps."""

    when_slow: WhenSlow
    history: int
    history_age: float
    rewind: Rewind = Rewind()  # For a subscribe that names none.
    cache_by_name: bool = False


class AccountQuota:
    """An account's limits, and what its apps have used of them together."""

    __slots__ = (
        "account",
        "connections",
        "cut_off_at",
        "elsewhere",
        "expires_at",
        "identity",
        "messages_today",
        "plan",
    )

    def __init__(self, account: Account | None = None, plan: Plan | None = None) -> None:
        self.connections = 0  # In the whole cluster.
        self.elsewhere = 0  # Those of them on other nodes.
        self.messages_today = 0
        self.update(account, plan)

    def update(self, account: Account | None, plan: Plan | None) -> None:
        self.account = account
        self.identity = account.identity if account else ""
        self.plan = plan or _NO_PLAN
        self.expires_at = self.cut_off_at = math.inf
        if account and account.expires:
            last_day = datetime.combine(account.expires, time(), UTC)
            self.expires_at = last_day.timestamp() + timedelta(days=1).total_seconds()
            self.cut_off_at = self.expires_at + account.grace


class AppPolicy:
    """An app and its account. The object outlives changes to either, so connections may keep it."""

    def __init__(self, app: App, quota: AccountQuota, stored: bool) -> None:
        self.identity = app.identity  # All that the app keeps is under this. Its id only finds it.
        self.connections = 0  # In the whole cluster.
        self.elsewhere = 0  # Those of them on other nodes.
        self.messages = 0  # Since the meter last took them.
        self.quota = quota
        self.update(app, quota, stored)

    def update(self, app: App, quota: AccountQuota, stored: bool) -> None:
        self.quota.connections -= self.connections - self.elsewhere
        quota.connections += self.connections - self.elsewhere
        self.quota, self.stored = quota, stored
        self.settings = app = under_plan(app, quota.plan)
        plan, account = quota.plan, quota.identity
        # Whose share of the worker's time and memory the app uses.
        self.owner = f"account:{account}" if account else f"app:{self.identity}"
        when_slow = {app.when_slow, *(rule.when_slow for rule in app.channels)}
        self.blocks, self.may_drop = "block" in when_slow, not when_slow.isdisjoint(("drop", "latest"))
        self.history_size = min(app.max_history_size, plan.max_history_size or app.max_history_size)
        most = sys.maxsize if plan.max_history is None else plan.max_history
        self.rules = [(rule.match, _as_rule(rule, app, most)) for rule in app.channels]
        self.history_rules = repr([(pattern, rule.history > 0) for pattern, rule in self.rules])
        self._other_channels = Rule(app.when_slow, 0, 0)
        self._matcher = _Matcher(self.rules)
        self.frames = Bucket(app.frame_rate.limit / app.frame_rate.seconds, app.frame_burst)
        self.rates: dict[str, tuple[Check, ...]] = {}
        for action in ("connect", "publish", "read"):
            owners = ((f"app:{self.identity}", app), (f"account:{account}", plan))
            rates = ((owner, getattr(limits, f"{action}_rate")) for owner, limits in owners)
            self.rates[action] = tuple(Check(f"{action}:{owner}", rate) for owner, rate in rates if rate)
        self.has_rates = app.address_rate is not None or any(self.rates.values())
        self.has_connection_quota = app.max_connections is not None or plan.max_connections is not None

    def is_of(self, app: App) -> bool:
        """Whether an update with it, under the same plan, would change nothing."""
        capped = under_plan(app, self.quota.plan)
        return self.settings is app if capped is app else self.settings == capped

    def refusal(self, action: Action, now: float) -> Refusal | None:
        """Why the app may not act at `now`, in Unix seconds. Rates are for a `Limiter`: see `rates`."""
        app, quota = self.settings, self.quota
        if not app.enabled:
            return Refusal("app_disabled", "this app is disabled", 403)
        if account := quota.account:
            if account.suspended:
                return Refusal("account_suspended", "this app's account is suspended", 403, 60)
            if now >= quota.cut_off_at:
                return Refusal("plan_expired", f"this app's plan expired on {account.expires}", 403, 60)
            allowance = quota.plan.messages_per_day
            if action is Action.PUBLISH and allowance is not None and quota.messages_today >= allowance:
                message = f"the plan's {allowance} messages a day are used up until 00:00 UTC"
                return Refusal("message_quota", message, 429, _DAY - now % _DAY)
        if action is _CONNECT:
            if app.max_connections is not None and self.connections >= app.max_connections:
                message = f"this app has all of its {app.max_connections} connections"
                return Refusal("app_connections", message, 429, 15)
            allowance = quota.plan.max_connections
            if allowance is not None and quota.connections >= allowance:
                return Refusal("plan_connections", f"the plan's {allowance} connections are in use", 429, 15)
        return None

    def count_connections(self, change: int) -> None:
        self.connections += change
        self.quota.connections += change

    def count_elsewhere(self, of_app: int, of_account: int = 0) -> None:
        self.connections += of_app - self.elsewhere
        self.quota.connections += of_account - self.quota.elsewhere
        self.elsewhere, self.quota.elsewhere = of_app, of_account

    def count_messages(self, count: int) -> None:
        """A message is an event published to a channel, or its delivery to one socket."""
        self.messages += count
        self.quota.messages_today += count

    def secrets(self, now: float) -> tuple[str, ...]:
        """The secrets that may sign: the current one first, then one that is being rotated out."""
        app = self.settings
        until = app.previous_secret_until
        if app.previous_secret and (until is None or now < until.timestamp()):
            return app.secret, app.previous_secret
        return (app.secret,)

    def rule(self, channel: str) -> Rule:
        return (_first_match(self._matcher, channel) if self.rules else None) or self._other_channels


def _generosity(limit: float | Rate) -> float:
    return limit.limit / limit.seconds if isinstance(limit, Rate) else limit


def under_plan(app: App, plan: Plan) -> App:
    changes = {}
    for name in CAPS:
        if (cap := getattr(plan, name)) is not None:
            own = getattr(app, name) if name in app.model_fields_set else None
            changes[name] = cap if own is None else min(own, cap, key=_generosity)
    return app.model_copy(update=changes) if changes else app


def _as_rule(rule: ChannelRule, app: App, max_history: int) -> Rule:
    when_slow, history = rule.when_slow or app.when_slow, min(rule.history, max_history)
    return Rule(when_slow, history, rule.history_age, rewind(rule.rewind), rule.cache_by_name)


class _Matcher:
    """Stands for one version of an app's rules in the cache, which hashes it by identity."""

    def __init__(self, rules: list[tuple[str, Rule]]) -> None:
        self.rules = rules


@lru_cache(maxsize=4096)
def _first_match(matcher: _Matcher, channel: str) -> Rule | None:
    return next((rule for pattern, rule in matcher.rules if matches(pattern, channel)), None)
