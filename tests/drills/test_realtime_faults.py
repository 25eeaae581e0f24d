"""Each realtime drill fails on a server that has its fault."""

import asyncio
import shlex
from itertools import count

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer

from keepwire.limits.rate import Rate
from keepwire.tools.bench.drills.base import CannotRun
from tests.bench.faulty import Faulty, Loses
from tests.drills import faulty
from tests.drills.rig import drill
from tests.support.services import free_port

pytestmark = pytest.mark.slow


async def test_limiter_finds_a_fixed_window_and_a_missing_retry_after():
    with faulty.FixedWindow().running() as port:
        outcome = await drill("limiter", port, rate=Rate(10, 1), seconds=3.5)
    assert outcome.found("passed within one window, against the stated 10/s", "fixed window")
    assert outcome.found("Retry-After is missing")


async def test_limiter_finds_a_limit_below_the_stated_one_and_a_false_retry_after():
    with faulty.StaysShut().running() as port:
        outcome = await drill("limiter", port, rate=Rate(10, 1), seconds=3.5)
    assert outcome.found("It refused with as few as", "a lower limit")
    assert outcome.found("After the 1 s of Retry-After", "HTTP 429")


async def test_limiter_does_not_keep_asking_a_server_that_the_flood_broke():
    class Breaks(Faulty):
        async def accept(self, number):
            return web.Response(status=500) if number > 10 else None

    with (server := Breaks()).running() as port:
        outcome = await drill("limiter", port, rate=Rate(10, 1), seconds=3.5)
    assert outcome.found("After the flood", "HTTP 500")
    assert sum(server.counts.values()) == 1 + 60 + 1


async def poll_under_churn(server, answer):
    """`answer` is given the number of the request, from 0."""
    app, numbers = web.Application(), count()

    async def stats(request):
        return web.json_response({"totals": {"connections": await answer(next(numbers))}})

    app.router.add_get("/stats", stats)
    with server.running() as port:
        async with HttpServer(app) as http:
            return await drill(
                "stats", port, stats_url=str(http.make_url("/stats")), load=4, seconds=1, timeout=2
            )


async def test_stats_finds_a_route_that_hangs_under_churn():
    async def answer(number):
        return await asyncio.Future() if number else 4

    assert (await poll_under_churn(Faulty(), answer)).found("--stats-url", "timeout")


async def test_stats_finds_a_count_that_never_goes_down():
    server = Faulty()

    async def answer(number):
        return server.connections

    assert (await poll_under_churn(server, answer)).found("counted 4 connections before the churn")


async def test_stats_finds_a_count_that_flickers():
    async def answer(number):
        return 0 if number == 1 else 4

    assert (await poll_under_churn(Faulty(), answer)).found("0 at the lowest, with 4 held")


async def test_slow_clients_finds_a_queue_without_a_bound():
    with faulty.Queues(bound=10**6).running() as port:
        outcome = await drill("slow-clients", port, load=1, seconds=1)
    assert outcome.found("24.0 MB were kept for each stalled client")


async def test_slow_clients_finds_events_discarded_in_silence():
    with faulty.Queues(bound=100).running() as port:
        outcome = await drill("slow-clients", port, load=1, seconds=1, timeout=3)
    assert outcome.found("stalled clients went wrong without a close", "lost")


async def test_slow_clients_finds_a_server_that_waits_for_them():
    with Faulty().running() as port:
        outcome = await drill("slow-clients", port, load=1, seconds=1, timeout=2)
    assert outcome.found("publishes failed", "timeout")


async def test_reconnect_finds_clients_that_are_turned_away_for_good():
    with faulty.NeverFreesAConnection().running() as port:
        outcome = await drill("reconnect", port, load=20)
    assert outcome.found("Wave 1: 10 of 20 were back", "code 4004")


async def test_reconnect_finds_events_that_come_twice_after_a_return():
    class RemembersTheGone(Faulty):
        async def deliver(self, channel, number, frame):
            sockets = self.channels[channel]
            for _ in sockets:
                await sockets[-1].send_str(frame)

    with RemembersTheGone().running() as port:
        outcome = await drill("reconnect", port, load=20)
    assert outcome.found("got the next event", "repeated")


async def test_upgrade_counts_the_connections_that_a_restart_closes(tmp_path):
    signal = tmp_path / "restart"
    with faulty.ClosesOnRestart(signal).running() as port:
        outcome = await drill(
            "upgrade", port, load=4, seconds=0.5, command=shlex.join(["touch", str(signal)])
        )
    assert outcome.found("connections were closed", "code 4200")
    assert "0 of 4 clients kept their connection" in outcome.text


async def test_upgrade_reports_a_command_that_fails():
    with Faulty().running() as port:
        outcome = await drill("upgrade", port, load=4, seconds=0.3, command="echo no such unit; exit 3")
    assert outcome.found("exit status 3: no such unit")


async def test_soak_finds_lost_events_and_failed_upgrades():
    with Loses().running() as port:
        outcome = await drill("soak", port, load=2, seconds=1, timeout=2, command="exit 1")
    assert outcome.found("deliveries went wrong", "lost")
    assert outcome.found("upgrades failed")


async def test_soak_finds_leaks_of_memory_and_descriptors():
    with faulty.as_process(faulty.Leaks) as (port, pid):
        outcome = await drill("soak", port, load=1, seconds=5, pid=pid)
    assert outcome.found("Memory in MB, by quarter")
    assert outcome.found("Descriptors, by quarter")


async def test_soak_finds_a_restart():
    with faulty.as_process(faulty.Crashes) as (port, pid):
        outcome = await drill("soak", port, load=1, seconds=1, pid=pid)
    assert outcome.found("processes ended or were restarted")


async def test_a_server_that_is_not_there_gets_no_verdict():
    with pytest.raises(CannotRun, match=r"no client could subscribe.*ECONNREFUSED"):
        await drill("soak", free_port(), load=1)


async def test_a_wrong_secret_gets_no_verdict():
    class KnowsAnotherSecret(Faulty):
        async def accept(self, number):
            return web.Response(status=401)

    with KnowsAnotherSecret().running() as port, pytest.raises(CannotRun, match="publish failed: HTTP 401"):
        await drill("soak", port, load=1, seconds=1)


async def test_a_stats_url_that_is_not_there_gets_no_verdict():
    with Faulty().running() as port, pytest.raises(CannotRun, match="--stats-url failed: ECONNREFUSED"):
        await drill("stats", port, load=1, seconds=1, stats_url=f"http://127.0.0.1:{free_port()}/stats")
