"""Decides which series pass: drop rules, then label checks, then the budget.

Only a series that is not yet known is decoded. What does not pass is left out of a request that still
succeeds, because any refusal would make the agent hold back or discard its known series too.
"""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Iterable
from itertools import repeat
from typing import TYPE_CHECKING

import re2  # type: ignore[import-untyped]
from xxhash import xxh3_64_intdigest

from keepwire.settings.intake import Intake
from keepwire.tenants.policy import AppPolicy
from keepwire.tools.intake import remote_write
from keepwire.tools.intake.backends import TENANT_LABEL
from keepwire.tools.intake.ledger import Budget, Ledger

if TYPE_CHECKING:
    from keepwire.tools.intake.shared import Shared

_TENANT_LABEL = TENANT_LABEL.encode()
_find_tenant_label = re2.compile(_TENANT_LABEL).search  # Several times as fast as `in`.
_RESERVED = frozenset({_TENANT_LABEL, b"vm_account_id", b"vm_project_id"})
_MAX_NAME = 256  # Beyond these VictoriaMetrics cuts a label short, or drops the series without a word.
_MAX_VALUE = 4096
_MAX_VERDICTS = 200_000
_BETWEEN_PAUSES = 500


class Gate:
    """Checks one request, part by part. The caller holds the ledger's `decoding` lock."""

    def __init__(self, settings: Intake, policy: AppPolicy, ledger: Ledger, shared: "Shared | None") -> None:
        self.left_out: Counter[str] = Counter()  # Series, by cause.
        self._settings = settings
        self._policy = policy
        self._ledger = ledger
        self._shared = shared
        self._room = settings.max_request_items
        self._dropped: dict[str, bool] = {}

    async def catch_up(self) -> None:
        """Bring the known series up to date with the other nodes and with the app's drop rules."""
        ledger, app = self._ledger, self._policy.settings
        ledger.series.advance(time.time())
        if self._shared:
            await self._shared.catch_up(app.identity, ledger)
        if ledger.rules.texts != app.drop_metrics:
            ledger.use_rules(app.drop_metrics)
            metrics = await asyncio.to_thread(list, filter(ledger.rules.drop, ledger.series.by_metric()))
            gone = ledger.series.forget(metrics)
            if self._shared:
                await self._shared.forget(app.identity, ledger, gone)

    async def filter(self, request: bytes) -> bytes:
        """Returns the same object if every series passes."""
        together, label_sets = remote_write.label_sets(request, self._room, self._settings.max_request_items)
        self._room -= len(label_sets)
        series = self._ledger.series
        ids = list(map(xxh3_64_intdigest, label_sets, repeat(series.seed)))
        if _find_tenant_label(together):  # Isolation must not rest on a fast hash having no collisions.
            for place, label_set in enumerate(label_sets):
                if _TENANT_LABEL in label_set:
                    strong = hashlib.blake2b(label_set, digest_size=8, key=series.seed.to_bytes(8))
                    ids[place] = int.from_bytes(strong.digest())
        unknown, renewed = series.touch(ids)
        if renewed and self._shared:
            await self._shared.renew(self._policy.identity, self._ledger, renewed)
        causes = await self._judge({ids[place]: label_sets[place] for place in unknown})
        if not causes:
            return request
        self.left_out.update(filter(None, map(causes.get, ids)))
        return remote_write.only(request, [each not in causes for each in ids])

    async def _judge(self, unknown: dict[int, bytes]) -> dict[int, str]:
        """Admits those that it can. Returns the cause for each of the others."""
        ledger, causes, newcomers, decoded = self._ledger, {}, {}, 0
        for series, label_set in unknown.items():
            if cause := ledger.barred.get(series):
                causes[series] = cause
            elif metric := ledger.waiting.get(series):
                newcomers[series] = metric
            else:
                cause, metric = self._inspect(label_set)
                if cause:
                    causes[series] = _remember(ledger.barred, series, cause)
                else:
                    newcomers[series] = metric
                if (decoded := decoded + 1) % _BETWEEN_PAUSES == 0:
                    await asyncio.sleep(0)
        for (series, metric), cause in zip(newcomers.items(), await self._admit(newcomers), strict=True):
            if cause:
                causes[series] = cause
                _remember(ledger.waiting, series, metric)
            else:
                ledger.series.add(series, metric)
        return causes

    def _inspect(self, label_set: bytes) -> tuple[str | None, str]:
        """Returns the cause for which the series can never pass, or else its metric's name."""
        pairs = remote_write.labels_of(label_set, self._settings.max_labels + 1)
        labels = dict(pairs)
        name = labels.get(remote_write.NAME, b"")
        metric = name[:_MAX_NAME].decode(errors="replace")
        if metric not in self._dropped:
            self._dropped[metric] = self._ledger.rules.drop(metric)
        if self._dropped[metric]:
            return "drop_rule", ""
        # A back end keeps only so many labels, and the tenant's comes last.
        if len(pairs) > self._settings.max_labels:
            return "too_many_labels", ""
        if not _RESERVED.isdisjoint(labels):
            return "reserved_label", ""
        if not name or len(labels) < len(pairs) or b"" in labels:
            return "bad_labels", ""
        if len(label_set) > _MAX_NAME and (
            max(len(name), *map(len, labels)) > _MAX_NAME or max(map(len, labels.values())) > _MAX_VALUE
        ):
            return "label_too_long", ""
        self._ledger.churn.note(pairs)
        return None, metric

    async def _admit(self, newcomers: dict[int, str]) -> Iterable[str | None]:
        budget, series = Budget.of(self._policy), self._ledger.series
        if newcomers and self._shared:
            causes = await self._shared.admit(self._policy.identity, self._ledger, list(newcomers), budget)
            if causes is not None:
                return causes
        active_room, daily_room = budget.active - series.active, budget.new_a_day - series.new_today
        room = min(active_room, daily_room)
        cause = "max_series" if active_room == room else "max_new_series"
        return [None if place < room else cause for place in range(len(newcomers))]


def _remember(verdicts: dict[int, str], series: int, verdict: str) -> str:
    if len(verdicts) >= _MAX_VERDICTS:
        verdicts.clear()
    verdicts[series] = verdict
    return verdict
