"""Leaves the listeners with the holder, and borrows them back, so that no port is ever closed.

Their parcel is JSON that keepers of other releases read: a list of each descriptor's name and address.
"""

import json
import os
import socket
from contextlib import closing
from pathlib import Path
from typing import Any

from keepwire.holder.client import PATIENCE, Holder
from keepwire.keeper.state import Address, KeeperState
from keepwire.system.handover import BlockingGiver, Taker
from keepwire.system.sockets import bind_tcp

_LABEL = {"kind": "listeners"}
_FORMATS = (1,)
Place = tuple[str, Address]  # A listener's name, and its address as the settings have it.


def deposit(holder: Holder, state: KeeperState) -> None:
    listeners: list[tuple[Place, int]] = []
    for name, addresses in state.plan["listeners"].items():
        if len(addresses) == len(fds := state.listeners[name]):  # Otherwise they are systemd's to hold.
            listeners += [((name, address), fd) for address, fd in zip(addresses, fds, strict=True)]
    _replace(holder, listeners)


def borrow(holder: Holder, wanted: list[Place]) -> list[tuple[Place, int]]:
    """The holder keeps its copies of these for the next try. Any other might be in a new address's way."""
    found = []
    for parcel in _parcels(holder):
        with closing(Taker(holder.collect(parcel), PATIENCE)) as taker:
            taker.greet(_FORMATS, {})
            state, fds, _ = next(taker.batches())
            taker.fail("the listeners are only borrowed until the start has succeeded")
        for (name, address), fd in zip(json.loads(state), fds, strict=True):
            place = name, address if isinstance(address, str) else tuple(address)
            if place in wanted and _listens_at(fd, place[1]):
                found.append((place, fd))
            else:
                os.close(fd)
        if len(found) < len(fds):
            _replace(holder, found)
    return found


def drop(holder: Holder) -> None:
    for parcel in _parcels(holder):
        holder.drop(parcel)


def _parcels(holder: Holder) -> list[dict[str, Any]]:
    return [each for each in holder.parcels() if each["label"] == _LABEL]


def _replace(holder: Holder, listeners: list[tuple[Place, int]]) -> None:
    drop(holder)
    with closing(BlockingGiver(holder.deposit(_LABEL))) as giver:
        giver.greet(_FORMATS, PATIENCE)
        places = json.dumps([place for place, _ in listeners]).encode()
        giver.finish(places, [fd for _, fd in listeners], PATIENCE)


def _listens_at(fd: int, address: Address) -> bool:
    """Not if the address is free: then the listener is in another network namespace, or was systemd's."""
    if isinstance(address, str):
        return Path(address).is_socket()
    with socket.socket(fileno=os.dup(fd)) as listener:
        if listener.family == socket.AF_UNIX or address[1] not in (0, port := listener.getsockname()[1]):
            return False
    try:
        bind_tcp(address[0], port).close()
    except OSError:
        return True
    return False
