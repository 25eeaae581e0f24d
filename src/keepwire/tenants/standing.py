"""Where each account stands: its state, what it has used today, and how near that is to its limits."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple
from urllib.parse import quote

from keepwire.settings.intake import DAILY_BUDGETS
from keepwire.settings.server import Settings
from keepwire.settings.tenancy import Account, App, Plan
from keepwire.tenants import usage
from keepwire.tenants.directory import Directory
from keepwire.tenants.meter import MESSAGES, day_of
from keepwire.tenants.policy import AccountQuota
from keepwire.tenants.roster import Roster
from keepwire.tenants.tables import Tables

State = Literal["active", "grace", "expired", "suspended"]
CONNECTIONS = "max_connections"
# A setting of a plan or of an app, and the metric of usage that it limits in a day.
DAILY = {"messages_per_day": MESSAGES} | {setting: metric for metric, setting in DAILY_BUDGETS.items()}
_LAST_MOMENT = datetime(9999, 12, 31, tzinfo=UTC).timestamp()


class Quota(NamedTuple):
    name: str  # The setting that gives the limit.
    used: int
    limit: int
    app: str | None = None  # The id, if the limit is one app's own.


@dataclass
class Standing:
    terms: AccountQuota  # Without an account, for an app that has none.
    apps: list[str] = field(default_factory=list)
    connections: int | None = None
    today: Counter[str] = field(default_factory=Counter)
    quotas: list[Quota] = field(default_factory=list)


class Live(NamedTuple):
    """What only running processes know, by the app's identity."""

    connections: Mapping[str, int] | None = None
    quotas: Iterable[tuple[str, str, int, int]] = ()  # Or by owner. With the name, the use and the limit.


def state_of(account: Account, now: float) -> State:
    terms = AccountQuota(account)
    if account.suspended:
        return "suspended"
    return "active" if now < terms.expires_at else "grace" if now < terms.cut_off_at else "expired"


def grace_end(account: Account) -> datetime | None:
    """When the account's clients are cut off."""
    if account.expires is None:
        return None
    return datetime.fromtimestamp(min(AccountQuota(account).cut_off_at, _LAST_MOMENT), UTC)


def billing_url(settings: Settings, account: Account) -> str | None:
    return settings.billing_url and settings.billing_url.replace("{account}", quote(account.name, safe=""))


class Standings:
    """Follows the roster as a worker does, so a reading parses only the entries that have changed."""

    def __init__(self, settings: Settings, tables: Tables) -> None:
        self._tables = tables
        self._directory = Directory(settings)
        self._roster = Roster(settings, self._directory)
        self._lock = threading.Lock()

    def account_of(self, app_identity: str) -> str | None:
        """Its identity, as of the last reading."""
        policy = self._directory.by_identity.get(app_identity)
        return policy.quota.identity or None if policy else None

    def read(self, now: float, live: Live, only: Account | None = None) -> dict[str, Standing]:
        """By owner, as `AppPolicy.owner` has it. Blocks, and raises StoreError."""
        of_app: defaultdict[str, Counter[str]] = defaultdict(Counter)
        of_account: defaultdict[str, Counter[str]] = defaultdict(Counter)
        totals = usage.totals(self._tables, day_of(now), only.identity if only else None)
        for (metric, account, app), amount in totals:
            of_app[app][metric] += amount
            of_account[account][metric] += amount
        further = defaultdict(list)
        for identity, *quota in live.quotas:
            further[identity].append(quota)

        with self._lock:
            self._roster.refresh()
            found = {
                f"account:{terms.identity}": Standing(terms, today=of_account[terms.identity])
                for name, terms in self._directory.quotas.items()
                if only is None or name == only.name
            }
            counts = Counter[str]()
            for policy in self._directory:
                if only is None or policy.owner in found:
                    settings = policy.settings
                    connections = (
                        None if live.connections is None else live.connections.get(policy.identity, 0)
                    )
                    standing = found.get(policy.owner) or found.setdefault(
                        policy.owner, Standing(policy.quota)
                    )
                    standing.apps.append(settings.id)
                    standing.quotas += _quotas(settings, of_app[policy.identity], connections, settings.id)
                    standing.quotas += (
                        Quota._make((*each, settings.id)) for each in further[policy.identity]
                    )
                    counts[policy.owner] += connections or 0
        for owner, standing in found.items():
            standing.quotas += (
                Quota._make((*each, None)) for each in further[owner] if standing.terms.account
            )
            standing.connections = None if live.connections is None else counts[owner]
            standing.quotas[:0] = _quotas(standing.terms.plan, standing.today, standing.connections, None)
        return found


def _quotas(
    limits: App | Plan, today: Counter[str], connections: int | None, app: str | None
) -> Iterator[Quota]:
    if connections is not None and limits.max_connections is not None:
        yield Quota(CONNECTIONS, connections, limits.max_connections, app)
    for name, metric in DAILY.items():
        if (limit := vars(limits).get(name)) is not None:
            yield Quota(name, today[metric], limit, app)
