"""A broker as the worker sees it: something to open, tick, hand over and close."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, Protocol

from msgspec import Struct

from keepwire.hub.broker import Broker
from keepwire.limits.rate import Limiter


class Backend(Broker, Protocol):
    @property
    def limiter(self) -> Limiter: ...

    @property
    def idle(self) -> bool: ...

    @property
    def joins_under_way(self) -> int: ...

    async def open(self) -> None:
        """At a start, or after a crash."""

    async def close(self) -> None: ...

    def tick(self, now: float) -> None:
        """Ten times a second."""

    def sweep(self) -> None:
        """Once a second."""

    def history_size(self, app: str) -> int: ...

    def counters(self) -> dict[str, int]: ...

    # The old worker in an upgrade.

    def begin_handover(self) -> None: ...

    async def freeze(self) -> None:
        """Called once the reactor is paused. Afterwards nothing new reaches the hub."""

    def capture(self, sent: Mapping[Hashable, Struct]) -> Iterator[tuple[Hashable, Struct]]:
        """Records with their keys. It may leave out those that are still as `sent` has them."""

    def cancel_handover(self) -> None: ...

    # The new worker. Until `take_over` it changes nothing outside itself.

    async def prepare(self) -> None: ...

    def restore(self, record: Any) -> None:
        """One of `capture`'s records. It may come again, changed."""

    async def catch_up(self, opened: Iterable[tuple[str, str]], *, final: bool) -> None:
        """After each batch, with the apps and channels that it opened. May raise, to refuse the upgrade."""

    def take_over(self) -> None: ...
