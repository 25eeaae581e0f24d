"""The idempotency keys of the last five minutes."""

import time
from hashlib import blake2b

KEEP_SECONDS = 300
MAX_KEYS = 500_000
DIGEST_SIZE = 16
_SLOT_SECONDS = 10  # Keys expire a slot at a time, and an upgrade sends again only the slot that changed.


def digest(app: str, key: str) -> bytes:
    return blake2b(f"{len(app)}:{app}{key}".encode(), digest_size=DIGEST_SIZE).digest()


class Keys:
    def __init__(self) -> None:
        self.slots: dict[int, set[bytes]] = {}
        self.evicted = 0

    def __contains__(self, key: bytes) -> bool:
        return any(key in keys for keys in self.slots.values())

    def add(self, key: bytes, at: float) -> None:
        self.slots.setdefault(int(at // _SLOT_SECONDS), set()).add(key)

    def expire(self) -> None:
        oldest_wanted = (time.time() - KEEP_SECONDS) // _SLOT_SECONDS
        for slot in sorted(self.slots):
            if slot < oldest_wanted:
                del self.slots[slot]
            elif sum(map(len, self.slots.values())) > MAX_KEYS:
                self.evicted += len(self.slots.pop(slot))
            else:
                break
