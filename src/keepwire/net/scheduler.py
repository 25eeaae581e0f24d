"""Divides the loop's time among shares: one for each tenant, some for clients that have named none yet.

It is fair queuing. Each step is timed and charged to a share, and the share that has used least goes next.
So one that asks for little is served at once, those that ask for much get equal parts, and one that is
alone gets everything. A share that was idle has saved up only `_CREDIT`.

Taking turns costs more than a small request does. So in a quiet turn a step that passes nobody runs at once,
and shares that have only a small write or two left make them together.
"""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from heapq import heappop, heappush
from itertools import count, takewhile
from time import monotonic

from keepwire.logs import log
from keepwire.net import sending
from keepwire.net.fanout import write_each
from keepwire.net.link import Writer
from keepwire.net.share import ANONYMOUS, Share, Step

_STEP = 0.000_25  # Work that can be divided stops after this long, and queues the rest.
_TURN = 0.001  # How long shares are served before the sockets are polled again.
_CREDIT = 0.002
_PAUSE_PATIENCE = 0.5
_JOINT_SHARES = 32
# Addresses are hashed to a fixed number of shares, so that having many addresses gains little.
_ADDRESS_SHARES = 64


class Scheduler:
    def __init__(self, send_path: str = "auto") -> None:
        self.loop = asyncio.get_running_loop()
        self.now = monotonic()  # As of the start of the turn.
        self.running = False  # Whether input is being read. Work that has begun is finished either way.
        self.paused_at = 0.0
        self.counters: Counter[str] = Counter()  # The worker's own, which belong to no app.
        self.send_path, self.send = sending.choose(send_path)
        self.own = self._new_share("worker")
        self.handshakes = self._new_share(ANONYMOUS)  # All of TLS's, which cost far more than a request.
        self.strangers = self._new_share(ANONYMOUS)  # Connections whose last request was no app's.
        self.addresses = [self._new_share(ANONYMOUS) for _ in range(_ADDRESS_SHARES)]
        self.tenants: dict[str, Share] = {}
        self.payer = self.serving = self.own  # A step that finds out whose work it is changes `payer`.
        self.quiet = False  # While a poll that found very little is being dealt with.
        # Shares with work: the clock, a number that breaks ties, and since when it has waited.
        self._queue: list[tuple[float, int, float, Share]] = []
        self._numbers = count()
        self._floor = 0.0  # The lowest clock of any share with work. It never falls.
        self._step_began = 0.0
        self._awake = False

    @property
    def idle(self) -> bool:
        return not self._awake

    @property
    def anonymous(self) -> list[Share]:
        return [*self.addresses, self.handshakes, self.strangers]

    @property
    def has_work(self) -> bool:
        return bool(self._queue)

    @property
    def holds_up_a_pause(self) -> bool:
        """Whether work that has had no effect yet should be refused, since an upgrade is waiting."""
        return not self.running and 0 < self.paused_at < self.now - _PAUSE_PATIENCE

    @property
    def step_is_over(self) -> bool:
        return monotonic() - self._step_began > _STEP

    def share_of(self, owner: str) -> Share:
        return self.tenants.get(owner) or self.tenants.setdefault(owner, self._new_share(owner))

    def share_of_address(self, address: str) -> Share:
        # One IPv6 customer has a whole /64.
        source = (
            socket.inet_pton(socket.AF_INET6, address.partition("%")[0])[:8] if ":" in address else address
        )
        return self.addresses[hash(source) % _ADDRESS_SHARES]

    def with_work(self) -> list[Share]:
        return [share for *_, share in self._queue]

    def may_go_on(self, share: Share) -> bool:
        """Whether the running step may do work of `share`, or must queue it there."""
        fanout = share.fanout
        return share is self.serving or not (
            fanout.jobs or fanout.full or share.clock > self._floor + _CREDIT
        )

    def may_gather(self, share: Share) -> bool:
        """Whether a small publish may go on, although `may_go_on` says no."""
        return share.fanout.gathers_in_job and share.clock <= self._floor + _CREDIT

    def turn(self, poll: Callable[[], None]) -> None:
        was_awake, self._awake = self._awake, True
        self.now = self._step_began = monotonic()
        try:
            poll()
        finally:
            self.quiet = False
            if not self._queue:
                self._awake = was_awake
            elif not was_awake:  # Otherwise the loop is about to.
                self._serve_shares()

    def ran_at_once(self, share: Share, step: Step) -> bool:
        """Runs a step of `share` now, if the turn is quiet and no share waits. It may be within another."""
        if self._queue or not self.quiet:
            return False
        outer, now = self.serving, monotonic()
        self.payer.seconds += now - self._step_began
        self.payer = self.serving = share
        self._step_began = now
        self.guarded(step)
        self.payer.seconds += (now := monotonic()) - self._step_began
        self.payer = self.serving = outer
        self._step_began = now
        return True

    def soon(self, callback: Callable[[], None]) -> None:
        """For the worker's own work. A tenant's goes to its share."""
        self.own.soon(callback)

    def in_steps(self, share: Share, work: Iterator[object]) -> None:
        """Begins now. Wherever `work` yields, the rest may be left for the share's next round."""
        for _ in work:
            if self.step_is_over:
                share.soon(partial(self.in_steps, share, work))
                return

    def in_background(self, work: Iterator[object]) -> None:
        """For the worker's own upkeep, which an upgrade need not wait for: it is dropped in a pause."""
        self.soon(partial(self.in_steps, self.own, takewhile(lambda _: self.running, work)))

    def guarded(self, step: Callable[[], object]) -> None:
        """Runs a step whose failure must not stop the steps after it."""
        try:
            step()
        except Exception:  # noqa: BLE001
            self._count_fault()

    def _count_fault(self) -> None:
        self.counters["internal_errors"] += 1
        log.exception("internal error")

    def _new_share(self, name: str) -> Share:
        return Share(name, self.send, self._wake)

    def _wake(self, share: Share) -> None:
        share.steps, share.clock = share.work(), max(share.clock, self._floor - _CREDIT)
        heappush(self._queue, (share.clock, next(self._numbers), monotonic(), share))
        if not self._awake:
            self._awake = True
            self.loop.call_soon(self._serve_shares)

    def _serve_shares(self) -> None:
        queue = self._queue
        self.now = self._step_began = monotonic()
        until = self.now + _TURN
        while queue and self._step_began < until:
            if not queue[0][3].ready and self._write_jointly():
                continue
            _, _, since, share = heappop(queue)
            share.waited += max(0.0, self._step_began - since)
            self._serve(share, until)
            if share.steps is not None:
                heappush(queue, (share.clock, next(self._numbers), self._step_began, share))
            self._floor = max(self._floor, queue[0][0] if queue else share.clock)
        self.payer = self.serving = self.own
        if queue:
            self.loop.call_soon(self._serve_shares)
        else:
            self._awake = False

    def _write_jointly(self) -> bool:
        """One step for all next in line that have only small writes left. They split its time."""
        queue, began = self._queue, self._step_began
        replies: dict[Writer, bytes] = {}
        frames: dict[Writer, bytes] = {}
        shares: list[Share] = []
        while queue and len(shares) < _JOINT_SHARES and queue[0][3].finish_into(replies, frames):
            _, _, since, share = heappop(queue)
            share.waited += max(0.0, began - since)
            shares.append(share)
        if not shares:
            return False
        for writes in (replies, frames):
            if writes:
                self.guarded(partial(write_each, self.send, writes))
        self._step_began = monotonic()
        used = (self._step_began - began) / len(shares)
        for share in shares:
            share.clock += used
            share.seconds += used
        self._floor = max(self._floor, queue[0][0] if queue else share.clock)
        return True

    def _serve(self, share: Share, until: float) -> None:
        self.payer = self.serving = share
        try:
            for _ in share.steps or ():
                payer = self.payer
                used = (now := monotonic()) - self._step_began
                payer.clock += used
                payer.seconds += used
                if payer is not share:  # Or a share that only ever works for others would always go first.
                    share.clock += used
                self._step_began, self.payer = now, share
                if now >= until:
                    return
            share.steps = None
        except Exception:  # noqa: BLE001 - a fault of ours must cost one step, not the share
            self._count_fault()
            share.steps = share.work()
            share.clock += _TURN
            self._step_began = monotonic()
