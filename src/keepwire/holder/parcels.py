"""What the holder keeps. Each transfer has a thread, so a peer that hangs delays no other."""

import itertools
import socket
import threading
from contextlib import suppress
from time import monotonic
from typing import Any

from keepwire.holder import MAX_HOLD_TIME
from keepwire.logs import log
from keepwire.system.errors import UpgradeError
from keepwire.system.handover import Batch, BlockingGiver, End, Taker
from keepwire.system.packets import close_all

_ANY_FORMAT = range(1, 1000)
_MAX_PARCELS = 1024  # One for each worker, and one for the listeners.


class Parcel:
    def __init__(self, label: object, state_format: int, batches: list[Batch], deadline: float) -> None:
        self.label = label
        self.format = state_format
        self.batches = batches
        self.deadline = deadline
        self.lock = threading.Lock()  # Held while it is being given.


class Parcels:
    def __init__(self, hold_time: float) -> None:
        self.hold_time = hold_time
        self._held: dict[int, Parcel] = {}
        self._ids = itertools.count(1)
        self._lock = threading.Lock()  # So that whoever has heard of a commit finds its parcel.

    def describe(self) -> list[dict[str, Any]]:
        with self._lock:
            return [{"id": number, "label": parcel.label} for number, parcel in self._held.items()]

    def take(self, label: object, end: End) -> None:
        taker, batches = Taker(end, MAX_HOLD_TIME), list[Batch]()
        try:
            if len(self._held) >= _MAX_PARCELS:
                raise UpgradeError(f"it already has {_MAX_PARCELS} parcels")
            state_format = taker.greet(_ANY_FORMAT, {"hold_time": self.hold_time})
            batches.extend(taker.batches())
            with self._lock:
                taker.commit()
                self._held[next(self._ids)] = Parcel(
                    label, state_format, batches, monotonic() + self.hold_time
                )
            log.info("holding", descriptors=len(_descriptors(batches)))
        except UpgradeError as error:
            close_all(_descriptors(batches))
            taker.fail(f"the holder cannot take the state: {error}")
            log.warning("cannot take a server's state", cause=str(error))
        finally:
            taker.close()

    def give(self, number: int, end: End) -> None:
        giver, parcel = BlockingGiver(end), self._held.get(number)
        try:
            if parcel:
                with parcel.lock:
                    if number in self._held:
                        self._give(number, parcel, giver)
        finally:
            giver.close()

    def drop(self, number: int) -> None:
        if parcel := self._held.get(number):
            with parcel.lock:
                close_all(self._forget(number))

    def end_overdue(self) -> None:
        """One that is being given is left for later. That transfer ends at the same deadline."""
        for number, parcel in self._held.copy().items():
            if monotonic() >= parcel.deadline and parcel.lock.acquire(blocking=False):
                if fds := self._forget(number):
                    log.warning("nobody came for them in time; closing", descriptors=len(fds))
                    _hang_up(fds)
                parcel.lock.release()

    def _give(self, number: int, parcel: Parcel, giver: BlockingGiver) -> None:
        *copies, final = parcel.batches
        try:
            giver.greet([parcel.format], parcel.deadline - monotonic())
            for batch in copies:
                giver.copy(batch.state, batch.fds, parcel.deadline - monotonic())
            giver.finish(final.state, final.fds, parcel.deadline - monotonic())
        except UpgradeError as error:
            log.info("still holding", cause=str(error))
        if not giver.abort():
            close_all(self._forget(number))
            log.info("given back")

    def _forget(self, number: int) -> list[int]:
        with self._lock:
            parcel = self._held.pop(number, None)
        return _descriptors(parcel.batches) if parcel else []


def _descriptors(batches: list[Batch]) -> list[int]:
    return [fd for batch in batches for fd in batch.fds]


def _hang_up(fds: list[int]) -> None:
    """A start that hangs may have copies of the connections. One that goes on needs its listeners."""
    for fd in fds:
        with suppress(OSError), socket.socket(fileno=fd) as sock:
            if not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                sock.shutdown(socket.SHUT_RDWR)
