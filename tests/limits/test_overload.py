from itertools import groupby

from keepwire.limits.overload import Overload, Shed


def levels(lags):
    """The levels that a sample every 100 ms leads through."""
    overload, seen = Overload(max_lag=0.25), []
    for tick, lag in enumerate(lags):
        overload.observe(lag, 100 + tick / 10)
        seen.append(overload.level)
    return [level for level, _ in groupby(seen)]


def test_sustained_lag_sheds_connects_first_and_publishes_last():
    assert levels([1] * 200) == [Shed.NOTHING, Shed.CONNECTS, Shed.READS, Shed.CLIENT_EVENTS, Shed.PUBLISHES]


def test_calm_takes_work_back_in_the_opposite_order():
    assert levels([1] * 200 + [0] * 100)[4:] == sorted(Shed, reverse=True)


def test_one_long_stall_sheds_nothing():
    assert levels([0] * 50 + [30] + [0] * 50) == [Shed.NOTHING]


def test_short_spells_of_lag_shed_nothing():
    assert levels(([1] * 15 + [0] * 5) * 20) == [Shed.NOTHING]


def test_long_fanouts_back_to_back_are_overload_although_each_starts_from_no_lag():
    assert levels([tick / 10 for tick in range(20)] * 10)[-1] is Shed.PUBLISHES
