"""What the console is told."""

import asyncio
from typing import Any

from keepwire.tenants.policy import AppPolicy
from keepwire.tools.intake.ledger import Budget, Ledger, Rules

Json = dict[str, Any]
_TOP = 20


def counts(ledger: Ledger) -> Json:
    families: Json = {"taken": {}, "left_out": {}, "refusals": {}, "refused_bytes": {}}
    for (family, name), value in sorted(ledger.counts.items()):
        families.setdefault(family, {})[name] = value
    return families


def summary(policy: AppPolicy, ledger: Ledger) -> Json:
    budget = Budget.of(policy)
    active, new_today = ledger.shared or (ledger.series.active, ledger.series.new_today)
    return {
        "app_id": policy.settings.id,
        "samples_per_second": round(ledger.samples_a_second(), 2),
        "active_series": active,
        "max_series": budget.active,
        "new_series_today": new_today,
        "max_new_series": budget.new_a_day,
        **counts(ledger),
    }


def detail(policy: AppPolicy, ledger: Ledger) -> Json:
    return summary(policy, ledger) | {
        "metrics": [
            {"name": name, "series": size} for name, size in ledger.series.by_metric().most_common(_TOP)
        ],
        "labels": [{"name": name, "values": values} for name, values in ledger.churn.fastest(_TOP)],
        "unusable_rules": ledger.rules.unusable,
    }


async def preview(ledger: Ledger, rule: str) -> Json:
    """What a drop rule would save."""
    rules, sizes = Rules((rule,)), ledger.series.by_metric()
    dropped = await asyncio.to_thread(lambda: [item for item in sizes.most_common() if rules.drop(item[0])])
    return {
        "usable": not rules.unusable,
        "series": sum(size for _, size in dropped),
        "of": sizes.total(),
        "metrics": [{"name": name, "series": size} for name, size in dropped[:_TOP]],
    }
