"""The idempotency keys of the last five minutes. Over its budget, the owner with most loses its oldest."""

import time
from collections.abc import Iterator
from hashlib import blake2b

from keepwire.limits.budget import Budget

KEEP_SECONDS = 300
DIGEST_SIZE = 16
_KEY_MEMORY = 144
_SLOT_SECONDS = 10  # Keys expire a slot at a time, and an upgrade sends again only the slot that changed.
_KEYS_A_STEP = 200


def digest(app: str, key: str) -> bytes:
    return blake2b(f"{len(app)}:{app}{key}".encode(), digest_size=DIGEST_SIZE).digest()


class Keys:
    def __init__(self, limit: int) -> None:
        self.budget: Budget[str] = Budget(limit)
        self.slots: dict[int, dict[str, bytearray]] = {}  # By slot and owner, the digests end to end.
        self.evicted = 0
        # By first byte, because a set that grows copies itself in one step.
        self._known: list[set[bytes]] = [set() for _ in range(256)]

    def __contains__(self, key: bytes) -> bool:
        return key in self._known[key[0]]

    def add(self, key: bytes, at: float, owner: str = "") -> None:
        """A key that is read back from history's file may have no owner."""
        self._add(key, int(at // _SLOT_SECONDS), owner)
        while self.budget.over:
            largest = self.budget.largest()
            self.evicted += self._forget_some(
                min(each for each in self.slots if largest in self.slots[each]), largest
            )

    def restore(self, slot: int, owner: str, digests: bytes) -> None:
        """A later round sends a slot again, which has mostly just grown."""
        held = self.slots.get(slot, {}).get(owner, b"")
        for at in range(len(held) if digests.startswith(held) else 0, len(digests), DIGEST_SIZE):
            self._add(digests[at : at + DIGEST_SIZE], slot, owner)

    def expire(self) -> Iterator[None]:
        oldest_wanted = (time.time() - KEEP_SECONDS) // _SLOT_SECONDS
        # Those from a clock that was ahead would stay for as long, and outlast every newer key.
        while self.slots and (slot := max(self.slots)) * _SLOT_SECONDS > time.time() + KEEP_SECONDS:
            self._forget_some(slot, next(iter(self.slots[slot])))
            yield
        while self.slots and (slot := min(self.slots)) < oldest_wanted:
            self._forget_some(slot, next(iter(self.slots[slot])))
            yield

    def _add(self, key: bytes, slot: int, owner: str) -> None:
        if key not in (known := self._known[key[0]]):
            known.add(key)
            self.slots.setdefault(slot, {}).setdefault(owner, bytearray()).extend(key)
            self.budget.add(owner, _KEY_MEMORY)

    def _forget_some(self, slot: int, owner: str) -> int:
        digests = self.slots[slot][owner]
        gone = bytes(digests[: _KEYS_A_STEP * DIGEST_SIZE])
        del digests[: len(gone)]
        for at in range(0, len(gone), DIGEST_SIZE):
            known = self._known[gone[at]]
            known.discard(gone[at : at + DIGEST_SIZE])
            if not known:
                known.clear()  # Gives its table back.
        if not digests:
            del self.slots[slot][owner]
            if not self.slots[slot]:
                del self.slots[slot]
        self.budget.add(owner, -len(gone) // DIGEST_SIZE * _KEY_MEMORY)
        return len(gone) // DIGEST_SIZE
