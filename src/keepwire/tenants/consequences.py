"""What a change would cut off or delete, in sentences for whoever is about to make it."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC
from itertools import islice, product
from typing import NamedTuple

from keepwire.protocol.patterns import matches, origin_allowed
from keepwire.settings.tenancy import Account, App, Plan
from keepwire.tenants.errors import Harmful, Stale
from keepwire.tenants.policy import AccountQuota, AppPolicy
from keepwire.tenants.standing import DAILY, state_of

_MOST_TOLD = 10
_MOST_OVERLAPS = 200
_LIMITS = {
    "max_connections": "connections",
    **{name: f"{DAILY[name].replace('_', ' ')} a day" for name in DAILY},
}


class Care(NamedTuple):
    """What the maker of a change wants checked first."""

    versions: frozenset[str] | None = None  # The entry must still be as one of these.
    ask: bool = False  # Refuse a change that has consequences, and name them.
    tell: Callable[[str], None] | None = None

    def check_version(self, entry: App | Account | Plan) -> None:
        if self.versions is not None and version_of(entry) not in self.versions:
            raise Stale(f"the {type(entry).__name__.lower()} has been changed since you read it")

    def check(self, consequences: Iterable[str]) -> None:
        found = list(dict.fromkeys(consequences)) if self.ask or self.tell else []
        if len(found) > _MOST_TOLD:
            found[_MOST_TOLD:] = [f"And {len(found) - _MOST_TOLD} more."]
        if found and self.ask:
            raise Harmful(*(("", text) for text in found))
        if self.tell:
            for text in found:
                self.tell(text)


CARELESS = Care()


def version_of(entry: App | Account | Plan) -> str:
    return hashlib.sha256(entry.model_dump_json().encode()).hexdigest()[:24]


def of_app(before: AppPolicy, after: AppPolicy) -> Iterator[str]:
    old, new = before.settings, after.settings
    if old.enabled and not new.enabled:
        yield "The app's sockets are closed, and its clients are told not to return."
    if old.identity != new.identity:
        yield "The app starts anew: its sockets are closed, and its history and usage are no longer its own."
    if (old.key, old.secret) != (new.key, new.secret):
        yield "Clients and back ends that have the old key or secret are refused."
    if new.allowed_origins and not old.allowed_origins:
        yield f"Pages from any origin but {', '.join(new.allowed_origins)} can no longer connect."
    elif new.allowed_origins and (
        gone := [each for each in old.allowed_origins if not _still_allowed(each, new)]
    ):
        yield f"Pages from {', '.join(gone)} can no longer connect."
    if _is_lower(old.auth_deadline, new.auth_deadline):
        yield f"Sockets that have not authenticated within {new.auth_deadline:g} s are closed."
    yield from _of_limits(old, new, "The app")
    if before.quota.identity != after.quota.identity:
        yield from _of_state(before.quota, after.quota)
    yield from _of_policy(before, after, "")
    if old.channels != new.channels:
        yield from _of_order([rule.match for rule in new.channels], [rule.match for rule in old.channels])


def of_terms(before: AccountQuota, after: AccountQuota, apps: Iterable[App]) -> Iterator[str]:
    """Of a change to an account, or to its plan."""
    yield from _of_state(before, after)
    if before.plan != after.plan:
        yield from _of_limits(before.plan, after.plan, "An account")
        for app in apps:
            old, new = (AppPolicy(app, terms, stored=True) for terms in (before, after))
            yield from _of_policy(old, new, f" of {app.name or app.id}")


def of_renewal(before: Account, after: Account) -> Iterator[str]:
    if before.expires is None:
        yield f"This account had no expiry. With this renewal it expires after {after.expires}."
    elif after.expires and after.expires < before.expires:
        yield f"This renewal brings the expiry forward, from {before.expires} to {after.expires}."


def of_rotation(before: App, overlap: float) -> Iterator[str]:
    if len(AppPolicy(before, AccountQuota(), stored=True).secrets(time.time())) > 1:
        until = before.previous_secret_until
        term = f" It was to work until {until.astimezone(UTC):%Y-%m-%d %H:%M} UTC." if until else ""
        yield f"The secret from before the last rotation stops working now.{term}"
    if not overlap:
        yield "Back ends that have the present secret are refused from now on."


def _of_state(before: AccountQuota, after: AccountQuota) -> Iterator[str]:
    if (account := after.account) is None:
        return
    now = time.time()
    old, new = state_of(before.account, now) if before.account else "active", state_of(account, now)
    if new == "suspended" and old in ("active", "grace"):
        yield f"{account.name} is then suspended: its sockets are closed, and its requests refused."
    elif new == "expired" and old in ("active", "grace"):
        yield f"{account.name} is then past its grace (paid until {account.expires}): its sockets are closed."
    elif new == "grace" and after.cut_off_at < before.cut_off_at:
        ends = time.strftime("%Y-%m-%d %H:%M", time.gmtime(after.cut_off_at))
        yield f"{account.name} is then past its expiry ({account.expires}), and is cut off on {ends} UTC."


def _of_limits(old: App | Plan, new: App | Plan, who: str) -> Iterator[str]:
    for name, what in _LIMITS.items():
        if _is_lower(vars(old).get(name), limit := vars(new).get(name)):
            yield f"{who} is refused whatever goes beyond {limit:,} {what}."


def _of_policy(before: AppPolicy, after: AppPolicy, whose: str) -> Iterator[str]:
    if (size := after.settings.max_event_size) < before.settings.max_event_size:
        yield f"Events of over {size:,} bytes are refused."
    if after.history_size < before.history_size and any(rule.history for _, rule in before.rules):
        yield f"History{whose} beyond {after.history_size:,} bytes is deleted."
    for channels in _probes(before, after):
        old, new = before.rule(channels), after.rule(channels)
        if old.history and not new.history:
            kept = [each for each, _ in after.rules if matches(channels, each) and after.rule(each).history]
            but = f", except that of {', '.join(kept)}" if kept else ""
            yield f"All history of the channels {channels}{whose} is deleted{but}."
        elif new.history < old.history:
            yield f"History of the channels {channels}{whose} is cut to the last {new.history:,} events."
        elif old.history and new.history_age < old.history_age:
            yield f"History of the channels {channels}{whose} is cut to the last {new.history_age:,.0f} s."


def _of_order(patterns: list[str], earlier: list[str]) -> Iterator[str]:
    """A rule that is added goes last, where a wider one may hide it."""
    for at, pattern in enumerate(patterns):
        if patterns.count(pattern) > earlier.count(pattern):
            for wider in islice((each for each in patterns[:at] if matches(each, pattern)), 1):
                yield f"The rule for {pattern} never applies, since {wider} comes before it."


def _probes(before: AppPolicy, after: AppPolicy) -> Iterable[str]:
    """Patterns to try as names. Only a star matches a star, so each stands for all that it matches."""
    old, new = ([pattern for pattern, _ in policy.rules] for policy in (before, after))
    overlaps = (_overlap(*pair) for pair in islice(product(old, new if new != old else ()), _MOST_OVERLAPS))
    return dict.fromkeys([*old, *new, *filter(None, overlaps)])


def _overlap(one: str, other: str) -> str | None:
    if "*" not in one or "*" not in other or matches(one, other) or matches(other, one):
        return None
    (start, *middle, end), (other_start, *other_middle, other_end) = one.split("*"), other.split("*")
    both = "*".join([max(start, other_start, key=len), *middle, *other_middle, max(end, other_end, key=len)])
    return both if matches(one, both) and matches(other, both) else None


def _still_allowed(pattern: str, app: App) -> bool:
    origins = [pattern] if "://" in pattern else [f"http://{pattern}", f"https://{pattern}"]
    return pattern in app.allowed_origins or all(
        origin_allowed(app.allowed_origins, each) for each in origins
    )


def _is_lower(old: float | None, new: float | None) -> bool:
    return new is not None and (old is None or new < old)
