"""Decides which log streams pass: the app's budget, and the one that its account's apps share."""

import asyncio
import sys
from itertools import repeat

import msgspec
from xxhash import xxh3_64_intdigest

from keepwire.tools.intake.admission import Admission
from keepwire.tools.intake.budgets import DailyBudgets, Room
from keepwire.tools.intake.formats import json_text
from keepwire.tools.intake.formats.logs import Lot, Options
from keepwire.tools.intake.left_out import LeftOut

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_LONGEST_NAME = 200
_AT_ONCE = 2000


class StreamGate:
    """Checks one request, lot by lot."""

    def __init__(
        self, admission: Admission, daily: DailyBudgets, options: Options, left_out: LeftOut
    ) -> None:
        self.lines = 0  # That have passed.
        self._admission = admission
        self._daily = daily
        self._options = options
        self._left_out = left_out

    async def filter(self, lot: Lot) -> bytes:
        extra = [
            each for each in sorted(self._options.extra.items()) if each[0] in self._options.stream_fields
        ]
        seed = xxh3_64_intdigest(msgspec.json.encode(extra), self._admission.tracker.known.seed)
        streams = list(dict.fromkeys(lot.streams))
        ids = list(map(xxh3_64_intdigest, streams, repeat(seed)))
        unknown = await self._admission.unknown(ids)
        causes: dict[bytes, str] = {}
        for start in range(0, len(unknown), _AT_ONCE):
            newcomers = {ids[place]: streams[place] for place in unknown[start : start + _AT_ONCE]}
            causes |= {newcomers[each]: cause for each, cause in (await self._admit(newcomers)).items()}
            await asyncio.sleep(0)
        if not causes:
            self.lines += sum(lot.sizes) if lot.sizes else len(lot.streams)
            return lot.joined()
        for stream, size, place in zip(
            lot.streams, lot.sizes or repeat(1), lot.places or repeat(None), strict=False
        ):
            if cause := causes.get(stream):
                self._left_out.add(cause, stream, size, place)
            else:
                self.lines += size
        return lot.joined(stream not in causes for stream in lot.streams)

    async def _admit(self, streams: dict[int, bytes]) -> dict[int, str]:
        names, labels = {}, []
        for each, stream in streams.items():
            fields = json_text.load(_FIELDS, stream)
            names[each] = ", ".join(fields)[:_LONGEST_NAME]
            labels += [(name.encode(), bytes(value)) for name, value in fields.items()]
        self._admission.note_labels(labels)
        causes, new = await self._admission.admit(names, await self._room())
        if new:
            self._daily.meter.add(self._admission.policy, "new_streams", new)
        return causes

    async def _room(self) -> Room:
        policy = self._admission.policy
        spare = [(sys.maxsize, False)]
        if (limit := policy.quota.plan.max_streams) is not None:
            spare.append((limit - await active_streams_of_account(self._admission), False))
        used, limit = self._daily.of_account(policy, "new_streams")
        if limit is not None:
            spare.append((limit - used, True))
        room = Room.for_streams(policy)
        return Room(room.active, room.new_a_day, *min(spare))


async def active_streams_of_account(admission: Admission) -> int:
    policy, shared = admission.policy, admission.shared
    in_cluster = await shared.streams_of_account(policy, admission.tracker) if shared else None
    return admission.ledgers.active_streams_of(policy.owner) if in_cluster is None else in_cluster
