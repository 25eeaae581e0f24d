"""The series of which there are some for each app or account, in Prometheus's text format.

They are written here, a family at a time, because prometheus_client takes seconds over those of 10,000 apps.
"""

import sys
import time
from collections.abc import Iterable, Iterator
from itertools import chain

from keepwire.tenants.standing import Standing, state_of
from keepwire.tools.console.workers import Json

Series = Iterable[tuple[str, float]]  # Labels, as they stand between the braces, and the value.

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_GAUGES = ("connections", "authenticated_connections", "users", "history_bytes")
_BY_LABEL = {"refusals": "cause", "webhooks": "outcome"}


def of_apps(workers: dict[str, Json]) -> Iterator[str]:
    """By worker, not summed: one worker's restart would make a sum look like a reset of all."""
    apps = [
        (_label("app_id", app["app_id"]), _label("worker", worker), app)
        for worker, answer in workers.items()
        for app in answer.get("apps", ())
    ]
    labels = [f"{app_id},{worker}" for app_id, worker, _ in apps]
    for name in _GAUGES:
        yield _family(name, _meaning(name), zip(labels, [app[name] for *_, app in apps], strict=True))
    for part, suffix in (("occupancy", ""), ("counters", "_total")):
        tables = [app[part] for *_, app in apps]
        for name in dict.fromkeys(chain.from_iterable(tables)):
            series = ((own, table[name]) for own, table in zip(labels, tables, strict=True) if name in table)
            yield _family(name + suffix, _meaning(name), series)
    for part, label in _BY_LABEL.items():
        kinds = {key: _label(label, key) for key in set(chain.from_iterable(app[part] for *_, app in apps))}
        series = (
            (f"{app_id},{kinds[key]},{worker}", value)
            for app_id, worker, app in apps
            for key, value in app[part].items()
        )
        yield _family(f"{part}_total", f"The app's {part}, by {label}", series)


def of_accounts(standings: Iterable[Standing]) -> Iterator[str]:
    now = time.time()
    owners = [
        (_label("account", each.terms.account.name if each.terms.account else ""), each) for each in standings
    ]
    states = (
        (f'{own},state="{state_of(each.terms.account, now)}"', 1)
        for own, each in owners
        if each.terms.account
    )
    yield _family("account_state", "The state that the account is in", states)
    dated = [(own, each.terms) for own, each in owners if each.terms.account and each.terms.account.expires]
    for name, meaning, moment in (
        ("expiry", "When it expires", "expires_at"),
        ("cut_off", "When grace ends", "cut_off_at"),
    ):
        yield _family(
            f"account_{name}_timestamp_seconds",
            meaning,
            ((own, getattr(terms, moment)) for own, terms in dated),
        )
    quotas = [
        (f'{own},{_label("app_id", quota.app or "")},quota="{quota.name}"', quota)
        for own, each in owners
        for quota in each.quotas
    ]
    yield _family("quota_used", "What is used of a quota", ((own, quota.used) for own, quota in quotas))
    yield _family(
        "quota_limit", "A quota's limit", ((own, min(quota.limit, sys.maxsize)) for own, quota in quotas)
    )


def _family(name: str, meaning: str, series: Series) -> str:
    name, kind = f"keepwire_{name}", "counter" if name.endswith("_total") else "gauge"
    lines = "".join([f"{name}{{{labels}}} {float(value) if value else '0.0'}\n" for labels, value in series])
    return lines and f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n{lines}"


def _label(name: str, value: str) -> str:
    return f'{name}="{value.translate(_ESCAPES)}"'


def _meaning(name: str) -> str:
    return f"The app's {name.replace('_', ' ')}"
