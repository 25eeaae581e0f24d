"""Leaves the listeners with the holder, and borrows them back, so that no port is ever closed.

Their parcel is JSON that keepers of other releases read: a list of each descriptor's name and address.
"""

import json
import os
from contextlib import closing
from pathlib import Path
from typing import Any

from keepwire.holder.client import PATIENCE, Holder
from keepwire.keeper.state import Address, KeeperState
from keepwire.system.handover import BlockingGiver, Taker

_LABEL = {"kind": "listeners"}
_FORMATS = (1,)
Place = tuple[str, Address]  # A listener's name, and its address as the settings have it.


def deposit(holder: Holder, state: KeeperState) -> None:
    places, fds = [], []
    for name, addresses in state.plan["listeners"].items():
        if len(addresses) == len(state.listeners[name]):  # Otherwise they are systemd's, which holds them.
            places += [(name, address) for address in addresses]
            fds += state.listeners[name]
    drop(holder)
    with closing(BlockingGiver(holder.deposit(_LABEL))) as giver:
        giver.greet(_FORMATS, PATIENCE)
        giver.finish(json.dumps(places).encode(), fds, PATIENCE)


def borrow(holder: Holder, wanted: list[Place]) -> list[tuple[Place, int]]:
    """The holder keeps its copies for the next try, unless one might be in the way of a new address."""
    found = []
    for parcel in _parcels(holder):
        with closing(Taker(holder.collect(parcel), PATIENCE)) as taker:
            taker.greet(_FORMATS, {})
            state, fds, _ = next(taker.batches())
            taker.fail("the listeners are only borrowed until the start has succeeded")
        for (name, address), fd in zip(json.loads(state), fds, strict=True):
            place = name, address if isinstance(address, str) else tuple(address)
            if place in wanted and (not isinstance(address, str) or Path(address).is_socket()):
                found.append((place, fd))
            else:
                os.close(fd)
        if len(found) < len(fds):
            holder.drop(parcel)
    return found


def drop(holder: Holder) -> None:
    for parcel in _parcels(holder):
        holder.drop(parcel)


def _parcels(holder: Holder) -> list[dict[str, Any]]:
    return [each for each in holder.parcels() if each["label"] == _LABEL]
