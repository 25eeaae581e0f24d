"""Decides which series pass: drop rules, then label checks, then the budget.

Only a series that is not yet known is decoded.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import attrgetter
from typing import NamedTuple

import re2  # type: ignore[import-untyped]
from xxhash import xxh3_64_intdigest

from keepwire.settings.intake import Intake
from keepwire.tools.intake import rules
from keepwire.tools.intake.admission import Admission
from keepwire.tools.intake.backends import TENANT_LABEL
from keepwire.tools.intake.budgets import Room
from keepwire.tools.intake.formats import remote_write
from keepwire.tools.intake.formats.remote_write import MAX_NAME, MAX_VALUE, NAME, LabelSets
from keepwire.tools.intake.left_out import LeftOut
from keepwire.tools.intake.tracker import Verdict

InThread = Callable[[Callable[[], set[str]]], Awaitable[set[str]]]

_TENANT_LABEL = TENANT_LABEL.encode()
_find_tenant_label = re2.compile(_TENANT_LABEL).search  # Several times as fast as `in`.
RESERVED = frozenset({_TENANT_LABEL, b"vm_account_id", b"vm_project_id"})
_BETWEEN_PAUSES = 5000
_PARSED_SERIES = 200


class _Shape(NamedTuple):
    """What follows from a series' label names alone."""

    cause: str | None
    place_of_name: int | None


class Gate:
    """Checks one request, part by part."""

    def __init__(
        self, settings: Intake, admission: Admission, left_out: LeftOut, in_thread: InThread
    ) -> None:
        self.passed = bytearray()  # A flag for each series so far.
        self._settings = settings
        self._admission = admission
        self._left_out = left_out
        self._in_thread = in_thread
        self._tracker = admission.tracker
        self._rules = admission.policy.settings.drop_metrics

    async def catch_up(self) -> None:
        """Bring the known series up to date with the other nodes and with the app's drop rules."""
        admission, tracker = self._admission, self._tracker
        await admission.catch_up()
        if admission.ledger.rules != self._rules:
            admission.ledger.rules = self._rules
            tracker.forget_verdicts()
            gone = tracker.known.forget(await self._dropped(list(tracker.known.by_metric())))
            if admission.shared:
                await admission.shared.forget(admission.policy, tracker, gone)

    async def filter(self, request: bytes, give_way: Callable[[int], Awaitable[None]]) -> bytes:
        """Returns the same object if every series passes. `give_way` is told the bytes kept meanwhile."""
        limit, seed = self._settings.max_request_items, self._tracker.known.seed
        together, label_sets = remote_write.label_sets(request, limit - len(self.passed), limit)
        ids = list(map(xxh3_64_intdigest, label_sets, repeat(seed)))
        if _find_tenant_label(together):  # Isolation must not rest on a fast hash having no collisions.
            for place, label_set in enumerate(label_sets):
                if _TENANT_LABEL in label_set:
                    strong = hashlib.blake2b(label_set, digest_size=8, key=seed.to_bytes(8))
                    ids[place] = int.from_bytes(strong.digest())
        unknown = await self._admission.unknown(ids)
        causes: dict[int, str] = {}
        for start in range(0, len(unknown), _BETWEEN_PAUSES):
            places = unknown[start : start + _BETWEEN_PAUSES]
            causes |= await self._judge({ids[place]: label_sets[place] for place in places})
            await asyncio.sleep(0)
            await give_way(3 * len(request) + _PARSED_SERIES * len(ids))
        if not causes:
            self.passed += b"\1" * len(ids)
            return request
        outcomes = list(map(causes.get, ids))
        for cause, count in Counter(filter(None, outcomes)).items():
            self._left_out.add(cause, self._written_out(label_sets[outcomes.index(cause)]), count)
        wanted = [cause is None for cause in outcomes]
        self.passed += bytes(wanted)
        return remote_write.only(request, wanted)

    async def _judge(self, unknown: dict[int, bytes]) -> dict[int, str]:
        """Admits those that it can. Returns the cause for each of the others."""
        earlier = self._tracker.verdicts
        verdicts = {each: earlier[each] for each in earlier.keys() & unknown.keys()}
        unseen = (
            {each: labels for each, labels in unknown.items() if each not in verdicts}
            if verdicts
            else unknown
        )
        fresh = dict(zip(unseen, await self._inspect(list(unseen.values())), strict=True)) if unseen else {}
        verdicts = verdicts | fresh if verdicts else fresh
        newcomers = {each: name for each, (cause, name) in verdicts.items() if cause is None}
        causes, _ = await self._admission.admit(newcomers, Room.for_series(self._admission.policy))
        if len(newcomers) < len(verdicts):
            causes |= {each: cause for each, (cause, _) in verdicts.items() if cause}
        self._admission.remember({each: fresh[each] for each in causes if each in fresh})
        return causes

    async def _inspect(self, label_sets: list[bytes]) -> list[Verdict]:
        together = LabelSets(label_sets)
        shapes = together.shapes()
        checked = {shape: self._check_names(shape) for shape in set(shapes)}
        causes, places = zip(*map(checked.__getitem__, shapes), strict=True)
        findings = list(zip(causes, together.values_at(places), strict=True))
        kinds = set(findings)
        metrics = {name: name[:MAX_NAME].decode(errors="replace") for _, name in kinds}
        dropped = await self._dropped(list(metrics.values()))

        def verdict(cause: str | None, name: bytes) -> Verdict:
            if metrics[name] in dropped:
                return Verdict("drop_rule", "")
            if cause := cause or (
                "bad_labels" if not name else "label_too_long" if len(name) > MAX_NAME else None
            ):
                return Verdict(cause, "")
            return Verdict(None, metrics[name])

        distinct = {finding: verdict(*finding) for finding in kinds}
        verdicts = list(map(distinct.__getitem__, findings))
        if max(map(len, label_sets)) > MAX_VALUE:
            verdicts = list(map(self._check_values, label_sets, verdicts))
        if any(map(attrgetter("cause"), verdicts)):
            together = LabelSets(list(compress(label_sets, (cause is None for cause, _ in verdicts))))
        self._admission.note_labels(together.distinct())
        return verdicts

    def _check_names(self, shape: bytes) -> _Shape:
        names = [name for name, _ in remote_write.labels_of(shape, self._settings.max_labels + 1)]
        place = names.index(NAME) if NAME in names else None
        # A back end keeps only so many labels, and the tenant's comes last.
        if len(names) > self._settings.max_labels:
            return _Shape("too_many_labels", place)
        if not RESERVED.isdisjoint(names):
            return _Shape("reserved_label", place)
        if place is None or len(set(names)) < len(names) or b"" in names:
            return _Shape("bad_labels", place)
        return _Shape("label_too_long" if max(map(len, names)) > MAX_NAME else None, place)

    def _check_values(self, label_set: bytes, verdict: Verdict) -> Verdict:
        labels = () if verdict.cause else remote_write.labels_of(label_set, self._settings.max_labels)
        return (
            Verdict("label_too_long", "") if any(len(value) > MAX_VALUE for _, value in labels) else verdict
        )

    async def _dropped(self, metrics: Sequence[str]) -> set[str]:
        return await self._in_thread(partial(rules.dropped, self._rules, metrics)) if self._rules else set()

    def _written_out(self, label_set: bytes) -> bytes:
        pairs = remote_write.labels_of(label_set, 2 * self._settings.max_labels)
        others = b", ".join(b'%b="%b"' % (name[:100], value[:100]) for name, value in pairs if name != NAME)
        return dict(pairs).get(NAME, b"") + (others and b"{%b}" % others)
