"""What an app can make Redis hold, by Redis's own count, and what a clock that was ahead leaves behind."""

import asyncio
import subprocess
import time
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from redis import OutOfMemoryError

from keepwire.broker.redis.names import PUBLISH_SCRIPT
from keepwire.hub.broker import Event
from keepwire.limits.rate import Check, Rate
from tests.support.redis import Redis
from tests.support.waiting import eventually
from tests.support.worker import Visible, message, node_in

pytestmark = pytest.mark.slow
MB, YEAR = 1024 * 1024, 365 * 86400
KEPT = [{"match": "kept-*", "history": 100_000, "history_age": 60}]
APPS = [
    {"id": name, "key": name, "secret": "secret", "channels": KEPT, "max_history_size": "1MB"}
    for name in ("noisy", "quiet")
]


class Rig(Visible):
    def __init__(self, node, stack, redis):
        super().__init__(node, stack)
        self.redis, self.quiet = redis, node.hub.apps.of(node.directory.by_id["quiet"])

    def held(self, app="noisy"):
        keys = list(self.redis.scan_iter(f"*{app}*", count=10_000))
        sizes = self.redis.pipeline(transaction=False)
        for key in keys:
            sizes.memory_usage(key, samples=0)
        return sum(filter(None, sizes.execute()))

    async def send(self, channels, data="x", key=None, app=None):
        """Whether the key was new."""
        done = asyncio.get_running_loop().create_future()
        events = [Event(channel, "e", data) for channel in channels]
        self.broker.publish(app or self.app, events, key, done.set_result)
        answer = await done
        assert isinstance(answer, bool), answer
        return answer

    async def fill(self, channels, data="x"):
        for start in range(0, len(channels), 100):
            await self.send(channels[start : start + 100], data)

    def read(self, channel, app=None):
        done = asyncio.get_running_loop().create_future()
        self.broker.history(app or self.app, channel, 0, 100, done.set_result)
        return done

    async def allows(self, user, app=None):
        app, done = app or self.app, asyncio.get_running_loop().create_future()
        check = Check(f"user:{app.id}:{user}", Rate(1, 3600), app.policy.owner)
        self.broker.limiter.take([check], done.set_result, app.id)
        return (await done).allowed

    def sweep(self):
        self.broker._redis.due["noisy"] = 0

    def publish_with(self, script, sizes, channel, ttl=0):
        event = channel, "e", "", '{"event":"e","data":"x"}', 0 if ttl else 100, 60_000, ttl
        self.redis.eval(script, 1, "kw:{noisy}:", "topic", self.broker._redis.era, "", *sizes, *event)


@pytest.fixture
async def rig(tmp_path):
    with Redis() as redis:
        settings = {"apps": APPS, "redis": redis.url, "memory_budget": "96MB", "cache_budget": "1MB"}
        async with node_in(tmp_path, **settings) as node, AsyncExitStack() as stack:
            await node.open()
            await eventually(lambda: node.broker.available)
            yield Rig(node, stack, redis.client)
            assert not node.scheduler.counters["redis_outages"]


def names(prefix, count):
    return [f"{prefix}-{number}" for number in range(count)]


@pytest.mark.parametrize(
    ("channels", "size"),
    [
        (names("kept", 6000), 1),
        (names("kept-" + "x" * 180, 6000), 1),
        (names("kept", 50) * 300, 1),
        (names("kept", 50) * 10, 9000),
    ],
    ids=["channels", "long names", "small events", "large events"],
)
async def test_history_stays_near_its_size_and_a_neighbours_is_kept(rig, channels, size):
    await rig.send(["kept-0"], app=rig.quiet)
    await rig.fill(channels, "x" * size)
    assert 0.5 * MB < rig.held() < 1.3 * MB
    assert (await rig.read(channels[-1])).events
    assert len((await rig.read("kept-0", rig.quiet)).events) == 1


async def test_large_events_cannot_outrun_the_dropping_of_small_ones(rig):
    await rig.fill(names("kept", 20) * 400)
    for _ in range(4):
        await rig.send(names("kept-large", 25), "x" * 10_000)
        assert int(rig.redis.hget("kw:{noisy}:history", "")) <= MB


async def test_a_forgotten_channel_gets_a_new_epoch_and_one_with_a_subscriber_keeps_its_own(rig):
    client = await rig.client("noisy")
    await client.say(message("pusher:subscribe", {"channel": "kept-watched"}), b"succeeded")
    await rig.send(["kept-watched", "kept-idle"])
    watched, idle = [(await rig.read(name)).window for name in ("kept-watched", "kept-idle")]
    await rig.fill(names("kept", 2000))
    assert (await rig.read("kept-watched")).window == watched._replace(first=2)
    assert (await rig.read("kept-idle")).window.epoch != idle.epoch


async def test_subscribing_and_reading_leave_only_so_many_heads(rig):
    rig.policy.history_size = 20 * 1024
    client = await rig.client("noisy")
    for name in names("kept", 100):
        await client.say(message("pusher:subscribe", {"channel": name}), b"succeeded")
        await client.say(message("pusher:unsubscribe", {"channel": name}))
    assert 15 < len(rig.redis.keys("*:head:*")) < 25
    for name in names("kept-read", 100):
        await rig.read(name)
    assert 15 < len(rig.redis.keys("*:head:*")) < 25


@pytest.mark.parametrize("prefix", ["cache", "cache-" + "x" * 180], ids=["short", "long"])
async def test_cached_events_stay_near_their_size(rig, prefix):
    await rig.send(["cache-0"], app=rig.quiet)
    await rig.fill(names(prefix, 6000))
    assert 0.3 * MB < rig.held() < 1.3 * MB
    assert rig.broker.counters()["cache_evictions"] == 6000 - rig.redis.zcard("kw:{noisy}:cache:expiry")
    assert rig.redis.hexists("kw:{quiet}:cache", "cache-0")


async def test_an_app_loses_only_its_own_oldest_idempotency_keys(rig):
    assert await rig.send(["a"], key="0", app=rig.quiet)
    for keys in zip(*[iter(names("key", 15_000))] * 100, strict=True):
        assert all(await asyncio.gather(*(rig.send(["a"], key=key) for key in keys)))
    assert rig.held() < rig.settings.memory.keys
    assert rig.broker.counters()["idempotency_evictions"] == 15_000 - rig.redis.llen("kw:{noisy}:keys")
    assert not await rig.send(["a"], key="0", app=rig.quiet)
    assert not await rig.send(["a"], key="key-14000")
    assert await rig.send(["a"], key="key-0")


async def test_an_app_loses_only_its_own_oldest_rate_windows(rig):
    assert await rig.allows("ann", rig.quiet)
    for users in zip(*[iter(names("user", 8000))] * 100, strict=True):
        assert all(await asyncio.gather(*map(rig.allows, users)))
    assert rig.held() < rig.settings.memory.rates
    assert rig.broker.counters()["limiter_evictions"] == 8000 - len(rig.redis.keys("*user:noisy:*")) > 0
    assert not await rig.allows("ann", rig.quiet)
    assert not await rig.allows("user-7000")
    assert await rig.allows("user-0")


async def test_the_first_releases_scripts_and_these_trim_each_others_history(rig):
    files = [
        f"4bc78c5:src/keepwire/cluster/lua/{name}.lua" for name in ("common", "history", "cache", "publish")
    ]
    released = subprocess.check_output(["git", "show", *files], cwd=Path(__file__).parent, text=True)
    for name in ("kept-old", "kept-both"):
        rig.publish_with(released, (MB, MB), name)
    await rig.send(["kept-both", "kept-new"])
    assert [event.seq for event in (await rig.read("kept-both")).events] == [1, 2]
    rig.publish_with(released, (0, 0), "kept-new")
    assert not rig.redis.keys("*:events:*") and not rig.redis.exists("kw:{noisy}:history")
    rig.publish_with(released, (MB, MB), "kept-old")
    rig.policy.history_size = 1
    await rig.send(["kept-new"])
    assert not rig.redis.keys("*:events:*") and not rig.redis.exists("kw:{noisy}:history")


async def test_what_was_stored_while_the_clock_was_ahead_does_not_stay(rig):
    redis, later = rig.redis, (time.time() + YEAR) * 1000
    ahead = PUBLISH_SCRIPT.source.replace("call('TIME')", f"{{call('TIME')[1] + {YEAR}, 0}}")
    for name in ("kept-left", "kept-used"):
        rig.publish_with(ahead, (MB, MB, MB), name)
    rig.publish_with(ahead, (MB, MB, MB), "cache-a", ttl=1000)
    redis.zadd("kw:{noisy}:due", {"oroom": later})
    redis.zadd("kw:{:nodes}:leases", {"gone/worker-0/1": later})
    await rig.send(["kept-used"])
    assert (await rig.read("kept-used")).window.first == 2
    rig.sweep()
    await eventually(lambda: not redis.exists("kw:{noisy}:events:kept-left"))
    assert redis.xlen("kw:{noisy}:events:kept-used") == 1
    assert redis.zscore("kw:{noisy}:cache:expiry", "cache-a") / 1000 <= time.time() + 1800
    assert redis.zscore("kw:{noisy}:due", "oroom") / 1000 < time.time() + 60
    await eventually(lambda: redis.zscore("kw:{:nodes}:leases", "gone/worker-0/1") / 1000 < time.time() + 60)


async def test_a_request_that_was_counted_while_the_clock_was_ahead_does_not_use_up_a_rate(rig):
    rig.redis.zadd("kw:{:limits}:3600:user:noisy:ann", {"early": (time.time() + YEAR) * 1e6})
    assert [await rig.allows("ann"), await rig.allows("ann")] == [True, False]


async def test_a_full_redis_takes_no_more_history(rig):
    await rig.send(["kept-a"])
    rig.redis.config_set("maxmemory", 1)
    with pytest.raises(OutOfMemoryError):
        rig.publish_with(PUBLISH_SCRIPT.source, (MB, MB, MB), "kept-a")
    rig.redis.config_set("maxmemory", 0)
