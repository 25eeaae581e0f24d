"""The memory that the sliding windows of one process take."""

from types import SimpleNamespace

import pytest

from keepwire.limits.rate import Check, Rate
from keepwire.limits.window import SlidingWindows


@pytest.fixture
def clock():
    return SimpleNamespace(now=1000.0)


@pytest.fixture
def windows(clock):
    return SlidingWindows(lambda: clock.now, limit=100_000)


def test_idle_keys_are_freed_and_busy_ones_kept(windows, clock):
    busy, hourly = Check("busy", Rate(2, 60)), Check("hourly", Rate(1, 3600))
    windows.decide([busy, hourly, *(Check(f"idle{n}", Rate(2, 60)) for n in range(50))])
    clock.now += 59
    windows.decide([busy])
    clock.now += 2
    windows.free_idle_keys()
    assert len(windows) == 2
    assert not windows.decide([hourly]).allowed


def test_an_owner_with_too_many_keys_loses_only_its_own_and_never_its_plans(windows, clock):
    kept = [Check("user", Rate(1, 60), "quiet"), Check("plan", Rate(1, 60))]
    windows.decide(kept)
    for n in range(1000):
        windows.decide([Check(f"key{n}", Rate(1, 60), "noisy")])
    assert not windows.budget.over and len(windows) + windows.evicted == 1002
    assert windows.decide([Check("key0", Rate(1, 60), "noisy")]).allowed
    assert not any(windows.decide([each]).allowed for each in (*kept, Check("key999", Rate(1, 60), "noisy")))
    clock.now += 61
    windows.free_idle_keys()
    assert (len(windows), windows.budget.used) == (0, 0)


def test_a_key_in_steady_use_does_not_grow(windows, clock):
    for _ in range(5000):
        windows.decide([Check("key", Rate(10, 1))])
        clock.now += 0.05
    [(_, _, stamps, _)] = windows.capture()
    assert len(stamps) <= 2 * 10 * 8


def test_a_restored_window_remembers_what_was_used(windows, clock):
    check = Check("key", Rate(3, 60))
    windows.decide([check])
    windows.decide([check])
    successor = SlidingWindows(lambda: clock.now)
    for record in windows.capture():
        successor.restore(*record)
    assert [successor.decide([check]).allowed for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("text", "rate"), [("20/s", (20, 1)), ("100/min", (100, 60)), (" 5 / Hour ", (5, 3600))]
)
def test_rates_are_read_as_people_write_them(text, rate):
    assert Rate.parse(text) == Rate.parse(str(Rate(*rate))) == rate


@pytest.mark.parametrize("text", ["", "100", "0/s", "-1/s", "1.5/s", "10/day", "/min"])
def test_a_bad_rate_shows_a_good_one(text):
    with pytest.raises(ValueError, match="100/min"):
        Rate.parse(text)
