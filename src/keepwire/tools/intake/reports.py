"""What the console is told."""

import asyncio
import math
import time
from typing import Any

import msgspec

from keepwire.settings.intake import DAILY_BUDGETS, TOKEN_SETTINGS, token_id
from keepwire.settings.tenancy import App
from keepwire.tenants.policy import AppPolicy
from keepwire.tools.intake import rules
from keepwire.tools.intake.budgets import DailyBudgets, Room
from keepwire.tools.intake.ledger import Ledger

Json = dict[str, Any]
_TOP = 20


def counts(ledger: Ledger) -> Json:
    families: Json = {"taken": {}, "left_out": {}, "refusals": {}, "refused_bytes": {}}
    for (family, name), value in sorted(ledger.counts.items()):
        families.setdefault(family, {})[name] = value
    return families


def tokens_of(app: App) -> dict[str, str]:
    """Each one's kind, by its id."""
    return {
        token_id(digest): kind for kind, setting in TOKEN_SETTINGS.items() for digest in getattr(app, setting)
    }


def summary(policy: AppPolicy, ledger: Ledger) -> Json:
    figures: Json = {"app_id": policy.settings.id, "samples_per_second": round(ledger.samples_a_second(), 2)}
    for tracker, room in zip(
        ledger.trackers, (Room.for_series(policy), Room.for_streams(policy)), strict=True
    ):
        names = "active_{}", "new_{}_today", "max_{}", "max_new_{}"
        values = *tracker.figures, room.active, room.new_a_day
        figures |= {name.format(tracker.kind): value for name, value in zip(names, values, strict=True)}
    agents = _agents(policy.settings, ledger)
    return figures | counts(ledger) | {"quiet_after": policy.settings.quiet_after, "agents": agents}


def quotas(policy: AppPolicy, ledger: Ledger) -> list[tuple[str, int, int]]:
    """The app's own that are in use, as the setting, what is used and the limit. Usage shows the others."""
    app, plan = policy.settings, policy.quota.plan
    series, streams = Room.for_series(policy), Room.for_streams(policy)
    (active_series, new_series), (active_streams, new_streams) = ledger.series.figures, ledger.streams.figures
    found = [("max_series", active_series, series.active), ("max_new_series", new_series, series.new_a_day)]
    if streams.active != plan.max_streams:
        found.append(("max_streams", active_streams, streams.active))
    if app.max_new_streams is None and plan.max_new_streams is None:
        found.append(("max_new_streams", new_streams, streams.new_a_day))
    return [quota for quota in found if quota[1]]


def _agents(app: App, ledger: Ledger) -> list[Json]:
    """The tokens that have been used."""
    now, found = time.time(), []
    for token, kind in tokens_of(app).items():
        if agent := ledger.agents.get(token):
            requests, refusals = agent.rates(now)
            found.append(
                {
                    "id": token,
                    "kind": kind,
                    "name": app.token_names.get(token),
                    "state": agent.state(now, app.quiet_after if kind == "write" else math.inf),
                    "program": agent.program,
                    "last_used": agent.last_used,
                    "last_heartbeat": agent.last_heartbeat,
                    "last_refusal": msgspec.to_builtins(agent.last_refusal),
                    "requests_per_minute": round(requests, 1),
                    "refusals_per_minute": round(refusals, 1),
                }
            )
    return found


async def detail(policy: AppPolicy, ledger: Ledger, daily: DailyBudgets, streams_of_account: int) -> Json:
    series, streams, plan = ledger.series, ledger.streams, policy.quota.plan
    of_account = {metric: daily.of_account(policy, metric)._asdict() for metric in DAILY_BUDGETS}
    of_account["active_streams"] = {"used": streams_of_account, "limit": plan.max_streams}
    return summary(policy, ledger) | {
        "today": {metric: daily.of_app(policy, metric)._asdict() for metric in DAILY_BUDGETS},
        "account": of_account if policy.quota.account else None,
        "examples": msgspec.to_builtins(ledger.examples),
        "metrics": [
            {"name": name, "series": size} for name, size in series.known.by_metric().most_common(_TOP)
        ],
        "labels": [{"name": name, "values": values} for name, values in series.churn.fastest(_TOP)],
        "stream_fields": [{"name": name, "values": values} for name, values in streams.churn.fastest(_TOP)],
        "unusable_rules": await asyncio.to_thread(rules.unusable, policy.settings.drop_metrics),
    }


async def preview(ledger: Ledger, rule: str) -> Json:
    """What a drop rule would save."""
    sizes = ledger.series.known.by_metric()
    names = await asyncio.to_thread(rules.dropped, (rule,), sizes)
    dropped = [(name, size) for name, size in sizes.most_common() if name in names]
    return {
        "usable": not rules.unusable((rule,)),
        "series": sum(size for _, size in dropped),
        "of": sizes.total(),
        "metrics": [{"name": name, "series": size} for name, size in dropped[:_TOP]],
    }
