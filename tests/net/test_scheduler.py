"""Who is served next, on a clock that only the steps themselves move."""

import asyncio

import pytest

from keepwire.limits.budget import Budget
from keepwire.net import scheduler as module
from keepwire.net.fanout import Audience
from tests.support.waiting import eventually


class Rig:
    def __init__(self, monkeypatch):
        self.now, self.served = 1000.0, []
        monkeypatch.setattr(module, "monotonic", lambda: self.now)
        self.scheduler = module.Scheduler("python")

    def add(self, name, steps, seconds, then=lambda: None):
        def step():
            self.now += seconds
            self.served.append(name)
            then()

        for _ in range(steps):
            self.scheduler.share_of(name).soon(step)

    async def finish(self):
        await eventually(lambda: self.scheduler.idle)


@pytest.fixture
async def rig(monkeypatch):
    return Rig(monkeypatch)


async def test_busy_tenants_get_equal_time_whatever_their_steps_cost(rig):
    rig.add("coarse", 1000, 0.001)
    rig.add("fine", 10_000, 0.0001)
    await rig.finish()
    assert 95 <= rig.served[:1100].count("coarse") <= 105
    assert rig.scheduler.share_of("fine").seconds == pytest.approx(1.0)
    assert rig.scheduler.share_of("fine").waited == pytest.approx(1.0, rel=0.05)


async def test_a_tenant_that_asks_for_little_waits_for_one_turn(rig):
    rig.add("noisy", 5000, 0.0001, lambda: len(rig.served) == 2000 and rig.add("quiet", 1, 0.0001))
    await rig.finish()
    assert 2000 <= rig.served.index("quiet") <= 2011


async def test_a_share_whose_steps_another_pays_for_does_not_keep_the_lowest_clock(rig):
    def charge_a_tenant():
        rig.scheduler.payer = rig.scheduler.share_of("payer")

    rig.add("address", 5000, 0.0001, charge_a_tenant)
    rig.add("busy", 1000, 0.0001)
    await rig.finish()
    assert rig.served[:2100].count("busy") == 1000


async def test_time_cannot_be_saved_up_by_idling(rig):
    rig.add("busy", 5000, 0.0001, lambda: len(rig.served) == 2000 and rig.add("rested", 1000, 0.0001))
    await rig.finish()
    assert rig.served[2000:2200].count("busy") > 70


async def test_the_loop_runs_between_turns(rig):
    rig.add("alone", 1000, 0.0001)
    await asyncio.sleep(0)
    assert 0 < len(rig.served) <= 11
    await rig.finish()
    assert len(rig.served) == 1000


async def test_long_work_is_cut_into_steps_between_which_others_are_served(rig):
    def work():
        for _ in range(1000):
            rig.now += 0.0001
            rig.served.append("long")
            yield

    share = rig.scheduler.share_of("long")
    share.soon(lambda: rig.scheduler.in_steps(share, work()))
    rig.add("other", 1, 0.0001)
    await rig.finish()
    assert rig.served.count("long") == 1000 and rig.served.index("other") < 20


async def test_a_step_that_fails_costs_only_itself(rig):
    rig.add("a", 3, 0.0001, lambda: 1 / (len(rig.served) - 2))
    await rig.finish()
    assert (len(rig.served), rig.scheduler.counters["internal_errors"]) == (3, 1)


async def test_a_step_runs_at_once_only_in_a_quiet_turn_in_which_nobody_waits(rig):
    scheduler, share, ran = rig.scheduler, rig.scheduler.share_of("a"), []

    def step():
        rig.now += 0.5

    def poll():
        ran.append(scheduler.ran_at_once(share, step))
        scheduler.quiet = True
        ran.append(scheduler.ran_at_once(share, step))
        rig.add("b", 1, 0.0001)
        ran.append(scheduler.ran_at_once(share, step))

    scheduler.turn(poll)
    assert ran == [False, True, False] and rig.served == ["b"] and share.seconds == 0.5
    assert not scheduler.ran_at_once(share, step)


async def test_a_step_within_another_is_charged_to_its_own_share_and_fails_alone(rig):
    scheduler, (outer, inner) = rig.scheduler, map(rig.scheduler.share_of, "ab")

    def failing():
        rig.now += 2
        raise RuntimeError

    def step():
        rig.now += 1
        scheduler.ran_at_once(inner, failing)
        rig.now += 4

    scheduler.quiet = True
    scheduler.turn(lambda: scheduler.ran_at_once(outer, step))
    assert (outer.seconds, inner.seconds, scheduler.counters["internal_errors"]) == (5, 2, 1)


class Subscriber:
    """Its own link and writer."""

    encoding = bytes
    writer = property(lambda self: self)


async def test_small_writes_of_many_tenants_leave_together_and_each_pays_its_part(rig):
    calls = []

    def send(writers, data):
        rig.now += 0.0001 * len(writers)
        calls.append(data)
        return []

    rig.scheduler.send = send
    for name, subscribers in ((b"a", 1), (b"b", 1), (b"crowd", 50)):
        fanout, audience = rig.scheduler.share_of(name).fanout, Audience()
        for _ in range(subscribers):
            audience.add(Subscriber())
        fanout.broadcast(audience, name)
        fanout.reply(Subscriber(), b"to " + name)
    await rig.finish()
    assert calls == [(b"to a", b"to b"), (b"a", b"b"), (b"to crowd",), b"crowd"]
    assert [rig.scheduler.share_of(name).seconds for name in (b"a", b"b")] == pytest.approx([0.0002] * 2)


def test_owners_that_fill_a_budget_one_after_another_each_leave_room():
    budget = Budget(9000)
    for owner in "abc":
        while budget.admits(owner, 1):
            budget.add(owner, 1)
    assert budget.held == {"a": 8000, "b": 889, "c": 98}
    assert budget.admits("d", 1) and budget.largest() == "a"


def test_an_owner_who_is_overdrawn_takes_nothing_from_the_others_room():
    budget = Budget(9000)
    budget.add("a", 50_000)
    while budget.admits("b", 1):
        budget.add("b", 1)
    assert budget.held["b"] == 889 and not budget.admits("a", 1)
