"""What every `Limiter` must do: the one in memory, and the one that nodes share in Redis."""

import asyncio
import random

import pytest

from keepwire.broker.redis.limiter import SharedWindows
from keepwire.broker.redis.names import LIMIT_SCRIPT
from keepwire.broker.redis.wire import Dialer
from keepwire.limits.rate import Check, Rate
from keepwire.limits.window import SlidingWindows
from tests.support.redis import Redis

PER_MINUTE = Check("app", Rate.parse("100/min"))


class Driver:
    """A limiter and the fake clock that it reads."""

    def __init__(self, make):
        self.now = 1000.0
        self.limiter = make(lambda: self.now)

    async def take(self, *checks):
        verdict = asyncio.get_running_loop().create_future()
        self.limiter.take(checks, verdict.set_result)
        return await verdict

    async def passes(self, check, count, every=0.0):
        passed = 0
        for _ in range(count):
            passed += (await self.take(check)).allowed
            self.now += every
        return passed


@pytest.fixture(params=["memory", pytest.param("redis", marks=pytest.mark.slow)])
async def driver(request):
    if request.param == "memory":
        yield Driver(SlidingWindows)
        return
    with Redis() as redis:
        wire = await Dialer(redis.url, LIMIT_SCRIPT).dial()
        driver = Driver(lambda clock: SharedWindows(lambda _: wire, SlidingWindows(), clock))
        yield driver
        wire.drop("the test is over")
        assert len(driver.limiter.alone) == 0, "Redis did not decide"
        for key in redis.client.scan_iter():  # Redis's own clock has hardly moved.
            assert redis.client.ttl(key) != -1, "a key that never expires"
            assert redis.client.zcard(key) <= 100, "old entries are still there"


async def test_half_the_rate_is_never_refused_however_long_it_goes_on(driver):
    assert await driver.passes(PER_MINUTE, 50 * 120, every=60 / 50) == 50 * 120


async def test_of_150_in_a_second_100_pass_and_a_minute_later_there_is_room(driver):
    assert await driver.passes(PER_MINUTE, 150, every=1 / 150) == 100
    driver.now += 60
    assert await driver.passes(PER_MINUTE, 150) == 100


async def test_the_window_slides_and_does_not_restart_on_the_minute(driver):
    assert await driver.passes(PER_MINUTE, 1) == 1
    driver.now += 59
    assert await driver.passes(PER_MINUTE, 100) == 99
    driver.now += 2
    assert await driver.passes(PER_MINUTE, 100) == 1


async def test_refused_requests_use_no_allowance(driver):
    await driver.passes(PER_MINUTE, 100)
    assert await driver.passes(PER_MINUTE, 472, every=0.125) == 0
    driver.now += 1
    assert await driver.passes(PER_MINUTE, 100) == 100


async def test_retry_after_is_the_exact_wait(driver):
    await driver.passes(PER_MINUTE, 100)
    driver.now += 20
    assert (await driver.take(PER_MINUTE)).retry_after == pytest.approx(40)
    driver.now += 39.875
    assert not (await driver.take(PER_MINUTE)).allowed
    driver.now += 0.125
    assert (await driver.take(PER_MINUTE)).allowed


async def test_a_request_that_one_check_refuses_counts_against_none(driver):
    narrow = Check("user", Rate(1, 60))
    assert await driver.take(PER_MINUTE, narrow) == (True, narrow, 0, 0)
    refusal = await driver.take(PER_MINUTE, narrow)
    assert (refusal.allowed, refusal.check) == (False, narrow)
    assert await driver.passes(PER_MINUTE, 100) == 99


async def test_a_lowered_limit_counts_the_requests_already_made(driver):
    await driver.passes(PER_MINUTE, 10, every=1)
    refusal = await driver.take(Check("app", Rate(5, 60)))
    assert (refusal.allowed, refusal.retry_after) == (False, pytest.approx(55))


@pytest.mark.parametrize("seed", range(10))
async def test_verdicts_match_a_model_that_remembers_every_request(driver, seed):
    rng = random.Random(seed)
    checks = [Check(f"key{n}", Rate(rng.randint(1, 12), rng.choice([1, 60]))) for n in range(4)]
    passed = {check: [] for check in checks}
    for _ in range(1000):
        driver.now += rng.choice([0, 0, 0, 0.125, 0.25, 1, 7, 60 * (rng.random() < 0.1)])
        asked = rng.sample(checks, rng.randint(1, 2))
        recent = {c: [t for t in passed[c] if t > driver.now - c.rate.seconds] for c in asked}
        room = min(c.rate.limit - len(recent[c]) for c in asked)

        verdict = await driver.take(*asked)

        assert (verdict.allowed, verdict.remaining) == (room > 0, max(room - 1, 0))
        if verdict.allowed:
            for check in asked:
                passed[check].append(driver.now)
        else:
            full = [c for c in asked if len(recent[c]) == c.rate.limit]
            free_at = max(recent[c][0] + c.rate.seconds for c in full)
            assert verdict.retry_after == pytest.approx(free_at - driver.now)
