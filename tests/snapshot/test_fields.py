"""Every attribute of a worker's objects is either carried through an upgrade, or listed here with a reason.

If this fails after you added one: put it in a record, capture and restore it, and give it a value in
scene.py. Or, if the new worker can do without it, add it to DERIVED.
"""

import os
from array import array
from collections import defaultdict, deque
from collections.abc import KeysView
from contextlib import asynccontextmanager
from functools import partial
from inspect import isroutine
from pathlib import Path

import pytest
from msgspec import Raw, Struct

from keepwire.net.share import Share
from keepwire.pusher.allowance import Allowance
from keepwire.worker.capture import Capture
from keepwire.worker.restore import Restore
from tests.snapshot.scene import node_in, scene
from tests.support.redis import Redis
from tests.support.waiting import eventually

WIRING = "made anew from the settings"
IDLE = "empty or unused whenever the worker is idle, as it is in the freeze"
FRESH = "starts afresh, and nobody can tell"
# Paths, functions and live views of tables need no entry: they are always wiring.
DERIVED = {
    "Node": {
        WIRING: "settings name roster ports _balance heap",
        FRESH: "_ticks _tick_due _timer",
        IDLE: "_expelling _dismissing",
    },
    "Passage": {WIRING: "_settings index", "tests/node/test_links.py carries it": "fd"},
    "Shares": {WIRING: "_total", FRESH: "_lags _marks"},
    "Admin": {WIRING: "_name _ports"},
    "Directory": {WIRING: "_settings"},
    "AppPolicy": {
        WIRING: "settings stored blocks history_size rules history_rules _other_channels rates has_rates "
        "has_connection_quota may_drop frames _matcher",
        "taken by the meter as it is captured": "messages",
        "comes with the next exchange of counts, before any handshake is admitted": "elsewhere",
    },
    "AccountQuota": {
        WIRING: "account plan expires_at cut_off_at",
        "comes with the next exchange of counts, before any handshake is admitted": "elsewhere",
    },
    "Meter": {
        FRESH: "_thread _job _policies",
        "at most the last second of a day that has just ended": "_finished",
        "read from the usage folder": "_folder",
    },
    "Scheduler": {
        WIRING: "loop send_path",
        IDLE: "_queue _awake running payer serving quiet",
        FRESH: "now paused_at _floor _numbers _step_began",
        "their times are only counters, of no tenant": "own addresses handshakes strangers",
    },
    "Share": {
        IDLE: "ready interrupted callbacks steps fanout _probed_at",
        FRESH: "clock",
        "carried, and the new worker has added to them since": "seconds waited",
    },
    "Turns": {IDLE: "_listings"},
    "JoinPacer": {"its joins wait among their sessions' messages, and ask again": "_queues"},
    "Reactor": {WIRING: "acceptors", FRESH: "_timers_from _sweep_at _ticking"},
    "StreamTable": {
        WIRING: "settings poller",
        "tests/tls/test_moving.py carries it": "unfinished_records",
        "tests/node/test_links.py carries it": "by_key",
        "rebuilt from each stream's `due`": "wheel",
    },
    "Backlog": {WIRING: "max_bytes max_frames", FRESH: "_recent"},
    "Stream": {
        "the number of another process's descriptor": "fd direct",
        IDLE: "events",
        "follows from its handler, as that resumes": "share",
    },
    "Outbox": {
        FRESH: "in_kernel",
        "tests/tls/test_moving.py carries it": "sealed",
        "replays and waiting requests are resumed": "waiters",
    },
    "HttpLink": {WIRING: "home", IDLE: "handling", "parsed again from `inbox`": "unfinished"},
    "Session": {IDLE: "handling"},
    "Trace": {IDLE: "explained"},
    "Members": {FRESH: "changes"},
    "Traces": {FRESH: "quota active taken"},
    "Ring": {FRESH: "wanted", "tests/node/test_trace.py carries it": "skipped"},
    "Gateway": {WIRING: "settings proxies", "a stop aborts an upgrade": "phase", FRESH: "behind"},
    "PublicRouter": {WIRING: "add_on _prefix"},
    "Overload": {WIRING: "max_lag", FRESH: "_late _late_at _since"},
    "Hub": {IDLE: "deferring joins_under_way _parked _holds"},
    "Monitor": {WIRING: "_verbose", "the console's next question opens the tap again": "_tap observed"},
    "Channel": {WIRING: "kind _rule _rules", IDLE: "joining"},
    "_Group": {IDLE: "pending"},
    # One node.
    "History": {
        WIRING: "_disk _reopen_at _sources",
        FRESH: "_checkpoints",
        IDLE: "_working _reopening _suspended _writer _reader _eraser queue_budget",
        "read from the file when it is wanted": "_tail tail_budget",
        "the next sweep finds the same work": "_retention _cleaner index_budget",
        "tests/history/test_epochs.py carries them, by the file or the record": (
            "_witness _missed_events _inherited"
        ),
    },
    "AppIndex": {
        "the next sweep finds the same work": "trimmed empty limit _forgotten _by_age _unsorted",
        "read from the file": "generation",
        "tests/history/test_epochs.py carries them": "rule_changes broken",
    },
    "ChannelIndex": {"read from the file": "generation _start"},
    # A cluster.
    "RedisBroker": {
        IDLE: "_joining _reads",
        "its counts are in Redis, and those of an outage end with the outage": "limiter",
    },
    "Registration": {
        WIRING: "wire lanes _db",
        IDLE: "budget postponed",
        "an upgrade needs Redis, and so nothing is unreported": "unreported",
    },
    "ConnectionQuotas": {IDLE: "_reserved _changed"},
    "Responder": {IDLE: "_tasks"},
    "MemberLoader": {IDLE: "loading"},
    "Upkeep": {FRESH: "_round _reported"},
    "Replica": {
        "only while it catches up after an outage, when no upgrade can begin": "filling",
        IDLE: "_dropped",
    },
    "Membership": {
        WIRING: "_dialer",
        FRESH: "_running _chores _tried _others",
        "no upgrade can begin meanwhile": "restoring held",
    },
    "RedisHandover": {
        WIRING: "_dialer _siblings_topic",
        "only for the holder": "_held_at",
        "each worker keeps its own copy of those messages": "_after_marker",
    },
    # Webhooks.
    "Webhooks": {WIRING: "_settings", IDLE: "_paused request_budget lookup_budget"},
    "Sender": {
        WIRING: "_client",
        IDLE: "stopped _tasks requests",
        FRESH: "_last_stamp _id_suffix _awaiting_journal",
        "the next tick finds the same work": "_ready _turns _next_turn",
    },
    "Queues": {"the endpoints of `_by_app` again, in the order of their turns": "_by_owner"},
    "Endpoint": {
        "they travel as waiting deliveries": "batch running",
        "an endpoint that is down gets a few attempts more": "failures next_probe_at",
    },
    "Journal": {WIRING: "_disk", IDLE: "_writer _held", FRESH: "_retry_at"},
    "Changes": {IDLE: "_taken", "their entries are carried, and divided into parts anew": "_queues"},
    "Part": {IDLE: "taken", FRESH: "since only_removals"},
    "DeliveryLog": {
        FRESH: "_captured",
        "tests/webhooks/test_continuity.py carries them": "_lost",
    },
    "_Away": {"only after a crash; tests/webhooks/test_continuity.py carries them": "missing awaited"},
}
PLAIN = str | bytes | bytearray | int | float | tuple | list | frozenset | array | Raw | Struct | None


def attributes(thing):
    slots = [name for kind in type(thing).__mro__ for name in getattr(kind, "__slots__", ())]
    return [*slots, *getattr(thing, "__dict__", ())]


def is_ours(thing):
    is_value = isinstance(thing, tuple | bytes | int | dict | Struct) and not isinstance(thing, Allowance)
    return type(thing).__module__.startswith("keepwire.") and not is_value


class Comparison:
    def __init__(self):
        self.seen = {}
        self.found = defaultdict(set)
        self.carried = defaultdict(bool)  # Whether a scene ever gave the attribute a value.
        self.faults = []

    def compare(self, old, new, path):
        if isroutine(old) or isinstance(old, partial | Path | KeysView):
            return
        if isinstance(old, Share) and old.name == "anonymous":
            self._expect(new.name == old.name, path)
        elif is_ours(old):
            self._compare_objects(old, new, path)
        elif isinstance(old, dict):
            old, new = ({self._key(key, value): value for key, value in each.items()} for each in (old, new))
            self._expect(old.keys() == new.keys(), path)
            for key in old.keys() & new.keys():
                self.compare(old[key], new[key], f"{path}[{key!r}]")
        elif isinstance(old, set):
            self._expect(set(map(self._key, old)) == set(map(self._key, new)), path)
        elif isinstance(old, deque) and path.endswith(".head"):  # Its pieces are joined.
            self._expect(b"".join(old) == b"".join(new), path)
        elif isinstance(old, deque):
            self._expect([(type(each), each) for each in old] == [(type(each), each) for each in new], path)
        elif isinstance(old, tuple | list) and any(map(is_ours, old)):
            self.compare(dict(enumerate(old)), dict(enumerate(new)), path)
        else:
            self._expect(isinstance(old, PLAIN) and old == new, path)

    def _expect(self, same, path):
        if not same:
            self.faults.append(f"{path} is not carried")

    def _compare_objects(self, old, new, path):
        if id(old) in self.seen:
            return
        self.seen[id(old)] = old  # Holding it keeps its id from being reused.
        kind = type(old).__name__
        derived = " ".join(DERIVED.get(kind, {}).values()).split()
        if getattr(old, "closing", False):  # It only has to close, whatever it spoke.
            derived.append("handler")
        for name in attributes(old):
            self.found[kind].add(name)
            if name not in derived:
                value = getattr(old, name)
                self.compare(value, getattr(new, name), f"{path}.{name}")
                self.carried[f"{kind}.{name}"] |= is_ours(value) or bool(value)

    @staticmethod
    def _key(key, value=None):
        """Streams and links are known by their ids: their objects and descriptors differ."""
        return (
            value.id
            if hasattr(value, "fd")
            else key.name
            if isinstance(key, Share)
            else getattr(key, "id", key)
        )


@asynccontextmanager
async def upgraded(folder, **settings):
    """The old worker and the new one, before either has done anything more."""
    async with scene(folder, **settings) as old, node_in(folder, **settings) as new:
        capture, restore = Capture(old), Restore(new)
        await new.broker.handover.prepare()
        for state, fds in capture.slices():
            await restore.apply(state, list(map(os.dup, fds)), False)
        await old.broker.handover.freeze()
        await eventually(lambda: old.idle)
        state, fds = capture.final(0.0)
        await restore.apply(state, list(map(os.dup, fds)), True)
        restore.finish()
        new.broker.handover.take_over()
        new.scheduler.soon = lambda callback: None  # It must not start work on the old worker's sockets.
        restore.resume()
        del new.scheduler.soon
        for stream in tuple(old.reactor.streams.unfinished_requests.sizes):
            stream.handler.unfinished = None  # The new worker has yet to parse it again, and to count that.
            stream.handler._count_input()
        yield old, new


async def test_every_attribute_is_carried_or_marked_as_derived(tmp_path_factory):
    comparison = Comparison()
    with Redis() as redis:
        for settings in ({}, {"redis": redis.url}):
            async with upgraded(tmp_path_factory.mktemp("data"), **settings) as nodes:
                comparison.compare(*nodes, "node")
    assert not comparison.faults, "\n".join(comparison.faults)
    unproven = [name for name, had_value in comparison.carried.items() if not had_value]
    assert not unproven, f"equal only because the scene leaves them empty: {unproven}"
    listed = {
        (kind, name) for kind, reasons in DERIVED.items() for name in " ".join(reasons.values()).split()
    }
    assert [each for each in listed if each[1] not in comparison.found[each[0]]] == [], (
        "these no longer exist"
    )


@pytest.mark.parametrize("part", ["hub", "meter", "webhooks"])
async def test_an_attribute_that_is_forgotten_is_noticed(tmp_path, part):
    async with upgraded(tmp_path) as (old, new):
        getattr(old, part).forgotten, getattr(new, part).forgotten = 5, 0
        comparison = Comparison()
        comparison.compare(old, new, "node")
        assert [fault.rpartition(".")[2] for fault in comparison.faults] == ["forgotten is not carried"]
