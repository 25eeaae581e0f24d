"""Level-triggered readiness: epoll on Linux, and the same calls over `selectors` elsewhere."""

import select
import selectors
from typing import Protocol

READ, WRITE = 0x001, 0x004  # epoll's values. Any other bit is a hang-up or an error.


class Poller(Protocol):
    def fileno(self) -> int: ...
    def register(self, fd: int, mask: int, /) -> None: ...
    def modify(self, fd: int, mask: int, /) -> None: ...
    def unregister(self, fd: int, /) -> None: ...
    def poll(self, timeout: float, most: int, /) -> list[tuple[int, int]]: ...
    def close(self) -> None: ...


class SelectorPoller:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def fileno(self) -> int:
        return self._selector.fileno()  # type: ignore[attr-defined,no-any-return,unused-ignore]

    def register(self, fd: int, mask: int) -> None:
        events = (mask & READ and selectors.EVENT_READ) | (mask & WRITE and selectors.EVENT_WRITE)
        if events:  # A selector cannot hold a descriptor with no interest.
            self._selector.register(fd, events)

    def modify(self, fd: int, mask: int) -> None:
        self.unregister(fd)
        self.register(fd, mask)

    def unregister(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def poll(self, timeout: float, most: int) -> list[tuple[int, int]]:
        return [
            (key.fd, (events & selectors.EVENT_READ and READ) | (events & selectors.EVENT_WRITE and WRITE))
            for key, events in self._selector.select(timeout)
        ]

    def close(self) -> None:
        self._selector.close()


def open_poller(wanted: str = "auto") -> Poller:
    return select.epoll() if wanted == "auto" and hasattr(select, "epoll") else SelectorPoller()
