"""Holds an app's series or streams to their budget, on one node or in a cluster.

Known ones always pass. What does not is left out of a request that still succeeds, because any refusal
would make the agent hold back or discard the known ones too.
"""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from keepwire.tenants.policy import AppPolicy
from keepwire.tools.intake.budgets import Room
from keepwire.tools.intake.churn import weight_of_labels
from keepwire.tools.intake.ledger import Ledger, Ledgers
from keepwire.tools.intake.series import weight_of_ids
from keepwire.tools.intake.tracker import Tracker, Verdict, weight_of_verdicts

if TYPE_CHECKING:
    from keepwire.tools.intake.shared import Shared


@dataclass
class Admission:
    """For one request. The caller holds the ledger's `decoding` lock."""

    policy: AppPolicy
    ledgers: Ledgers
    ledger: Ledger
    tracker: Tracker
    shared: "Shared | None"

    async def catch_up(self) -> None:
        self.tracker.advance(time.time())
        if self.shared:
            await self.shared.catch_up(self.policy, self.tracker)

    async def unknown(self, ids: list[int]) -> list[int]:
        """The places of those that are not active. The others stay active for another hour."""
        unknown, renewed = self.tracker.known.touch(ids)
        if renewed and self.shared:
            await self.shared.renew(self.policy, self.tracker, renewed)
        return unknown

    async def admit(self, newcomers: dict[int, str], room: Room) -> tuple[dict[int, str], int]:
        """Takes ids with their names. Returns why each that is refused is, and how many were new to all."""
        if not newcomers:
            return {}, 0
        weight = weight_of_ids(newcomers)
        if not self.ledgers.has_room(self.ledger, weight):
            self.tracker.forget_verdicts()
            if not self.ledgers.has_room(self.ledger, weight):
                return dict.fromkeys(newcomers, "max_memory"), 0
        answer = self.shared and await self.shared.admit(self.policy, self.tracker, list(newcomers), room)
        is_daily, new = answer or self._admit_alone(list(newcomers), room)
        if is_daily:
            newcomers = {each: name for each, name in newcomers.items() if each not in is_daily}
        self.tracker.known.add(newcomers)
        self.ledgers.weigh(self.ledger)
        causes = f"max_{self.tracker.kind}", f"max_new_{self.tracker.kind}"
        return {each: causes[daily] for each, daily in is_daily.items()}, new

    def note_labels(self, labels: list[tuple[bytes, bytes]]) -> None:
        if self.ledgers.has_room(self.ledger, weight_of_labels(len(labels))):
            self.tracker.churn.note(labels)

    def remember(self, verdicts: dict[int, Verdict]) -> None:
        if verdicts and self.ledgers.has_room(self.ledger, weight_of_verdicts(verdicts)):
            self.tracker.remember(verdicts)
            self.ledgers.weigh(self.ledger)

    def _admit_alone(self, ids: list[int], room: Room) -> tuple[dict[int, bool], int]:
        known = self.tracker.known
        left, is_daily = min(
            (room.active - known.active, False),
            (room.new_a_day - known.new_today, True),
            (room.spare, room.spare_is_daily),
        )
        refused = ids[max(left, 0) :]
        return dict.fromkeys(refused, is_daily), len(ids) - len(refused)
