"""A presence channel's members, kept ready as the pieces of the list that each joiner is sent."""

from collections.abc import Iterator

from keepwire.protocol import outbound

_MEMBER_OVERHEAD = 450  # Bytes of memory beyond its text.


class Members:
    __slots__ = ("changes", "entries", "ids", "size")

    def __init__(self) -> None:
        self.ids: dict[str, bytes] = {}
        self.entries: dict[str, bytes] = {}
        self.size = 0  # Of the list.
        self.changes = 0

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, user_id: str) -> bool:
        return user_id in self.ids

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    @property
    def memory(self) -> int:
        return self.size + len(self.ids) * _MEMBER_OVERHEAD

    def info(self, user_id: str) -> bytes:
        return outbound.info_in(self.ids[user_id], self.entries[user_id])

    def add(self, user_id: str, info: bytes) -> None:
        self.ids[user_id], self.entries[user_id] = pieces = outbound.member_pieces(user_id, info)
        self.size += sum(map(len, pieces))
        self.changes += 1

    def remove(self, user_id: str) -> None:
        self.size -= len(self.ids.pop(user_id)) + len(self.entries.pop(user_id))
        self.changes += 1


NOBODY = Members()  # For every channel that is not a presence channel. Nothing is ever added to it.
