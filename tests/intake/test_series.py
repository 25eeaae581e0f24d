"""The table of series against a plain model, with a clock of our own."""

import asyncio
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepwire.settings.tenancy import App
from keepwire.tenants.policy import AccountQuota, AppPolicy
from keepwire.tools.intake.budgets import Room
from keepwire.tools.intake.churn import Churn
from keepwire.tools.intake.ledger import Ledger
from keepwire.tools.intake.series import LIFETIME, PERIOD, Series
from keepwire.tools.intake.shared import Shared
from tests.support.redis import Redis

START = 20_000 * 86400


def metric_of(series):
    return f"m{series % 3}"


def see(table, ids):
    table.add({ids[place]: metric_of(ids[place]) for place in table.touch(ids)[0]})


steps = st.one_of(
    st.tuples(st.just("see"), st.lists(st.integers(0, 20))),
    st.tuples(st.just("wait"), st.sampled_from([1, PERIOD, 1800, 3600, 86400])),
    st.tuples(st.sampled_from(["forget", "sweep", "move"]), st.integers(0, 2)),
)


@given(st.lists(steps, max_size=30))
def test_the_table_agrees_with_a_dictionary_of_times(steps):
    now, table, seen, new = START, Series(1, START), {}, Counter()
    for step, value in steps:
        if step == "see":
            see(table, value)
            new[now // 86400] += len(set(value) - seen.keys())
            seen |= dict.fromkeys(value, now // PERIOD)
        elif step == "wait":
            table.advance(now := now + value)
            seen = {series: period for series, period in seen.items() if period >= now // PERIOD - LIFETIME}
        elif step == "forget":
            gone = {series for series in seen if metric_of(series) == metric_of(value)}
            assert set(table.forget([metric_of(value)])) == gone
            seen = {series: period for series, period in seen.items() if series not in gone}
        elif step == "sweep":
            asyncio.run(table.sweep())
        else:
            saved, table = table.save(), Series(2, now)
            asyncio.run(table.merge(saved))
            assert table.seed == 1
        assert (table.active, table.new_today) == (len(seen), new[now // 86400])
        assert table.by_metric() == Counter(map(metric_of, seen))


@pytest.mark.parametrize("restarted", [False, True])
def test_series_age_after_a_clock_was_far_ahead(restarted):
    table = Series(1, START + 10**8)
    see(table, [1])
    if restarted:
        saved, table = table.save(), Series(1, START)
        asyncio.run(table.merge(saved))
    table.advance(START)
    see(table, [2])
    assert table.active == 2
    table.advance(START + 86400)
    assert (table.active, table.new_today) == (0, 0)


def test_churn_ages_after_a_clock_was_far_ahead():
    churn = Churn()
    churn.advance(START + 10**8)
    churn.advance(START)
    churn.note([(b"pod", b"a")])
    churn.advance(START + 7200)
    assert churn.fastest(1) == []


@pytest.mark.slow
async def test_shared_series_age_after_a_clock_was_far_ahead():
    with Redis() as redis:
        shared, tracker = Shared(redis.url), Ledger(1).series
        policy = AppPolicy(App(id="7", key="key", secret="secret"), AccountQuota(), False)
        await shared.connect()
        tracker.advance(START + 10**8)
        assert await shared.admit(policy, tracker, [1], Room(1, 9)) == ({}, 1)
        for now, answer in ((START, ({2: False}, 0)), (START + 7200, ({}, 1))):
            tracker.advance(now)
            assert await shared.admit(policy, tracker, [2], Room(1, 9)) == answer
        shared._wire.drop("the test is over")


def test_a_series_stays_active_for_an_hour_and_at_most_five_minutes_more():
    table = Series(1, START + PERIOD - 1)
    see(table, [1])
    table.advance(START + PERIOD - 1 + 3600)
    assert table.active == 1
    table.advance(START + PERIOD + 3600)
    assert table.active == 0


async def test_merging_counts_only_what_the_other_process_alone_had_seen():
    ours, theirs = Series(1, START), Series(1, START)
    see(ours, [1, 2, 3])
    see(theirs, [2, 3, 4])
    await ours.merge(theirs.save())
    assert (ours.active, ours.new_today) == (4, 4)


async def test_expired_series_give_their_memory_back():
    tracemalloc.start()
    table = Series(1, START)
    see(table, list(range(2**60, 2**60 + 20_000)))
    full = tracemalloc.get_traced_memory()[0]
    table.advance(START + 7200)
    await table.sweep()
    left = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert left < full / 20


def test_churn_covers_this_hour_and_the_last():
    churn = Churn()
    for hour, values in enumerate([b"ab", b"bc", b"d"]):
        churn.advance(START + hour * 3600)
        churn.note((b"pod", bytes([value])) for value in values)
    assert churn.fastest(1) == [("pod", 3)]
    churn.advance(START + 5 * 3600)
    assert churn.fastest(1) == []
