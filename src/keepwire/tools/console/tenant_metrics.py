"""The series of which there are some for each app or account, in Prometheus's text format."""

import sys
import time
from collections.abc import Iterable, Iterator
from itertools import chain

from keepwire.tenants.standing import Standing, state_of
from keepwire.tools.console.exposition import family, label
from keepwire.tools.console.workers import Json

_GAUGES = ("connections", "authenticated_connections", "users", "history_bytes")
_BY_LABEL = {"refusals": "cause", "webhooks": "outcome"}


def of_apps(workers: dict[str, Json]) -> Iterator[str]:
    """By worker, not summed: one worker's restart would make a sum look like a reset of all."""
    apps = [
        (label("app_id", app["app_id"]), label("worker", worker), app)
        for worker, answer in workers.items()
        for app in answer.get("apps", ())
    ]
    labels = [f"{app_id},{worker}" for app_id, worker, _ in apps]
    for name in _GAUGES:
        yield family(name, _meaning(name), zip(labels, [app[name] for *_, app in apps], strict=True))
    for part, suffix in (("occupancy", ""), ("counters", "_total")):
        tables = [app[part] for *_, app in apps]
        for name in dict.fromkeys(chain.from_iterable(tables)):
            series = ((own, table[name]) for own, table in zip(labels, tables, strict=True) if name in table)
            yield family(name + suffix, _meaning(name), series)
    for part, by in _BY_LABEL.items():
        kinds = {key: label(by, key) for key in set(chain.from_iterable(app[part] for *_, app in apps))}
        series = (
            (f"{app_id},{kinds[key]},{worker}", value)
            for app_id, worker, app in apps
            for key, value in app[part].items()
        )
        yield family(f"{part}_total", f"The app's {part}, by {by}", series)


def of_accounts(standings: Iterable[Standing]) -> Iterator[str]:
    now = time.time()
    owners = [
        (label("account", each.terms.account.name if each.terms.account else ""), each) for each in standings
    ]
    states = (
        (f'{own},state="{state_of(each.terms.account, now)}"', 1)
        for own, each in owners
        if each.terms.account
    )
    yield family("account_state", "The state that the account is in", states)
    dated = [(own, each.terms) for own, each in owners if each.terms.account and each.terms.account.expires]
    for name, meaning, moment in (
        ("expiry", "When it expires", "expires_at"),
        ("cut_off", "When grace ends", "cut_off_at"),
    ):
        yield family(
            f"account_{name}_timestamp_seconds",
            meaning,
            ((own, getattr(terms, moment)) for own, terms in dated),
        )
    quotas = [
        (f'{own},{label("app_id", quota.app or "")},quota="{quota.name}"', quota)
        for own, each in owners
        for quota in each.quotas
    ]
    yield family("quota_used", "What is used of a quota", ((own, quota.used) for own, quota in quotas))
    yield family(
        "quota_limit", "A quota's limit", ((own, min(quota.limit, sys.maxsize)) for own, quota in quotas)
    )


def _meaning(name: str) -> str:
    return f"The app's {name.replace('_', ' ')}"
