"""Every attribute of a worker's objects is either carried through an upgrade, or listed here with a reason.

If this fails after you added one: put it in worker/records.py, capture.py and restore.py, and give it a
value in scene.py. Or, if the new worker can do without it, add it to DERIVED.
"""

import os
from array import array
from collections import defaultdict, deque

import pytest
from msgspec import Raw, Struct

from keepwire.worker.capture import Capture
from tests.snapshot.scene import node_in, restore_into, scene

WIRING = "made anew from the settings, or a reference to another part"
IDLE = "empty or unused whenever the worker is idle, as it is in the freeze"
FRESH = "starts afresh, and nobody can tell"
DERIVED = {
    "Node": {
        WIRING: "settings name directory roster admin listeners _balance",
        FRESH: "lags _ticks _tick_due _timer",
        "has a capture of its own, with its own tests": "meter webhooks",
    },
    "Reactor": {
        WIRING: "settings loop poller send_path acceptors fanout",
        IDLE: "answers _callbacks _awake _unread_since running",
        FRESH: "now _timers_from _sweep_at",
        "rebuilt from each connection's `due`": "wheel",
        "counted again when unfinished input is parsed again": "inbox_reserved half_read half_read_size",
    },
    "Backlog": {WIRING: "max_bytes max_frames budget _write_timeout", FRESH: "_recent"},
    "Gateway": {
        WIRING: "settings directory figures proxies add_on",
        IDLE: "holds",
        "a stop aborts an upgrade": "phase",
    },
    "Overload": {WIRING: "max_lag", FRESH: "_late _late_at _since"},
    "Hub": {WIRING: "hooks _fanout", IDLE: "deferring", FRESH: "_tapped"},
    "Space": {WIRING: "policy verbose", "the console's next question opens the tap again": "tap observed"},
    "Channel": {WIRING: "kind _rule _rules _space", IDLE: "pending skips joining"},
    "Standalone": {},
    "SlidingWindows": {WIRING: "_clock _max_keys"},
    "Cache": {WIRING: "_budget"},
    "CountThrottle": {WIRING: "_send"},
    "History": {
        WIRING: "_path _disk _reopen_at",
        IDLE: "_appends _queued_size busy _loaded_last",
        "read from the file when it is wanted": "_tail",
        "the next sweep finds the same work": "retention",
    },
    "Shelf": {"the next sweep finds the same work": "trimmed_rows emptied generation rules"},
    "Stream": {"read from the file": "generation _start"},
    "Connection": {"the number of another process's descriptor": "fd direct"},
    "Visitor": {
        "the number of another process's descriptor": "fd direct",
        IDLE: "handling space",
        "parsed again from `inbox`": "unfinished chunks reserved",
    },
    "Session": {"the number of another process's descriptor": "fd direct", IDLE: "held"},
    "Outbox": {FRESH: "in_kernel", "replays and waiting requests are resumed": "waiters"},
}


def attributes(thing):
    slots = [name for kind in type(thing).__mro__ for name in getattr(kind, "__slots__", ())]
    return [*slots, *getattr(thing, "__dict__", ())]


def is_ours(thing):
    return type(thing).__module__.startswith("keepwire.") and not isinstance(
        thing, tuple | bytes | int | Struct
    )


class Comparison:
    def __init__(self):
        self.seen = set()
        self.found = defaultdict(set)
        self.carried = defaultdict(bool)  # Whether the scene ever gave the attribute a value.

    def compare(self, old, new, path):
        if is_ours(old):
            self._compare_objects(old, new, path)
        elif isinstance(old, dict):
            old, new = ({self._key(key, value): value for key, value in each.items()} for each in (old, new))
            assert old.keys() == new.keys(), path
            for key in old:
                self.compare(old[key], new[key], f"{path}[{key!r}]")
        elif isinstance(old, set):
            assert set(map(self._key, old)) == set(map(self._key, new)), path
        elif isinstance(old, deque):
            assert [(type(each), each) for each in old] == [(type(each), each) for each in new], path
        else:
            assert isinstance(
                old, str | bytes | bytearray | int | float | tuple | list | array | Raw | Struct | None
            ), path
            assert old == new, f"{path} is not carried"

    def _compare_objects(self, old, new, path):
        if id(old) in self.seen:
            return
        self.seen.add(id(old))
        kind = "Connection" if getattr(old, "closing", False) else type(old).__name__
        derived = " ".join(DERIVED.get(kind, {}).values()).split()
        for name in attributes(new if kind == "Connection" else old):
            self.found[kind].add(name)
            if name not in derived:
                value = getattr(old, name)
                self.compare(value, getattr(new, name), f"{path}.{name}")
                owner = next(
                    (each.__name__ for each in type(old).__mro__ if name in getattr(each, "__slots__", ())),
                    kind,
                )
                self.carried[f"{owner}.{name}"] |= is_ours(value) or bool(value)

    @staticmethod
    def _key(key, value=None):
        """Connections are known by their ids: their objects and descriptors differ."""
        return value.id if hasattr(value, "fd") else getattr(key, "id", key)


@pytest.fixture
async def nodes(tmp_path):
    async with scene(tmp_path) as old, node_in(tmp_path) as new:
        state, fds = Capture(old).final(0.0)
        restore = await restore_into(new, state, list(map(os.dup, fds)))
        new.reactor.soon = lambda callback: None  # It must not start work on the old worker's sockets.
        restore.resume()
        del new.reactor.soon
        yield old, new


async def test_every_attribute_is_carried_or_marked_as_derived(nodes):
    comparison = Comparison()
    comparison.compare(*nodes, "node")
    unproven = [name for name, had_value in comparison.carried.items() if not had_value]
    assert not unproven, "these are equal only because the scene leaves them empty"
    for kind, reasons in DERIVED.items():
        assert set(" ".join(reasons.values()).split()) <= comparison.found[kind], (
            f"{kind} has lost an attribute"
        )


async def test_an_attribute_that_is_forgotten_is_noticed(nodes):
    old, new = nodes
    old.hub.spaces["1"].forgotten, new.hub.spaces["1"].forgotten = 5, 0
    with pytest.raises(AssertionError, match="forgotten is not carried"):
        Comparison().compare(old, new, "node")
